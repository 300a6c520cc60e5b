package main

import (
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

func dieWithParent(cmd *exec.Cmd) {
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM}
}

// cpuTime returns what all the threads of a process have used so far.
func cpuTime(pid int) (time.Duration, error) {
	const schedulerClock = 2 // the id is built as clock_getcpuclockid builds it
	var t unix.Timespec
	err := unix.ClockGettime(int32(^pid<<3|schedulerClock), &t)
	return time.Duration(t.Nano()), os.NewSyscallError("clock_gettime", err)
}

// memoryOf returns a process's own memory and its part of what it shares. Files are left
// out, since its part of the executable changes whenever another copy starts.
func memoryOf(pid int) (int, error) {
	name := fmt.Sprintf("/proc/%d/smaps_rollup", pid)
	text, err := os.ReadFile(name)
	if err != nil {
		return 0, err
	}
	var sum int
	for _, field := range []string{"Pss_Anon", "Pss_Shmem"} {
		var size int
		_, rest, _ := strings.Cut(string(text), field+":")
		if _, err := fmt.Sscan(rest, &size); err != nil {
			return 0, fmt.Errorf("reading %s in %s: %w", field, name, err)
		}
		sum += size * kib
	}
	return sum, nil
}

// newTicker returns a file from which 8 bytes can be read once a period.
// Go's own timers won't do: an idle process rounds them to whole milliseconds.
func newTicker(period time.Duration) (*os.File, error) {
	fd, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_NONBLOCK|unix.TFD_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("timerfd_create", err)
	}
	every := unix.NsecToTimespec(period.Nanoseconds())
	if err := unix.TimerfdSettime(fd, 0, &unix.ItimerSpec{Interval: every, Value: every}, nil); err != nil {
		unix.Close(fd)
		return nil, os.NewSyscallError("timerfd_settime", err)
	}
	return os.NewFile(uintptr(fd), "metronome"), nil
}

// createShared makes memory that lasts as long as this process, and returns its name.
func createShared(size int) (string, error) {
	fd, err := unix.MemfdCreate("ring", unix.MFD_CLOEXEC)
	if err != nil {
		return "", os.NewSyscallError("memfd_create", err)
	}
	name := fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), fd)
	return name, os.NewSyscallError("ftruncate", unix.Ftruncate(fd, int64(size)))
}

func mapShared(name string, size int) ([]byte, error) {
	f, err := os.OpenFile(name, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	memory, err := unix.Mmap(int(f.Fd()), 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_POPULATE)
	return memory, os.NewSyscallError("mmap", err)
}

// dieEvenIfStopped is for a command that may be suspended, when it would not act on SIGTERM.
func dieEvenIfStopped(cmd *exec.Cmd) { cmd.SysProcAttr.Pdeathsig = syscall.SIGKILL }

func suspend(p *os.Process) error { return p.Signal(syscall.SIGSTOP) }
func resume(p *os.Process) error  { return p.Signal(syscall.SIGCONT) }

// allowedCPUs returns the affinity of the calling thread.
func allowedCPUs() ([]int, error) {
	var set unix.CPUSet
	if err := unix.SchedGetaffinity(0, &set); err != nil {
		return nil, os.NewSyscallError("sched_getaffinity", err)
	}
	var cpus []int
	for cpu := 0; len(cpus) < set.Count(); cpu++ {
		if set.IsSet(cpu) {
			cpus = append(cpus, cpu)
		}
	}
	return cpus, nil
}

// confineThread sets the affinity of a thread, or with id 0 of the calling one.
func confineThread(id int, cpus []int) error {
	var set unix.CPUSet
	for _, cpu := range cpus {
		set.Set(cpu)
	}
	if err := unix.SchedSetaffinity(id, &set); err != unix.ESRCH { // it may have ended since it was listed
		return os.NewSyscallError("sched_setaffinity", err)
	}
	return nil
}

func ownThreads() ([]int, error) {
	tasks, err := os.ReadDir("/proc/self/task")
	if err != nil {
		return nil, err
	}
	ids := make([]int, len(tasks))
	for i, task := range tasks {
		if ids[i], err = strconv.Atoi(task.Name()); err != nil {
			return nil, err
		}
	}
	return ids, nil
}

// restartTicker forgets the ticks so far. The next comes after one period.
func restartTicker(ticker *os.File, period time.Duration) error {
	every := unix.NsecToTimespec(period.Nanoseconds())
	return control(ticker, "timerfd_settime", func(fd int) error {
		return unix.TimerfdSettime(fd, 0, &unix.ItimerSpec{Interval: every, Value: every}, nil)
	})
}

// setBacklog changes that of a socket that is listening already.
func setBacklog(ln syscall.Conn, backlog int) error {
	return control(ln, "listen", func(fd int) error { return unix.Listen(fd, backlog) })
}

func control(c syscall.Conn, name string, call func(fd int) error) error {
	raw, err := c.SyscallConn()
	if err != nil {
		return err
	}
	if closed := raw.Control(func(fd uintptr) { err = call(int(fd)) }); closed != nil {
		return closed
	}
	return os.NewSyscallError(name, err)
}
