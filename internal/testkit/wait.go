package testkit

import (
	"errors"
	"testing"
	"time"
)

// Timeout bounds the wait for something that must happen. It is long enough for
// an emulated guest on a busy host, so only a test that fails waits this long.
const Timeout = 90 * time.Second

// Poll calls check until it returns nil. Once limit has passed, it returns the
// last error instead. It calls check on the caller's goroutine, so check may end
// the test, which the condition of testify's Eventually may not.
func Poll(limit time.Duration, check func() error) error {
	for start := time.Now(); ; {
		err := check()
		waited := time.Since(start)
		if err == nil || waited > limit {
			return err
		}
		// The pause grows with the wait: a short wait ends promptly, and a long one
		// leaves the processor to whatever it is waiting for.
		time.Sleep(min(time.Millisecond+waited/8, 100*time.Millisecond))
	}
}

var errNotYet = errors.New("the condition does not hold")

// Eventually waits until holds returns true, and ends the test if that takes
// longer than Timeout. The message names what was awaited.
func Eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	err := Poll(Timeout, func() error {
		if holds() {
			return nil
		}
		return errNotYet
	})
	if err != nil {
		t.Fatalf("timed out after %v waiting for: %s", Timeout, what)
	}
}

// EventuallyNoError is Eventually for a check whose error says what is amiss.
func EventuallyNoError(t testing.TB, check func() error) {
	t.Helper()
	if err := Poll(Timeout, check); err != nil {
		t.Fatalf("timed out after %v: %v", Timeout, err)
	}
}
