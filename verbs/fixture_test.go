//go:build linux && cgo

package verbs

import (
	"errors"
	"io"
	"net/netip"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

const (
	depth = 128
)

func deviceAddr(t testing.TB, variable string) netip.Addr {
	t.Helper()
	text := os.Getenv(variable)
	if text == "" {
		t.Skipf("needs an RDMA device: set %s to its address", variable)
	}
	addr, err := netip.ParseAddr(text)
	require.NoError(t, err)
	return addr
}

func must[T any](value T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		require.NoError(t, err)
		return value
	}
}

// own closes c at the end of the test, unless the test has.
func own[T io.Closer](c T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		require.NoError(t, err)
		t.Cleanup(func() {
			if err := c.Close(); !errors.Is(err, os.ErrClosed) {
				assert.NoError(t, err)
			}
		})
		return c
	}
}

// closeAtTimeout fails a wait for an event that never comes.
func closeAtTimeout[T any](s *eventSource[T]) (stop func() bool) {
	return time.AfterFunc(testkit.Timeout, func() { _ = s.close() }).Stop
}

// await takes the next event, of one type. Timewait may end at any moment.
func await(t testing.TB, m *Manager, want EventType) Event {
	t.Helper()
	defer closeAtTimeout(m.events)()
	for {
		if event := must(m.Next())(t); event.Type != EventTimewaitExit {
			require.Equal(t, want, event.Type, "status %d", event.Code)
			return event
		}
	}
}

func listen(t testing.TB, m *Manager, ip netip.Addr) *ID {
	t.Helper()
	id := own(m.NewID())(t)
	require.NoError(t, id.Bind(netip.AddrPortFrom(ip, 0), false))
	require.NoError(t, id.Listen(16))
	return id
}

func resolve(t testing.TB, m *Manager, dst netip.AddrPort) *ID {
	t.Helper()
	id := own(m.NewID())(t)
	require.NoError(t, id.SetTOS(0))
	require.NoError(t, id.SetAckTimeout(18))
	require.NoError(t, id.ResolveAddr(netip.AddrPort{}, dst, testkit.Timeout))
	require.Same(t, id, await(t, m, EventAddrResolved).ID)
	require.NoError(t, id.ResolveRoute(testkit.Timeout))
	await(t, m, EventRouteResolved)
	return id
}

// An end is an id with all that it needs to carry data.
type end struct {
	*ID
	pd      *PD
	channel *Channel
	cq      *CQ
	qp      *QP
	mr      *MR
	mem     []byte
}

func mapMemory(t testing.TB, size int) []byte {
	t.Helper()
	mem := must(unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE))(t)
	t.Cleanup(func() { assert.NoError(t, unix.Munmap(mem)) })
	return mem
}

func newEnd(t testing.TB, id *ID, tag uint64) *end {
	t.Helper()
	e := &end{ID: id, mem: mapMemory(t, 16<<10)}
	e.pd = own(id.Device().NewPD())(t)
	e.channel = own(id.Device().NewChannel())(t)
	e.cq = own(e.channel.NewCQ(2*depth, int(tag), tag))(t)
	e.mr = own(e.pd.Register(e.mem, AccessRemoteWrite))(t)
	e.qp = own(id.NewQP(e.pd, e.cq, QPConfig{SendDepth: depth, RecvDepth: depth}))(t)
	return e
}

func (e *end) close(t testing.TB) {
	t.Helper()
	for _, c := range []io.Closer{e.qp, e.cq, e.mr, e.channel, e.pd, e.ID} {
		require.NoError(t, c.Close())
	}
}

// completions waits for exactly n.
func (e *end) completions(t testing.TB, n int) []Completion {
	t.Helper()
	defer closeAtTimeout(e.channel.events)()
	all, tags := make([]Completion, n), make([]uint64, 4)
	for rest := all; ; {
		require.NoError(t, e.cq.Arm())
		if rest = rest[must(e.cq.Poll(rest))(t):]; len(rest) == 0 {
			return all
		}
		got := must(e.channel.Next(tags))(t)
		require.Equal(t, []uint64{e.cq.tag}, slices.Compact(tags[:got]))
	}
}

func request(t testing.TB, m *Manager, dst netip.AddrPort) *end {
	t.Helper()
	client := newEnd(t, resolve(t, m, dst), 1)
	require.NoError(t, client.Connect(ConnParams{PrivateData: []byte("hello"), Retry: 6}))
	return client
}

func connect(t testing.TB, m *Manager, listener *ID, ip netip.Addr) (client, server *end) {
	t.Helper()
	client = request(t, m, netip.AddrPortFrom(ip, listener.LocalAddr().Port()))
	event := await(t, m, EventConnectRequest)
	server = newEnd(t, own(event.ID, nil)(t), 2)
	require.Same(t, listener, event.Listener)
	require.Equal(t, "hello", string(event.PrivateData[:5]))
	require.NoError(t, server.Accept(ConnParams{PrivateData: []byte("welcome")}))
	for range 2 {
		if event := await(t, m, EventEstablished); event.ID == client.ID {
			require.Equal(t, "welcome", string(event.PrivateData[:7]))
		}
	}
	return client, server
}

func pair(t testing.TB) (m *Manager, client, server *end) {
	t.Helper()
	ip := deviceAddr(t, "SDP_TEST_ADDR")
	m = own(Open())(t)
	client, server = connect(t, m, listen(t, m, ip), ip)
	return m, client, server
}

func exchange(t testing.TB, from, to *end) {
	t.Helper()
	require.NoError(t, to.qp.PostRecv([]RecvRequest{{ID: 1, Data: to.mem, LKey: to.mr.LKey()}}))
	n := copy(from.mem, "some bytes")
	require.NoError(t, from.qp.PostSend([]SendRequest{{ID: 2, Data: from.mem[:n], LKey: from.mr.LKey(), Signal: true}}))
	require.Equal(t, []Completion{{ID: 1, Len: uint32(n)}}, to.completions(t, 1))
	require.Equal(t, []Completion{{ID: 2}}, from.completions(t, 1))
	require.Equal(t, "some bytes", string(to.mem[:n]))
}
