//go:build !linux

package main

import (
	"errors"
	"os"
	"os/exec"
	"syscall"
	"time"
)

func dieWithParent(*exec.Cmd)                     {}
func cpuTime(int) (time.Duration, error)          { return 0, errors.ErrUnsupported }
func memoryOf(int) (int, error)                   { return 0, errors.ErrUnsupported }
func newTicker(time.Duration) (*os.File, error)   { return nil, errors.ErrUnsupported }
func createShared(int) (string, error)            { return "", errors.ErrUnsupported }
func mapShared(string, int) ([]byte, error)       { return nil, errors.ErrUnsupported }
func dieEvenIfStopped(*exec.Cmd)                  {}
func suspend(*os.Process) error                   { return errors.ErrUnsupported }
func resume(*os.Process) error                    { return errors.ErrUnsupported }
func allowedCPUs() ([]int, error)                 { return nil, errors.ErrUnsupported }
func confineThread(int, []int) error              { return errors.ErrUnsupported }
func ownThreads() ([]int, error)                  { return nil, errors.ErrUnsupported }
func restartTicker(*os.File, time.Duration) error { return errors.ErrUnsupported }
func setBacklog(syscall.Conn, int) error          { return errors.ErrUnsupported }
