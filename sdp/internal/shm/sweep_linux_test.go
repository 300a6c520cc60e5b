package shm

import (
	"io"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/limits"
	"github.com/sdpnet/sdpnet/sdp/internal/spare"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// idle runs the sweeps that a quiet spell would.
func idle(conns ...*conn) {
	sweeper.running.Lock()
	defer sweeper.running.Unlock()
	for range quietSweeps + 1 {
		sweeper.sweep(conns, true)
	}
}

// emptyAccount clears what earlier tests' orphans have left on the account.
func emptyAccount(t *testing.T) {
	t.Helper()
	if unix.Getpagesize() != pageSize {
		t.Skip("the figures are for 4 KiB pages")
	}
	sweeper.running.Lock()
	defer sweeper.running.Unlock()
	sweeper.mu.Lock()
	orphans := sweeper.orphans
	sweeper.orphans = nil
	sweeper.mu.Unlock()
	for _, c := range orphans {
		c.sweep.orphaned -= orphanTimeout
		require.True(t, c.freeIfRead())
	}
	require.Zero(t, limits.Memory.Taken())
}

func orphanCount() int {
	sweeper.running.Lock() // A sweep takes the orphans off the queue while it checks them.
	defer sweeper.running.Unlock()
	sweeper.mu.Lock()
	defer sweeper.mu.Unlock()
	return len(sweeper.orphans)
}

// leaveMemory takes all of the account but n bytes, until undo or the test's end.
func leaveMemory(t *testing.T, n int64) (undo func()) {
	t.Helper()
	taken := limits.Memory.Limit() - limits.Memory.Taken() - n
	require.True(t, limits.Memory.Take(taken))
	undo = func() { limits.Memory.Return(taken); taken = 0 }
	t.Cleanup(undo)
	return undo
}

func TestMemoryFollowsTraffic(t *testing.T) {
	eachVersion(t, func(t *testing.T, v version) {
		emptyAccount(t)
		a, b := pairOf(t, v)
		before := mapped.Load()
		for round := range 3 { // each ends elsewhere in the small rings
			for _, ends := range [][2]*conn{{a, b}, {b, a}} {
				from, to := ends[0], ends[1]
				data := testkit.Pattern(round, int(v.capacity()))
				for range 11 {
					send(t, from, data[:1000])
					expect(t, to, data[:1000])
				}
				send(t, from, data)
				idle(a, b)
				require.EqualValues(t, len(data), limits.Memory.Taken(), "unread bytes keep their memory")
				half := len(data) / 2
				expect(t, to, data[:half])
				idle(a, b)
				require.EqualValues(t, half, limits.Memory.Taken())
				expect(t, to, data[half:])
			}
			idle(a, b)
			require.Equal(t, pageSize, resident(t, a))
			require.False(t, a.Ready(transport.In) || b.Ready(transport.In)) // which touches one page each
			require.LessOrEqual(t, resident(t, a), 3*pageSize)
			require.Zero(t, limits.Memory.Taken())
			require.Equal(t, before, mapped.Load())
			require.False(t, a.watched.Load() || b.watched.Load())
		}
	})
}

func TestTheSweepRunsByItselfAndThenStops(t *testing.T) {
	emptyAccount(t)
	a, b := pair(t)
	send(t, a, payload)
	expect(t, b, payload)
	testkit.Eventually(t, "the sweep to stop", func() bool {
		sweeper.mu.Lock()
		defer sweeper.mu.Unlock()
		return len(sweeper.watched) == 0 && sweeper.due == 0
	})
	require.Equal(t, pageSize, resident(t, a))
}

func TestASteadyStreamKeepsToTheBaseBlocks(t *testing.T) {
	emptyAccount(t)
	a, b := pair(t)
	buf := make([]byte, 100_000)
	fillUp(t, a) // the reader was away once
	for range 200 {
		_, err := b.Read(buf)
		require.NoError(t, err)
		_, err = a.Write(buf)
		require.NoError(t, err)
		sweeper.sweep([]*conn{a}, true)
	}
	require.LessOrEqual(t, limits.Memory.Taken(), int64(largeSize))
}

func TestLentMemoryIsNotFreed(t *testing.T) {
	a, b := pair(t)
	data := testkit.Pattern(8, 1<<20)
	send(t, a, data)
	expect(t, b, data[:1<<19])
	in, err := b.Peek()
	require.NoError(t, err)
	out, err := a.Reserve()
	require.NoError(t, err)
	n := copy(out, payload)
	idle(a, b)
	require.NoError(t, a.Commit(n))
	require.Equal(t, data[1<<19:][:len(in)], in)
	b.Consume(len(in))
	expect(t, b, append(data[1<<19+len(in):], payload[:n]...))

	send(t, a, data)
	in, err = b.Peek()
	require.NoError(t, err)
	b.Close()
	idle(a)
	require.Equal(t, data[:len(in)], in, "even after Close")
	require.LessOrEqual(t, a.out.held, int64(maxLoan))
	b.Consume(len(in))
}

func TestAShortageIsBackPressure(t *testing.T) {
	eachVersion(t, func(t *testing.T, v version) {
		emptyAccount(t)
		a, b := pairOf(t, v)
		undo := leaveMemory(t, 0)
		data := testkit.Pattern(9, 1<<20)
		wrote := background(func() error { _, err := rw(a).Write(data); return err })
		expect(t, b, data)
		require.NoError(t, result(wrote))
		require.LessOrEqual(t, resident(t, a), 3*pageSize)
		_, stalls := a.Stalls()
		require.NotZero(t, stalls)

		require.Equal(t, smallSize, writeUntilFull(t, a))
		wrote = background(func() error { _, err := rw(a).Write(payload); return err })
		awaitState(t, a, transport.Out, inPoller)
		undo()
		sweeper.scheduleSoon()
		require.NoError(t, result(wrote), "memory that comes free wakes the writer")
		expect(t, b, append(make([]byte, smallSize), payload...))
	})
}

func TestStalledReadersLeaveMemoryForOthers(t *testing.T) {
	emptyAccount(t)
	leaveMemory(t, 4*assumedBuffer)
	for range 4 {
		a, _ := pair(t)
		require.Equal(t, assumedBuffer, writeUntilFull(t, a))
	}
}

func TestAShortageFreesUnusedBlocks(t *testing.T) {
	emptyAccount(t)
	a, b := pair(t)
	send(t, a, payload)
	expect(t, b, payload)
	leaveMemory(t, 0)
	sweeper.sweep([]*conn{a}, false)
	require.Equal(t, pageSize, resident(t, a))
}

func TestAShortageSendsNewConnectionsToTCP(t *testing.T) {
	emptyAccount(t)
	l, addr := listen(t)
	undo := leaveMemory(t, 0)
	sweeper.sweep(nil, false)
	s, err := dialWithFallback(t.Context(), addr)
	require.Equal(t, own(t, s, err).local, accept(t, l).remote, "this listener has no TCP")

	l.allowFallback()
	_, err = dialWithFallback(t.Context(), addr)
	if fd, ok := spare.Take(); ok {
		closeSocket(fd)
	}
	require.ErrorIs(t, err, errMemoryShort)
	expectNext(t, l, addr) // a dial that has no fallback goes ahead
	awaitAdvert(t, addr, errAdvertWithdrawn)

	done := acceptAndClose(l)
	undo()
	awaitAdvert(t, addr, nil)
	dialTo(t, addr)
	require.NoError(t, result(done))
}

func TestOrphansStayOnTheAccountUntilRead(t *testing.T) {
	data := testkit.Pattern(10, 1<<20)
	for name, end := range map[string]func(a, b *conn){
		"read":   func(_, b *conn) { expect(t, b, data); expectEnd(t, b, io.EOF) },
		"closed": func(_, b *conn) { b.Close() },
		"timed out": func(a, b *conn) {
			sweeper.running.Lock()
			a.sweep.orphaned -= orphanTimeout
			sweeper.running.Unlock()
			idle()
			require.Zero(t, limits.Memory.Taken())
			expect(t, b, data)
			idle(b)
			require.Equal(t, pageSize, resident(t, b), "the reader frees what the writer left")
		},
	} {
		emptyAccount(t)
		a, b := pair(t)
		fds := descriptors(t)
		send(t, a, data)
		a.Close()
		idle()
		require.Equal(t, fds-1, descriptors(t), name)
		require.EqualValues(t, len(data), limits.Memory.Taken(), name)
		end(a, b)
		idle()
		require.Zero(t, limits.Memory.Taken(), name)
		require.Zero(t, orphanCount(), name)
	}
}

func TestBuffersBoundWhatIsUnread(t *testing.T) {
	const kib = 1 << 10
	for _, c := range []struct{ write, read, want int }{
		{0, 0, 4096 * kib}, {100 * kib, 0, 200 * kib}, {0, 300 * kib, 600 * kib},
		{100 * kib, 300 * kib, 800 * kib}, {1, 1, 128 * kib}, {1 << 30, 1 << 30, 4096 * kib},
	} {
		a, b := pair(t)
		a.Tune(transport.Tuning{WriteBuffer: c.write})
		b.Tune(transport.Tuning{ReadBuffer: c.read})
		require.Equal(t, c.want, writeUntilFull(t, a), "%+v", c)
		b.Close()
		a.Close()
		a.Tune(transport.Tuning{ReadBuffer: 1}) // which must not touch the mapping
	}
	for _, raise := range []func(a, b *conn){
		func(a, _ *conn) { a.Tune(transport.Tuning{WriteBuffer: 1 << 20}) },
		func(_, b *conn) { b.Tune(transport.Tuning{ReadBuffer: 1 << 20}) },
	} {
		a, b := pair(t)
		a.Tune(transport.Tuning{WriteBuffer: 1})
		a.Wait(transport.Out) // uses up Tune's wake-up
		writeUntilFull(t, a)
		done := park(t, a, transport.Out, inPoller)
		raise(a, b)
		require.NoError(t, result(done))
		require.True(t, a.Ready(transport.Out))
	}
}

func TestIdleConnectionsKeepNoDoorbells(t *testing.T) {
	a, b := pair(t)
	for range idleDoorbells + 1 {
		done := park(t, b, transport.In, inPoller)
		send(t, a, []byte("x"))
		require.NoError(t, result(done))
		expect(t, b, []byte("x"))
	}
	require.True(t, b.watched.Load())
	done := park(t, b, transport.In, inPoller)
	idle(b)
	require.Zero(t, unreadDoorbells(t, b))
	require.Empty(t, done, "the sweep woke a side whose doorbell nobody had rung")

	// This is a doorbell that the sweep takes before the poller has seen it.
	b.own.asleep[transport.In].Store(0)
	b.drainIdleDoorbells()
	require.NoError(t, result(done))
}

func TestTheAcceptorTakesOverAClosedDiallersName(t *testing.T) {
	l, addr := listen(t)
	a := dialTo(t, addr)
	b := accept(t, l)
	send(t, a, payload)
	a.Close()
	fds := descriptors(t)
	l.pairs.accepted += takeOverAge
	expectNext(t, l, addr)
	_, err := dialFrom(t.Context(), a.local, addr)
	require.ErrorIs(t, err, unix.EADDRINUSE)
	require.Equal(t, fds, descriptors(t))
	expect(t, b, payload)
	expectEnd(t, b, io.EOF)

	b.Close()
	require.Zero(t, l.pairs.list.Len())
	s, err := dialFrom(t.Context(), a.local, addr)
	own(t, s, err)
}

func TestABusyReaderDropsAnUnusedOverflow(t *testing.T) {
	a, b := pair(t)
	burst := testkit.Pattern(11, 300<<10)
	send(t, a, burst)
	expect(t, b, burst)
	for range 2 {
		send(t, a, burst[:1])
		expect(t, b, burst[:1])
		sweeper.sweep([]*conn{b}, true)
	}
	require.Nil(t, b.in.overflow.view)

	send(t, a, burst)
	pretendMapped(t, maxMapped())
	expect(t, b, burst)
	require.Nil(t, b.in.overflow.view, "past the limit it goes at once")
}

func TestAShortageLeavesTheSmallRingInUse(t *testing.T) {
	emptyAccount(t)
	a, b := pair(t)
	sweeper.running.Lock() // A sweep would take the page.
	defer sweeper.running.Unlock()
	for _, size := range []int{smallSize, 1} { // which gives block 0 one page
		send(t, a, make([]byte, size))
	}
	expect(t, b, make([]byte, smallSize+1))
	leaveMemory(t, 0)
	require.Equal(t, smallSize+pageSize, writeZeros(t, a))
}

func TestAWriteLoanOutlivesCloseAndTheReadersSweep(t *testing.T) {
	a, b := pair(t)
	a.out.bulk = true
	room, err := a.Reserve()
	require.NoError(t, err)
	room[0] = 7
	a.Close()
	idle(b)
	require.EqualValues(t, 7, room[0])
	require.NoError(t, a.Commit(0))
}
