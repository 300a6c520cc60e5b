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
)

func command(ctx context.Context, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, args[0], args[1:]...)
	dieWithParent(cmd)
	return cmd
}

// output runs a command. Its error has all that the command printed.
func output(name string, cmd *exec.Cmd) (string, error) { return outputOn(nil, name, cmd) }

// outputOn is output for a command that is confined to cpus, if there are any.
func outputOn(cpus []int, name string, cmd *exec.Cmd) (string, error) {
	var out, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &out, &stderr
	var err error
	if cpus == nil {
		err = cmd.Start()
	} else {
		err = startOn(cpus, cmd)
	}
	if err == nil {
		err = cmd.Wait()
	}
	return out.String(), explain(name, err, append(stderr.Bytes(), out.Bytes()...))
}

func explain(name string, err error, printed []byte) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w: %s", name, err, bytes.TrimSpace(printed))
}

// A worker is a copy of this program that does one part of a job. It answers in JSON, and exits
// when its standard input ends. A client reads a serverInfo there, and then takes a turn for each byte.
type worker struct {
	role    role
	process *os.Process
	stdin   io.WriteCloser
	out     *os.File
	answers *json.Decoder
	ended   chan error
}

// startWorker calls failed if the worker ends badly.
func startWorker(ctx context.Context, r role, j job, failed func()) (*worker, error) {
	args, err := childArgs(j.Build, r, j)
	if err != nil {
		return nil, err
	}
	cmd := command(ctx, j.cgroup.Command(args)...)
	cmd.Env = j.environment()
	dieEvenIfStopped(cmd)
	// Wait would close the pipe of StdoutPipe before the last answer is read.
	out, theirs, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer theirs.Close()
	var stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = theirs, &stderr
	stdin, err := cmd.StdinPipe()
	if err == nil {
		err = startOn(j.CPUs[:], cmd)
	}
	if err != nil {
		out.Close()
		return nil, err
	}
	w := &worker{role: r, process: cmd.Process, stdin: stdin, out: out, answers: json.NewDecoder(out), ended: make(chan error, 1)}
	go func() {
		err := explain(string(r), cmd.Wait(), stderr.Bytes())
		if err != nil {
			failed()
		}
		w.ended <- err
	}()
	return w, nil
}

// startTurn tells the worker to take a turn.
func (w *worker) startTurn() error {
	_, err := w.stdin.Write([]byte{'\n'})
	return err
}

// ready is the answer of a client that is waiting for its turn.
type ready struct{}

func answerOf[T ready | []string | outcome](w *worker) (answer T, err error) {
	if err := w.answers.Decode(&answer); err != nil {
		return answer, fmt.Errorf("the %s gave no answer: %w", w.role, err)
	}
	return answer, nil
}

// end waits for the worker to exit. If it failed, the error has what it printed.
func (w *worker) end() error {
	w.stdin.Close()
	return errors.Join(<-w.ended, w.out.Close())
}
