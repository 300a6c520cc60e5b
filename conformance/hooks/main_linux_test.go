package hooks

import (
	"cmp"
	"context"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/sdpnet/sdpnet/conformance"
	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp"
)

var (
	hooked = os.Getenv("SDP_TEST_HOOKS") != ""
	host   = cmp.Or(os.Getenv("SDP_TEST_ADDR"), "127.0.0.1")
	fast   = sdp.SharedMemory
)

func TestMain(m *testing.M) {
	if os.Getenv("SDP_TEST_ADDR") != "" {
		fast = sdp.RDMA
		// A slow guest may need longer than a first dial usually waits.
		_ = os.Setenv("SDP_DIAL_WAIT", "1m")
		_ = os.Setenv("SDP_TRANSPORTS", "rdma,tcp")
	}
	goleak.VerifyTestMain(m)
}

// A way is how a program listens and dials, and the transport that it must get.
type way struct {
	listen func(network, address string) (net.Listener, error)
	dial   func(ctx context.Context, network, address string) (net.Conn, error)
	want   sdp.Transport
}

func throughNet() way {
	w := way{net.Listen, new(net.Dialer).DialContext, sdp.TCP}
	if hooked {
		w.want = fast
	}
	return w
}

func byHand() way { return way{sdp.Listen, sdp.DialContext, fast} }

func plainTCP() way {
	only := []sdp.Transport{sdp.TCP}
	listen := func(network, address string) (net.Listener, error) {
		return (&sdp.ListenConfig{Transports: only}).Listen(context.Background(), network, address)
	}
	return way{listen, (&sdp.Dialer{Transports: only}).DialContext, sdp.TCP}
}

func eachWay(t *testing.T, test func(t *testing.T, w way)) {
	t.Run("net", func(t *testing.T) { test(t, throughNet()) })
	t.Run("by hand", func(t *testing.T) { test(t, byHand()) })
}

func anyPort() string { return net.JoinHostPort(host, "0") }

func (w way) listener(t *testing.T) net.Listener {
	t.Helper()
	ln, err := w.listen("tcp", anyPort())
	require.NoError(t, err)
	t.Cleanup(func() { _ = ln.Close() })
	return ln
}

// A tcpLike has the methods that a net.TCPConn and an sdp.Conn share.
type tcpLike interface {
	net.Conn
	io.ReaderFrom
	syscall.Conn
	CloseRead() error
	CloseWrite() error
	SetLinger(int) error
}

// own checks a new connection's transport, bounds its calls, and closes it after the test.
func (w way) own(t *testing.T, c net.Conn, err error) tcpLike {
	t.Helper()
	require.NoError(t, err)
	t.Cleanup(func() { _ = c.Close() })
	require.Equal(t, w.want.String(), sdp.TransportOf(c).String())
	require.NoError(t, c.SetDeadline(time.Now().Add(testkit.Timeout)))
	return c.(tcpLike)
}

func (w way) accept(t *testing.T, ln net.Listener) tcpLike {
	t.Helper()
	c, err := ln.Accept()
	return w.own(t, c, err)
}

func (w way) connect(t *testing.T, ln net.Listener) (client, server tcpLike) {
	t.Helper()
	c, err := w.dial(context.Background(), "tcp", ln.Addr().String())
	return w.own(t, c, err), w.accept(t, ln)
}

func (w way) pair(t *testing.T) (client, server tcpLike) {
	t.Helper()
	return w.connect(t, w.listener(t))
}

// background runs f meanwhile, and returns a function that waits for it to succeed.
func background(t *testing.T, f func() error) (wait func()) {
	result := make(chan error, 1)
	go func() { result <- f() }()
	return func() {
		t.Helper()
		require.NoError(t, <-result)
	}
}

// sendPattern writes n bytes of the pattern in the background, and then ends the stream.
func sendPattern(t *testing.T, c net.Conn, n int) (wait func()) {
	return background(t, func() error {
		_, err := c.Write(testkit.PatternAt(0, n))
		return cmp.Or(err, c.(interface{ CloseWrite() error }).CloseWrite())
	})
}

// expectPattern checks in the background that c gives n bytes of the pattern, and then ends.
func expectPattern(t *testing.T, c net.Conn, n int) (wait func()) {
	var got testkit.Stream
	done := background(t, func() error {
		_, err := io.Copy(&got, struct{ io.Reader }{c})
		return err
	})
	return func() {
		t.Helper()
		done()
		require.EqualValues(t, n, got.Offset())
	}
}

func TestConformance(t *testing.T) {
	if !hooked {
		t.Skip("package conformance runs the suite on plain TCP")
	}
	w := throughNet()
	conformance.Run(t, conformance.Network{
		Listen: w.listen, Dial: dialUnhurried, Host: host, Slow: testkit.InGuest(),
		Check: func(t *testing.T, c net.Conn) {
			require.IsType(t, &net.TCPConn{}, c)
			require.Equal(t, w.want.String(), sdp.TransportOf(c).String())
		},
	})
}

// dialUnhurried turns a dial that settled for TCP, because a near deadline cut its
// proof short, into one that ran out of time. The suite then gives the next dial longer.
func dialUnhurried(ctx context.Context, network, address string) (net.Conn, error) {
	deadline, limited := ctx.Deadline()
	hurried := limited && time.Until(deadline) < 2*time.Second
	c, err := new(net.Dialer).DialContext(ctx, network, address)
	if err != nil || !hurried || sdp.TransportOf(c) != sdp.TCP {
		return c, err
	}
	_ = c.Close()
	<-ctx.Done()
	return nil, ctx.Err()
}
