//go:build unix

package gocmd

import (
	"os"
	"os/exec"
	"syscall"
)

// execute replaces this process, so that signals and the exit status are the program's own.
func execute(program string, args []string) error {
	path, err := exec.LookPath(program)
	if err != nil {
		return err
	}
	return &os.PathError{Op: "exec", Path: path, Err: syscall.Exec(path, append([]string{program}, args...), os.Environ())}
}
