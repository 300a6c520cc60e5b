//go:build linux

package conformance

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path"
	"runtime"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// Each of these is TCP with one fault. They embed the interface, which hides
// the optional methods.

// keepsSlice sends a small Write from the caller's slice at the next Write.
type keepsSlice struct {
	net.Conn
	kept []byte
}

func (c *keepsSlice) Write(p []byte) (int, error) {
	if _, err := c.Conn.Write(c.kept); err != nil {
		return 0, err
	}
	c.kept = nil
	if len(p) <= 100 {
		c.kept = p
		return len(p), nil
	}
	return c.Conn.Write(p)
}

// dropsTail holds a byte back, and forgets it at Close.
type dropsTail struct {
	net.Conn
	held []byte
}

func (c *dropsTail) Write(p []byte) (int, error) {
	all := append(c.held, p...) //nolint:gocritic // held is replaced below
	c.held = all[len(all)-1:]
	_, err := c.Conn.Write(all[:len(all)-1])
	return len(p), err
}

type interleaves struct{ net.Conn }

func (c interleaves) Write(p []byte) (int, error) {
	n, err := c.Conn.Write(p[:len(p)/2])
	if err != nil {
		return n, err
	}
	time.Sleep(time.Millisecond)
	m, err := c.Conn.Write(p[n:])
	return n + m, err
}

// changesErrors passes Read's errors through a function.
type changesErrors struct {
	net.Conn
	change func(error) error
}

func (c changesErrors) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if err != nil {
		err = c.change(err)
	}
	return n, err
}

// keepsFirstDeadline ignores a deadline that is moved.
type keepsFirstDeadline struct {
	net.Conn
	set atomic.Bool
}

func (c *keepsFirstDeadline) SetDeadline(t time.Time) error {
	if c.set.Swap(true) {
		return nil
	}
	return c.Conn.SetDeadline(t)
}

type overstates struct{ net.Conn }

func (c overstates) Write(p []byte) (int, error) {
	n, err := c.Conn.Write(p)
	if err != nil {
		n++
	}
	return n, err
}

type neverBlocks struct{ net.Conn }

func (neverBlocks) Write(p []byte) (int, error) { return len(p), nil }

// hangs has a Read that not even Close can end.
type hangs struct{ net.Conn }

func (hangs) Read([]byte) (int, error) { select {} }

type holdsThread struct{ net.Conn }

func (c holdsThread) Read(p []byte) (int, error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	return c.Conn.Read(p)
}

// leaksDescriptor makes a copy of c's descriptor, which exec does not close.
func leaksDescriptor(c net.Conn) net.Conn {
	if raw, err := c.(*net.TCPConn).SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _, _ = syscall.Dup(int(fd)) })
	}
	return c
}

// A fault is a way to spoil a Network, and what the suite must say of it.
type fault struct {
	spoil            func(*Network)
	subtest, message string
	test, settling   time.Duration // shorter timeouts, for a fault that only waiting shows
}

