package conformance

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"runtime"
	"runtime/metrics"
	"strconv"
	"time"
)

func resourceTests() []test {
	return []test{
		{name: "ChildProcesses", body: childProcesses, alone: true},
		{name: "IdleConnections", body: idleConnections, alone: true},
		{name: "Churn", body: churn, alone: true},
	}
}

// descriptors counts those of a process. It returns 0 where there is no /proc.
func (s *scope) descriptors(pid string) int {
	if runtime.GOOS != "linux" {
		return 0
	}
	entries, err := os.ReadDir("/proc/" + pid + "/fd")
	s.ok("listing descriptors", err)
	return len(entries)
}

type closerFunc func() error

func (f closerFunc) Close() error { return f() }

// startChild starts a process that lasts as long as the test, and returns its id.
func (s *scope) startChild() string {
	cat, err := exec.LookPath("cat")
	if err != nil {
		s.skip("no program to run as a child: " + err.Error())
	}
	cmd := exec.CommandContext(s.ctx, cat)
	in, err := cmd.StdinPipe()
	s.ok("making a pipe", err)
	out, err := cmd.StdoutPipe()
	s.ok("making a pipe", err)
	s.ok("starting a child", cmd.Start())
	s.own(closerFunc(cmd.Wait))
	// Once the child has echoed a byte, exec has closed the close-on-exec descriptors.
	s.send(in, 0, 1)
	s.receive(out, 0, 1)
	return strconv.Itoa(cmd.Process.Pid)
}

func childProcesses(s *scope) {
	// This process may itself have inherited descriptors, which it passes on.
	usual := s.descriptors(s.startChild())
	ln := s.listen()
	client1, server1 := s.connect(ln)
	client2, server2 := s.connect(ln)
	s.exchange(client1, server1)
	s.wantCount("a child's descriptors", s.descriptors(s.startChild()), usual)

	s.exchange(client1, server1)
	s.ok("Close", client1.Close())
	s.wantEOF(server1)
	s.ok("Close", server2.Close())
	s.wantEOF(client2)
	s.ok("Close", ln.Close())
	s.exchange(s.connect(s.listenOn(ln.Addr().String())))
}

func metric(name string) int {
	sample := []metrics.Sample{{Name: name}}
	metrics.Read(sample)
	return int(sample[0].Value.Uint64())
}

func idleConnections(s *scope) {
	// A blocked Read may take a spare thread that an earlier test left, which the count
	// of threads would not show. So goroutines in system calls are counted too.
	const threads, inSyscalls = "/sched/threads/total:threads", "/sched/goroutines/not-in-go:goroutines"
	ln := s.listen()
	s.exchange(s.connect(ln))
	threadsBefore, inSyscallsBefore := metric(threads), metric(inSyscalls)

	pairs := s.count(100, 24)
	var (
		ends  []net.Conn
		reads []*call
	)
	for range pairs {
		a, b := s.connect(ln)
		s.exchange(a, b)
		ends = append(ends, a, b)
		reads = append(reads, s.startRead(a), s.startRead(b))
	}
	s.eventually(func() error {
		window := 10 * s.moment()
		before := s.processorTime()
		s.sleep(window)
		used := s.processorTime() - before
		held := max(metric(threads)-threadsBefore-runtime.GOMAXPROCS(0), metric(inSyscalls)-inSyscallsBefore)
		if held >= pairs {
			return fmt.Errorf("%d blocked Reads hold %d threads", len(reads), held)
		}
		if used > window/10 {
			return fmt.Errorf("%d idle connections use %v of processor time in %v", pairs, used.Round(time.Millisecond), window)
		}
		return nil
	})
	for _, c := range ends {
		s.send(c, 0, 1)
	}
	for _, r := range reads {
		s.wantOneByte(r)
	}
}

func churn(s *scope) {
	ln := s.listen()
	cycles := func(n int) {
		for i := range n {
			a, b := s.connect(ln)
			s.exchange(a, b)
			if i%2 == 0 {
				a, b = b, a
			}
			if i%4 < 2 {
				s.closeUnread(a, b)
			} else {
				s.ok("Close", a.Close())
				s.wantEOF(b)
			}
			s.ok("Close", b.Close())
		}
	}
	cycles(8)
	s.settle()
	goroutinesBefore, descriptorsBefore := runtime.NumGoroutine(), s.descriptors("self")

	// There are four ways to close here. The slack allows for a pool that is
	// still growing, and is half of what a leak in just one of them would leave.
	n := s.count(200, 48)
	slack := n / 8
	cycles(n)
	s.eventually(func() error {
		g, d := runtime.NumGoroutine()-goroutinesBefore, s.descriptors("self")-descriptorsBefore
		if g > slack || d > slack {
			return fmt.Errorf("%d closed connections have left %d goroutines and %d descriptors", n, g, d)
		}
		return nil
	})
}
