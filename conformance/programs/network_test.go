package programs

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"net"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A network listens and dials on one transport, and asserts that every
// connection is on it. Programs get the connections as package sdp made them.
type network struct {
	t         *testing.T
	ctx       context.Context // ends when the test times out, or after the clean-ups
	transport sdp.Transport
	allowed   []sdp.Transport // for dials
	served    []sdp.Transport // by listeners; nil means all
	host      string

	dialled, accepted atomic.Int32
}

func onEveryTransport(t *testing.T, f func(*testing.T, *network)) {
	for _, transport := range []sdp.Transport{sdp.TCP, sdp.SharedMemory, sdp.RDMA, sdp.Rsocket} {
		t.Run(transport.String(), func(t *testing.T) {
			host := "127.0.0.1"
			if transport == sdp.SharedMemory && runtime.GOOS != "linux" {
				t.Skip("shared memory needs Linux")
			}
			if transport == sdp.RDMA || transport == sdp.Rsocket {
				if host = os.Getenv("SDP_TEST_ADDR"); host == "" {
					t.Skip("SDP_TEST_ADDR does not name an address on an RDMA interface")
				}
			}
			if transport == sdp.Rsocket && testkit.OnSoftIWARP() {
				t.Skip("iWARP has no rsocket")
			}
			ctx, cancel := context.WithTimeout(context.Background(), 2*testkit.Timeout) // A test is many waits.
			t.Cleanup(cancel)
			n := &network{t: t, ctx: ctx, transport: transport, allowed: []sdp.Transport{transport}, host: host}
			if transport == sdp.RDMA && testkit.OnSoftIWARP() {
				n.served = n.allowed
			} else if transport == sdp.RDMA {
				n.allowCompanion()
			}
			f(t, n)
			assert.Positive(t, n.dialled.Load(), "the client did not dial through package sdp")
			assert.Positive(t, n.accepted.Load(), "the server did not accept through package sdp")
		})
	}
}

// allowCompanion allows TCP beside RDMA, as programs do by default. No connection may move
// to it, and no proof may fail.
func (n *network) allowCompanion() {
	require.NoError(n.t, testkit.MakeKnown(n.host, func(address string) error {
		_, err := n.dial(n.ctx, "tcp", address)
		return err
	}))
	n.allowed = append(n.allowed, sdp.TCP)
	before := sdp.ReadStats()
	n.t.Cleanup(func() {
		assert.Equal(n.t, before.Moves, sdp.ReadStats().Moves, "moves")
		assert.Equal(n.t, before.FailedProofs, sdp.ReadStats().FailedProofs, "failed proofs")
	})
}

// watch asserts c's transport, and closes it when n.ctx ends, so that a
// program that is stuck fails.
func (n *network) watch(c net.Conn) {
	assert.Equal(n.t, n.transport, sdp.TransportOf(c))
	context.AfterFunc(n.ctx, func() { _ = c.Close() })
}

func (n *network) dial(ctx context.Context, network, address string) (net.Conn, error) {
	d := sdp.Dialer{Transports: n.allowed}
	c, err := d.DialContext(ctx, network, address)
	if err == nil {
		n.dialled.Add(1)
		n.watch(c)
	}
	return c, err
}

type listener struct {
	net.Listener
	n *network
}

func (l listener) Accept() (net.Conn, error) {
	c, err := l.Listener.Accept()
	if err == nil {
		l.n.accepted.Add(1)
		l.n.watch(c)
	}
	return c, err
}

func (n *network) listen() net.Listener {
	config := sdp.ListenConfig{Transports: n.served}
	ln, err := config.Listen(n.ctx, "tcp", net.JoinHostPort(n.host, "0"))
	require.NoError(n.t, err)
	context.AfterFunc(n.ctx, func() { _ = ln.Close() })
	return listener{ln, n}
}

// background runs f, which must have returned by the end of the clean-ups that
// are registered after this call.
func (n *network) background(f func()) {
	done := make(chan struct{})
	n.t.Cleanup(func() { wait(n, done, "a background task to end") })
	go func() {
		defer close(done)
		f()
	}()
}

// wait may be called from any goroutine. It gives a zero value if n.ctx ends.
func wait[T any](n *network, ch <-chan T, what string) T {
	var v T
	select {
	case v = <-ch:
	case <-n.ctx.Done():
		n.t.Errorf("gave up waiting for %s", what)
	}
	return v
}

func concurrently(count int, f func(i int)) {
	var wg sync.WaitGroup
	for i := range count {
		wg.Go(func() { f(i) })
	}
	wg.Wait()
}

// bulk is a size that overruns the windows of the transports and the programs.
func bulk() int {
	if testing.Short() || testkit.InGuest() {
		return 300_001
	}
	return 3_000_001
}

// digest stands in for a payload in assertions, to keep failures readable.
func digest(p []byte) string { return fmt.Sprintf("%d bytes, %x", len(p), sha256.Sum256(p)) }

// assertEchoes writes p to w and then calls finish, while it reads r to its end.
func assertEchoes(t *testing.T, w io.Writer, finish func() error, r io.Reader, p []byte) {
	t.Helper()
	var wg sync.WaitGroup
	defer wg.Wait()
	wg.Go(func() {
		_, err := w.Write(p)
		assert.NoError(t, err)
		assert.NoError(t, finish())
	})
	got, err := io.ReadAll(r)
	assert.NoError(t, err)
	assert.Equal(t, digest(p), digest(got))
}
