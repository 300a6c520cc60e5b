//go:build workeronly

package main

import "errors"

// The build for -against has the tag workeronly, because older commits have no
// package testkit. That build runs only as a client or a server, which its parent
// has already put in the cgroup.

type cgroup struct{}

func newCgroup(float64) (cgroup, error)       { return cgroup{}, errors.ErrUnsupported }
func (cgroup) Command(args []string) []string { return args }
func (cgroup) Remove() error                  { return nil }
