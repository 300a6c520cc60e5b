package testkit

import (
	"fmt"
	"testing"
)

// AllocatesNothing fails the test unless it sees f called n times in a row without one allocation.
// The count is the whole process's, and the library also allocates by the clock, as when it reads
// the host's limits. An average over the calls would therefore grow as the host gets slower.
func AllocatesNothing(t testing.TB, what string, n int, f func()) {
	t.Helper()
	err := Poll(Timeout, func() error {
		allocations := testing.AllocsPerRun(1, func() {
			for range n {
				f()
			}
		})
		if allocations > 0 {
			return fmt.Errorf("%d calls made %v allocations", n, allocations)
		}
		return nil
	})
	if err != nil {
		t.Errorf("%s: %v", what, err)
	}
}
