//go:build linux && cgo

package verbs

import (
	"bytes"
	"os"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

// The batch is longer than one chain, and its data is in the Go heap beside pointers.
func TestInlineBatch(t *testing.T) {
	_, client, server := pair(t)
	const n, size = 100, 16
	source := &struct {
		bytes [n * size]byte
		self  *testing.T
	}{self: t}
	sends, recvs := make([]SendRequest, n), make([]RecvRequest, n)
	for i := range n {
		data := source.bytes[i*size:][:size]
		copy(data, bytes.Repeat([]byte{byte(i + 1)}, size))
		sends[i] = SendRequest{ID: uint64(i), Data: data, Inline: true, Signal: i == n-1}
		recvs[i] = RecvRequest{ID: 1<<63 | uint64(i), Data: server.mem[i*size:][:size], LKey: server.mr.LKey()}
	}
	want := source.bytes
	require.NoError(t, server.qp.PostRecv(recvs))
	require.NoError(t, client.qp.PostSend(sends))
	clear(source.bytes[:])

	require.Equal(t, []Completion{{ID: n - 1}}, client.completions(t, 1))
	for i, c := range server.completions(t, n) {
		require.Equal(t, Completion{ID: recvs[i].ID, Len: size}, c)
	}
	require.Equal(t, want[:], server.mem[:n*size])
}

func TestWrites(t *testing.T) {
	_, client, server := pair(t)
	copy(client.mem, "abcdef")
	at, lkey, rkey := server.mr.Addr(), client.mr.LKey(), server.mr.RKey()
	require.NoError(t, server.qp.PostRecv([]RecvRequest{{ID: 1}, {ID: 2}, {ID: 3}}))
	require.NoError(t, client.qp.PostSend([]SendRequest{
		{Op: OpWrite},
		{Op: OpWrite, Data: client.mem[:3], LKey: lkey, RemoteAddr: at + 3, RKey: rkey},
		{Op: OpWriteImm, Data: client.mem[3:6], LKey: lkey, RemoteAddr: at, RKey: rkey, Imm: 0x01020304},
		{Op: OpWriteImm, Imm: 7, Inline: true},
		{Op: OpSend, ID: 5, Signal: true},
	}))
	require.Equal(t, []Completion{{ID: 5}}, client.completions(t, 1))
	require.Equal(t, []Completion{
		{ID: 1, Len: 3, Imm: 0x01020304, HasImm: true}, {ID: 2, Imm: 7, HasImm: true}, {ID: 3},
	}, server.completions(t, 3))
	require.Equal(t, "defabc", string(server.mem[:6]))
}

func TestLocalMemoryRefusesWrites(t *testing.T) {
	_, client, server := pair(t)
	mem := mapMemory(t, 4096)
	mr := own(server.pd.Register(mem, AccessLocal))(t)
	require.NoError(t, client.qp.PostSend([]SendRequest{
		{ID: 1, Op: OpWrite, Data: []byte{1}, Inline: true, RemoteAddr: mr.Addr(), RKey: mr.RKey()},
	}))
	require.Equal(t, []Completion{{ID: 1, Status: StatusRemoteAccess}}, client.completions(t, 1))
	require.Zero(t, mem[0])
}

func TestWatcherReportsOverrun(t *testing.T) {
	m, client, server := pair(t)
	watcher := own(client.Device().Watch())(t)
	_, err := client.Device().Watch()
	require.ErrorContains(t, err, "has a watcher")

	id := resolve(t, m, server.LocalAddr())
	cq := own(client.channel.NewCQ(1, 0, 77))(t)
	qp := own(id.NewQP(client.pd, cq, QPConfig{SendDepth: 1, RecvDepth: depth}))(t)
	require.NoError(t, qp.PostRecv(make([]RecvRequest, depth)))
	_ = id.Disconnect() // there is no peer to tell, but it flushes the receives
	defer closeAtTimeout(watcher.events)()
	require.Equal(t, AsyncEvent{Type: AsyncCQError, Tag: 77}, must(watcher.Next())(t))
}

func TestChannelDrainsEveryEvent(t *testing.T) {
	m, client, server := pair(t)
	for tag := range uint64(3) {
		id := resolve(t, m, server.LocalAddr())
		cq := own(client.channel.NewCQ(2, 0, 10+tag))(t)
		qp := own(id.NewQP(client.pd, cq, QPConfig{SendDepth: 1, RecvDepth: 1}))(t)
		require.NoError(t, cq.Arm())
		require.NoError(t, qp.PostRecv(make([]RecvRequest, 1)))
		_ = id.Disconnect() // there is no peer to tell, but it flushes the receive
		testkit.Eventually(t, "a completion", func() bool { n, _ := cq.Poll(make([]Completion, 1)); return n == 1 })
		require.NoError(t, qp.Close()) // waits for the device to finish with it
	}
	tags := make([]uint64, 8)
	require.Equal(t, []uint64{10, 11, 12}, tags[:must(client.channel.Next(tags))(t)])
}

func TestADetachedChannelIsPolled(t *testing.T) {
	m, client, server := pair(t)
	fd := must(client.channel.Detach())(t)
	_, err := client.channel.Next(make([]uint64, 1))
	require.ErrorIs(t, err, os.ErrClosed)
	require.Zero(t, must(client.channel.Poll())(t))

	id := resolve(t, m, server.LocalAddr())
	cq := own(client.channel.NewCQ(2, 0, 10))(t)
	qp := own(id.NewQP(client.pd, cq, QPConfig{SendDepth: 1, RecvDepth: 1}))(t)
	require.NoError(t, cq.Arm())
	require.NoError(t, qp.PostRecv(make([]RecvRequest, 1)))
	_ = id.Disconnect() // there is no peer to tell, but it flushes the receive
	testkit.Eventually(t, "a readable descriptor", func() bool {
		n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
		return n == 1
	})
	require.Equal(t, uint64(10), must(client.channel.Poll())(t))
	require.Zero(t, must(client.channel.Poll())(t))

	require.NoError(t, client.channel.Close())
	_, err = client.channel.Poll()
	require.ErrorIs(t, err, os.ErrClosed)
}

func TestPollOrArmArmsOnlyAnEmptyQueue(t *testing.T) {
	_, from, to := pair(t)
	defer closeAtTimeout(to.channel.events)()
	done, tags := make([]Completion, 2), make([]uint64, 2)
	_, _, err := to.cq.PollOrArm(nil)
	require.ErrorIs(t, err, unix.EINVAL)
	for range 3 {
		n, armed, err := to.cq.PollOrArm(done)
		require.NoError(t, err)
		require.True(t, n == 0 && armed)
		require.NoError(t, to.qp.PostRecv(make([]RecvRequest, 1)))
		require.NoError(t, from.qp.PostSend(make([]SendRequest, 1)))
		require.Equal(t, []uint64{to.cq.tag}, tags[:must(to.channel.Next(tags))(t)])

		n, armed, err = to.cq.PollOrArm(done)
		require.NoError(t, err)
		require.True(t, n == 1 && !armed)
	}
}

func TestCloseWakesNext(t *testing.T) {
	m, client, _ := pair(t)
	watcher := own(client.Device().Watch())(t)
	errs := make(chan error)
	go func() { _, err := m.Next(); errs <- err }()
	go func() { _, err := watcher.Next(); errs <- err }()
	go func() { _, err := client.channel.Next(make([]uint64, 1)); errs <- err }()
	stacks := make([]byte, 1<<20)
	testkit.Eventually(t, "each to park in Go's poller", func() bool {
		return bytes.Count(stacks[:runtime.Stack(stacks, true)], []byte("[IO wait")) == 3
	})
	require.NoError(t, m.Close())
	require.NoError(t, watcher.Close())
	require.NoError(t, client.channel.Close())
	for range 3 {
		assert.ErrorIs(t, <-errs, os.ErrClosed)
	}
}

func TestDataPathDoesNotAllocate(t *testing.T) {
	_, client, server := pair(t)
	tags := make([]uint64, 4)
	var errs [5]error
	allocs := testing.AllocsPerRun(50, func() {
		var data [8]byte
		var done [2]Completion
		errs[0] = server.qp.PostRecv([]RecvRequest{{Data: server.mem, LKey: server.mr.LKey()}})
		errs[1] = server.cq.Arm()
		errs[2] = client.qp.PostSend([]SendRequest{{Data: data[:], Inline: true, Signal: true}})
		_, errs[3] = server.channel.Next(tags)
		var n int
		n, errs[4] = server.cq.Poll(done[:])
		if errs != [5]error{} || n != 1 || done[0].Len != 8 {
			t.Fatal(errs, n, done[0])
		}
	})
	require.Zero(t, allocs)
}

func BenchmarkPollEmpty(b *testing.B) {
	_, client, _ := pair(b)
	into := make([]Completion, 16)
	for b.Loop() {
		if n, err := client.cq.Poll(into); n != 0 || err != nil {
			b.Fatal(n, err)
		}
	}
}
