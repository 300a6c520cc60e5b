package testkit

import (
	"os"
	"syscall"
	"testing"
)

// MemoryCgroup is NewMemoryCgroup for a test, which Need skips or fails if there
// can be no such cgroup. The cgroup is removed when the test ends.
func MemoryCgroup(t testing.TB) Cgroup {
	t.Helper()
	if InGuest() {
		// A guest boots with no cgroup file system.
		if err := syscall.Mount("cgroup2", cgroupRoot, "cgroup2", 0, ""); err != syscall.EBUSY {
			Need(t, "cgroups", err)
		}
		Need(t, "a memory controller", os.WriteFile(cgroupRoot+"/cgroup.subtree_control", []byte("+memory"), 0))
	}
	g, err := NewMemoryCgroup()
	Need(t, "a memory cgroup", err)
	// A process that was killed stays in its cgroup for a moment.
	t.Cleanup(func() { EventuallyNoError(t, g.Remove) })
	return g
}
