//go:build !linux

package main

import (
	"errors"
	"os"
	"os/exec"
	"time"
)

func dieWithParent(*exec.Cmd)                      {}
func cpuTime(int) (time.Duration, error)           { return 0, errors.ErrUnsupported }
func newMetronome(time.Duration) (*os.File, error) { return nil, errors.ErrUnsupported }
func createShared(int) (string, error)             { return "", errors.ErrUnsupported }
func mapShared(string, int) ([]byte, error)        { return nil, errors.ErrUnsupported }
