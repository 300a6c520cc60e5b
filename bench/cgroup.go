//go:build !workeronly

package main

import (
	"errors"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

type cgroup = testkit.Cgroup

// newCgroup makes a cgroup whose processes may use the time of so many processors
// between them.
func newCgroup(cpus float64) (cgroup, error) {
	g, err := testkit.NewCPUCgroup(cpus)
	if errors.Is(err, testkit.ErrNoCgroup) {
		err = errors.Join(errUnavailable, err)
	}
	return g, err
}