func faults() map[string]fault {
	changeErrors := func(change func(error) error) func(*Network) {
		return wrap(func(c net.Conn) net.Conn { return changesErrors{c, change} })
	}
	return map[string]fault{
		"KeepsSlice": {
			spoil:   wrap(func(c net.Conn) net.Conn { return &keepsSlice{Conn: c} }),
			subtest: "SliceAfterWrite", message: "wrong byte at offset 0",
		},
		"DropsTail": {
			spoil:   wrap(func(c net.Conn) net.Conn { return &dropsTail{Conn: c} }),
			subtest: "WriteThenClose", message: "EOF with 1 of 1 bytes still to come",
		},
		"Interleaves": {
			spoil:   wrap(func(c net.Conn) net.Conn { return interleaves{c} }),
			subtest: "ConcurrentWrites", message: "is interleaved with another",
		},
		"WrapsEOF": {
			spoil:   changeErrors(func(err error) error { return fmt.Errorf("read: %w", err) }),
			subtest: "EndOfStream", message: "want a bare io.EOF",
		},
		"CleanEOFOnAbort": {
			spoil: changeErrors(func(err error) error {
				if errors.Is(err, syscall.ECONNRESET) {
					return io.EOF
				}
				return err
			}),
			subtest: "CloseWithUnreadData", message: "(EOF); want a *net.OpError",
		},
		"BareTimeout": {
			spoil:   changeErrors(errors.Unwrap),
			subtest: "TimeoutError", message: "(i/o timeout); want a *net.OpError",
		},
		"IgnoresMovedDeadline": {
			spoil:   wrap(func(c net.Conn) net.Conn { return &keepsFirstDeadline{Conn: c} }),
			subtest: "DeadlineMovedLater", message: "i/o timeout",
		},
		"OverstatesCount": {
			spoil:   wrap(func(c net.Conn) net.Conn { return overstates{c} }),
			subtest: "WriteTimesOutPartWay", message: "wrong byte at offset",
		},
		"NeverBlocks": {
			spoil:   wrap(func(c net.Conn) net.Conn { return neverBlocks{c} }),
			subtest: "PeerNotReading", message: "that nobody reads",
		},
		"Hangs": {
			spoil:   wrap(func(c net.Conn) net.Conn { return hangs{c} }),
			subtest: "ShortRead", message: "stuck: the test has not ended", test: 300 * time.Millisecond,
		},
		"ChildInherits": {
			spoil:   wrap(leaksDescriptor),
			subtest: "ChildProcesses", message: "a child's descriptors",
		},
		"LeaksGoroutine": {
			spoil: wrap(func(c net.Conn) net.Conn {
				go func() { select {} }()
				return c
			}),
			subtest: "Churn", message: "closed connections have left", settling: time.Millisecond,
		},
		"HoldsThread": {
			spoil:   wrap(func(c net.Conn) net.Conn { return holdsThread{c} }),
			subtest: "IdleConnections", message: "blocked Reads hold", settling: time.Millisecond,
		},
		"FailsCheck": {
			spoil:   func(n *Network) { n.Check = func(t *testing.T, _ net.Conn) { t.Fatal("wrong transport") } },
			subtest: "nettest", message: "wrong transport",
		},
		"UnknownDifference": {
			spoil:   func(n *Network) { n.Differences = map[string]string{"CloseReed": "a slip"} },
			message: `unknown test "CloseReed"`,
		},
		"DifferenceWithoutReason": {
			spoil:   func(n *Network) { n.Differences = map[string]string{"CloseRead": ""} },
			message: `no reason for "CloseRead"`,
		},
		"NoDial":  {spoil: func(n *Network) { n.Dial = nil }, message: "must both be set"},
		"BadHost": {spoil: func(n *Network) { n.Host = "[::1]" }, message: "is not an IP address"},
	}
}

type wrappingListener struct {
	net.Listener
	wrap func(net.Conn) net.Conn
}

func (l wrappingListener) Accept() (net.Conn, error) {
	c, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return l.wrap(c), nil
}

// wrap passes both ends of every connection through f.
func wrap(f func(net.Conn) net.Conn) func(*Network) {
	return func(n *Network) {
		listen, dial := n.Listen, n.Dial
		n.Listen = func(network, address string) (net.Listener, error) {
			ln, err := listen(network, address)
			if err != nil {
				return nil, err
			}
			return wrappingListener{ln, f}, nil
		}
		n.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
			c, err := dial(ctx, network, address)
			if err != nil {
				return nil, err
			}
			return f(c), nil
		}
	}
}

const (
	faultVariable      = "CONFORMANCE_FAULT"
	differenceVariable = "CONFORMANCE_DIFFERENCE"
)

// TestSpoiled is the second process of the tests below, where it may fail.
func TestSpoiled(t *testing.T) {
	f, ok := faults()[os.Getenv(faultVariable)]
	if !ok {
		t.Skip("runs only as a child of another test")
	}
	n := tcp(t)
	f.spoil(&n)
	if reason := os.Getenv(differenceVariable); reason != "" {
		n.Differences = map[string]string{f.subtest: reason}
	}
	usual := timeoutsFor(n)
	run(t, n, timeouts{test: cmp.Or(f.test, usual.test), settling: cmp.Or(f.settling, usual.settling)})
}

func runSpoiled(t *testing.T, name string, env ...string) (output string, exitCode int) {
	self, err := os.Executable()
	require.NoError(t, err)
	cmd := exec.CommandContext(t.Context(), self, "-test.v", "-test.run=^TestSpoiled$/^"+faults()[name].subtest+"$")
	cmd.Env = append(append(os.Environ(), faultVariable+"="+name, "GOMAXPROCS=2"), env...)
	out, err := cmd.CombinedOutput()
	require.NotNil(t, cmd.ProcessState, "%v", err)
	return string(out), cmd.ProcessState.ExitCode()
}

func TestFaultsAreCaught(t *testing.T) {
	for name, f := range faults() {
		t.Run(name, func(t *testing.T) {
			out, code := runSpoiled(t, name)
			assert.Equal(t, 1, code, out)
			assert.Contains(t, out, "--- FAIL: "+path.Join("TestSpoiled", f.subtest)+" ")
			assert.Contains(t, out, f.message)
		})
	}
}

func TestDifferenceIsSkipped(t *testing.T) {
	out, code := runSpoiled(t, "WrapsEOF", differenceVariable+"=it wraps every error")
	assert.Zero(t, code, out)
	assert.Contains(t, out, "--- SKIP: TestSpoiled/EndOfStream ")
	assert.Contains(t, out, "differs from TCP: it wraps every error")
}
