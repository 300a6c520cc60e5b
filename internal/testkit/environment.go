package testkit

import (
	"os"
	"runtime/debug"
	"slices"
	"testing"
)

// InGuest reports whether the test runs in an emulated guest of
// conformance/guest/run, where it is slow and may change the machine freely.
func InGuest() bool { return os.Getenv("SDP_TEST_GUEST") != "" }

// OnSoftIWARP reports whether the test runs in a guest whose device is software iWARP. That has
// the TCP port for itself, so it serves only a listener that allows rdma alone.
func OnSoftIWARP() bool { return os.Getenv("SDP_TEST_DEVICE") == "siw0" }

// Long reports whether the long forms of tests are wanted.
func Long() bool { return os.Getenv("SDP_TEST_LONG") != "" }

// Race reports whether the binary was built with the race detector.
func Race() bool {
	info, _ := debug.ReadBuildInfo()
	return info != nil && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}

// Need skips the test if err, the result of trying to get what it needs, is not
// nil. With SDP_TEST_STRICT set, as in CI, it fails the test instead.
func Need(t testing.TB, what string, err error) {
	t.Helper()
	if err == nil {
		return
	}
	if os.Getenv("SDP_TEST_STRICT") != "" {
		t.Fatalf("SDP_TEST_STRICT forbids a skip: needs %s: %v", what, err)
	}
	t.Skipf("needs %s: %v", what, err)
}

// Size chooses the size of a test in a guest, where emulation makes everything
// slow: short, unless the long forms are wanted. Outside a guest it returns full.
func Size[T any](full, short T) T {
	if InGuest() && !Long() {
		return short
	}
	return full
}
