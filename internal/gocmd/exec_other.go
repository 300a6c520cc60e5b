//go:build !unix

package gocmd

import (
	"errors"
	"os"
	"os/exec"
	"os/signal"
)

// execute runs a program in this one's place.
func execute(program string, args []string) error {
	cmd := exec.Command(program, args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	// The console interrupts the program too, and that decides what happens.
	signal.Notify(make(chan os.Signal, 1), os.Interrupt)
	err := cmd.Run()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return ExitError(exit.ExitCode())
	}
	return err
}
