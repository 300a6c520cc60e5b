package main

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"runtime"
	"runtime/pprof"
	"time"
)

// childMark is the first argument of the processes that this program starts from itself.
const childMark = "child"

// A role is the part that such a process plays.
type role string

const (
	serverRole    role = "server"
	clientRole    role = "client"
	neighbourRole role = "neighbour"
	guestRole     role = "guest"
	agentRole     role = "agent"
)

func isChild() bool { return len(os.Args) == 4 && os.Args[1] == childMark }

func childArgs[T job | guestJob](b build, r role, spec T) ([]string, error) {
	text, err := json.Marshal(spec)
	return []string{b.Bench, childMark, string(r), string(text)}, err
}

func runChild(r role, spec string) error {
	if r == agentRole {
		return runAgent()
	}
	if r == guestRole {
		var g guestJob
		if err := json.Unmarshal([]byte(spec), &g); err != nil {
			return err
		}
		return g.run()
	}
	var j job
	if err := json.Unmarshal([]byte(spec), &j); err != nil {
		return err
	}
	if r == neighbourRole {
		return runNeighbour()
	}
	if j.Via.patched() {
		if err := checkPatched(); err != nil {
			return err
		}
	}
	procs := runtime.GOMAXPROCS(0)
	if j.Pin == apart {
		if err := pinSelf(j.cpusOf(r)); err != nil {
			return err
		}
	}
	if j.Profile != "" {
		f, err := os.Create(j.profilePath(string(r)))
		if err != nil {
			return err
		}
		defer f.Close()
		if err := pprof.StartCPUProfile(f); err != nil {
			return err
		}
		defer pprof.StopCPUProfile()
	}
	runRole := j.runClient
	if r == serverRole {
		runRole = j.runServer
	}
	if err := runRole(); err != nil {
		return err
	}
	if now := runtime.GOMAXPROCS(0); now != procs {
		return fmt.Errorf("GOMAXPROCS went from %d to %d during the run", procs, now)
	}
	return nil
}

// runServer prints its addresses, and serves until its input ends.
func (j job) runServer() error {
	done := make(chan error)
	addresses, err := j.startServing(done)
	if err != nil {
		return err
	}
	if err := json.NewEncoder(os.Stdout).Encode(addresses); err != nil {
		return err
	}
	go func() {
		_, err := io.Copy(io.Discard, os.Stdin)
		done <- err
	}()
	return <-done
}

// runClient takes a turn for each byte of its input, and at the end prints what it measured.
func (j job) runClient() error {
	input := bufio.NewReader(os.Stdin)
	line, err := input.ReadBytes('\n')
	if err == io.EOF {
		return nil // the server did not start, and the parent says why
	} else if err != nil {
		return err
	}
	if err := json.Unmarshal(line, &j.serverInfo); err != nil {
		return err
	}
	m, err := j.newMeter()
	if err != nil {
		return err
	}
	answers := json.NewEncoder(os.Stdout)
	for {
		if err := answers.Encode(ready{}); err != nil {
			return err
		}
		if _, err := input.ReadByte(); err == io.EOF {
			break
		} else if err != nil {
			return err
		}
		if err := m.takeTurn(); err != nil {
			return err
		}
	}
	got, err := m.finish()
	if err != nil {
		return err
	}
	return answers.Encode(got)
}

// runNeighbour keeps one processor busy until its input ends.
func runNeighbour() error {
	if err := json.NewEncoder(os.Stdout).Encode(ready{}); err != nil {
		return err
	}
	go func() {
		for {
			compute(time.Hour)
		}
	}()
	_, err := io.Copy(io.Discard, os.Stdin)
	return err
}
