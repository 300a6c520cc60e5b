package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime/pprof"
	"strings"
)

// A job is the orders for the two processes of one run.
type job struct {
	workload
	trial
	Via path

	// For the client.
	Addresses []string
	ServerPID int
}

// over returns the program that runs w between two copies of this one.
func (w workload) over(via path) program {
	return program{string(via), func(ctx context.Context, t trial) (sample, error) {
		samples, err := job{workload: w, trial: t, Via: via}.run(ctx)
		if err != nil {
			return sample{}, err
		}
		return samples[0], nil
	}}
}

// plainDials returns two programs that share each run, for the client takes
// turns between them dial by dial.
func plainDials() (sdpDial, netDial program) {
	var samples []sample
	var round int
	side := func(name string, i int) program {
		return program{name, func(ctx context.Context, t trial) (sample, error) {
			if round != t.Round {
				got, err := job{workload: workload{Kind: dialsInTurn}, trial: t, Via: viaTCP}.run(ctx)
				if err != nil {
					return sample{}, err
				}
				samples, round = got, t.Round
			}
			return samples[i], nil
		}}
	}
	return side("sdp.Dial", 0), side("net.Dial", 1)
}

// run starts fresh processes, so that no run inherits another's heap or habits.
func (j job) run(ctx context.Context) (samples []sample, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	args, err := childArgs("server", j)
	if err != nil {
		return nil, err
	}
	server := command(ctx, args...)
	var complaints bytes.Buffer
	server.Stderr = &complaints
	lifeline, err := server.StdinPipe()
	if err != nil {
		return nil, err
	}
	announcement, err := server.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := server.Start(); err != nil {
		return nil, err
	}
	j.ServerPID = server.Process.Pid
	if err := json.NewDecoder(announcement).Decode(&j.Addresses); err != nil {
		lifeline.Close()
		return nil, errors.Join(errors.New("the server did not start"), explain("server", server.Wait(), complaints.Bytes()))
	}

	ended := make(chan error)
	go func() {
		err := explain("server", server.Wait(), complaints.Bytes())
		cancel() // a client that spins would never notice
		ended <- err
	}()
	samples, err = j.runClient(ctx)
	lifeline.Close()
	return samples, errors.Join(err, <-ended)
}

func (j job) runClient(ctx context.Context) (samples []sample, err error) {
	args, err := childArgs("client", j)
	if err != nil {
		return nil, err
	}
	out, err := output("client", command(ctx, args...))
	if err != nil {
		return nil, err
	}
	err = json.Unmarshal([]byte(out), &samples)
	return samples, err
}

func command(ctx context.Context, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, args[0], args[1:]...)
	dieWithParent(cmd)
	return cmd
}

// output runs a command. Its error has all that the command printed.
func output(name string, cmd *exec.Cmd) (string, error) {
	var out, complaints bytes.Buffer
	cmd.Stdout, cmd.Stderr = &out, &complaints
	err := cmd.Run()
	return out.String(), explain(name, err, append(complaints.Bytes(), out.Bytes()...))
}

func explain(name string, err error, printed []byte) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w: %s", name, err, bytes.TrimSpace(printed))
}

// childMark is the first argument of the processes that this program starts from itself.
const childMark = "child"

func isChild() bool { return len(os.Args) == 4 && os.Args[1] == childMark }

func childArgs[T job | guestJob](role string, orders T) ([]string, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	text, err := json.Marshal(orders)
	return []string{self, childMark, role, string(text)}, err
}

func runChild(role, orders string) error {
	decoder := json.NewDecoder(strings.NewReader(orders))
	if role == "guest" {
		var g guestJob
		if err := decoder.Decode(&g); err != nil {
			return err
		}
		return g.run()
	}
	var j job
	if err := decoder.Decode(&j); err != nil {
		return err
	}
	if j.Profile != "" {
		f, err := os.Create(j.profilePath(role))
		if err != nil {
			return err
		}
		defer f.Close()
		if err := pprof.StartCPUProfile(f); err != nil {
			return err
		}
		defer pprof.StopCPUProfile()
	}
	if role == "server" {
		return j.beServer()
	}
	samples, err := j.beClient()
	if err != nil {
		return err
	}
	return json.NewEncoder(os.Stdout).Encode(samples)
}

// beServer prints its addresses, and serves until its input ends.
func (j job) beServer() error {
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
