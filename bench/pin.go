package main

import (
	"errors"
	"os/exec"
	"runtime"
)

// A pinning says how a client and its server share two processors.
type pinning string

const (
	apart    pinning = "apart"    // each has one of them
	together pinning = "together" // each may use both
)

func parsePinning(s string) (pinning, error) {
	if p := pinning(s); p == apart || p == together {
		return p, nil
	}
	return "", errors.New(`it takes "apart" or "together"`)
}

// A cpuPair is the processors that every run is confined to: the client's and the server's.
type cpuPair [2]int

// chooseCPUs takes the first two that this process may use, so taskset chooses others.
func chooseCPUs() (cpuPair, error) {
	cpus, err := allowedCPUs()
	if err != nil {
		return cpuPair{}, err
	}
	return cpuPair{cpus[0], cpus[min(1, len(cpus)-1)]}, nil
}

// cpusOf returns the processors on which a role runs.
func (t trial) cpusOf(r role) []int {
	switch {
	case t.Pin != apart:
		return t.CPUs[:]
	case r == serverRole:
		return t.CPUs[1:]
	}
	return t.CPUs[:1]
}

// startOn starts a command that is confined to cpus from its first instruction.
// A child inherits the affinity of the thread that forks it.
func startOn(cpus []int, cmd *exec.Cmd) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	own, err := allowedCPUs()
	if err != nil {
		return err
	}
	if err := confineThread(0, cpus); err != nil {
		return err
	}
	err = cmd.Start()
	if restoreErr := confineThread(0, own); restoreErr != nil && err == nil {
		_ = cmd.Process.Kill() // the caller won't know that it started
		return errors.Join(restoreErr, cmd.Wait())
	}
	return err
}

// pinSelf narrows a Go process that started on both processors. Had it started on
// one, NumCPU and GOMAXPROCS would be 1, and package sdp would never spin.
func pinSelf(cpus []int) error {
	// Setting GOMAXPROCS stops the runtime from updating it to suit the new affinity.
	runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))

	// A thread that is not yet confined may start another, so look until there is none new.
	done := map[int]bool{}
	for {
		threads, err := ownThreads()
		if err != nil {
			return err
		}
		before := len(done)
		for _, id := range threads {
			if !done[id] {
				if err := confineThread(id, cpus); err != nil {
					return err
				}
				done[id] = true
			}
		}
		if len(done) == before {
			return nil
		}
	}
}
