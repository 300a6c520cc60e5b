// Package conformance holds an implementation of [net.Conn] and [net.Listener]
// to what Go programs assume of TCP: the byte stream, deadlines, closing,
// listening and dialling, the use of resources, and behaviour under load.
//
// The right result is always the one that package net gives on Linux, down to
// the shape of its errors. The suite includes [nettest.TestConn].
//
// CloseWrite, CloseRead, SetLinger, ReadFrom, WriteTo and a listener's
// SetDeadline are optional: a test that needs a missing one is skipped.
//
// The suite assumes that a connection buffers at least 64 KiB that its peer has
// not read, and blocks before 256 MiB. It measures no speed. A test that has not
// ended after a minute, or five with [Network.Slow], fails with a goroutine dump.
package conformance

import (
	"context"
	"maps"
	"net"
	"slices"
	"sync"
	"testing"
	"time"
)

// Network is a way to listen and to dial. Listen and Dial are required, and must
// be safe for concurrent use.
type Network struct {
	// Listen is called as [net.Listen] is, for the network "tcp".
	Listen func(network, address string) (net.Listener, error)
	// Dial is called as [net.Dialer.DialContext] is.
	Dial func(ctx context.Context, network, address string) (net.Conn, error)
	// Host is the IP address to listen on and dial. The default is 127.0.0.1.
	Host string
	// Check, if set, is called on both ends of every connection, for example to
	// assert its transport. It may call t.Fatal. The peer may already be gone.
	Check func(t *testing.T, c net.Conn)
	// Slow gives smaller counts and longer timeouts, for an emulated machine.
	// The -short flag gives the smaller counts alone.
	Slow bool
	// Differences maps the name of a subtest of [Run], such as "CloseRead", to
	// the reason why this network differs from TCP there. The subtest is skipped
	// with that reason. An unknown name or an empty reason fails the suite.
	Differences map[string]string
}

// Run runs the suite as subtests of t, a few at a time. When it returns, all
// have ended, and their connections and listeners are closed.
//
// Some subtests count the process's goroutines, threads and descriptors, and one
// changes GOMAXPROCS, so do not call Run in parallel with other tests.
func Run(t *testing.T, n Network) {
	t.Helper()
	run(t, n, timeoutsFor(n))
}

// timeouts are how long the suite waits before it calls something a failure.
type timeouts struct {
	test     time.Duration // for a test to end
	settling time.Duration // for a condition that is polled
}

func timeoutsFor(n Network) timeouts {
	limit := time.Minute
	if n.Slow {
		limit *= 5
	}
	return timeouts{test: limit, settling: limit / 2}
}

// A test is one subtest of Run.
type test struct {
	name string
	body func(*scope)
	// alone is for a test that observes the whole process, or that frees a port
	// which another test's listener could take.
	alone bool
}

const nettestName = "nettest"

func allTests() []test {
	return slices.Concat(loadTests(), streamTests(), copyTests(), deadlineTests(),
		closingTests(), listenTests(), resourceTests())
}

// subtestNames returns the names that Network.Differences may use. They are API:
// testdata/subtests.txt lists them.
func subtestNames(tests []test) []string {
	names := []string{nettestName}
	for _, tc := range tests {
		names = append(names, tc.name)
	}
	return names
}

func run(t *testing.T, n Network, limits timeouts) {
	t.Helper()
	tests := allTests()
	if n.Host == "" {
		n.Host = "127.0.0.1"
	}
	validate(t, n, tests)

	subtest := func(name string, f func(*testing.T)) {
		t.Run(name, func(t *testing.T) {
			if reason, ok := n.Differences[name]; ok {
				t.Skip("differs from TCP: " + reason)
			}
			f(t)
		})
	}
	runTest := func(tc test) {
		subtest(tc.name, func(t *testing.T) {
			s := newScope(t, n, limits)
			defer s.end()
			s.supervise(func() { tc.body(s) })
		})
	}

	// t.Parallel would put the subtests off until Run's caller has returned.
	width := 6
	if n.Slow {
		width = 3
	}
	slots := make(chan struct{}, width)
	var wg sync.WaitGroup
	together := func(f func()) {
		slots <- struct{}{}
		wg.Go(func() {
			defer func() { <-slots }()
			f()
		})
	}
	together(func() { subtest(nettestName, func(t *testing.T) { runNettest(t, n, limits) }) })
	for _, tc := range tests {
		if !tc.alone {
			together(func() { runTest(tc) })
		}
	}
	wg.Wait()
	for _, tc := range tests {
		if tc.alone {
			runTest(tc)
		}
	}
}

func validate(t *testing.T, n Network, tests []test) {
	t.Helper()
	if n.Listen == nil || n.Dial == nil {
		t.Fatal("conformance: Network.Listen and Network.Dial must both be set")
	}
	if net.ParseIP(n.Host) == nil {
		t.Fatalf("conformance: Network.Host %q is not an IP address", n.Host)
	}
	names := subtestNames(tests)
	for _, name := range slices.Sorted(maps.Keys(n.Differences)) {
		if !slices.Contains(names, name) {
			t.Fatalf("conformance: Network.Differences names an unknown test %q; the tests are %v", name, names)
		}
		if n.Differences[name] == "" {
			t.Fatalf("conformance: Network.Differences gives no reason for %q", name)
		}
	}
}
