package sdpwire

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// randomStep lets a program, a timer, a worker or a device do one thing.
func randomStep(w *model, r *rand.Rand, scale int) error {
	i := r.IntN(2)
	e := &w.ends[i]
	size := 1 + r.IntN(1+r.IntN(scale))
	switch n := r.IntN(200); {
	case n < 120:
		if tr := transitions[r.IntN(len(transitions))]; tr.can(w, i) {
			return tr.do(w, i)
		}
		return nil
	case n == 120:
		e.stopped = r.IntN(4) == 0
		return nil
	case e.stopped:
		return nil
	case n < 124:
		return w.ask(i, r.IntN(2) == 0)
	case n < 160:
		return w.write(i, size)
	case n < 180:
		return w.readBytes(i, size*(1+r.IntN(4)))
	case n < 188:
		w.repost(i, r.IntN(4) > 0)
	case n < 191:
		e.m.Flush()
	case n < 193:
		return w.probe(i)
	case n < 195 && e.m.Buffered() == 0:
		e.m.Reserve(min(size, e.m.Available()))
	case n == 195:
		e.m.GrowRecvs(Class(r.IntN(Classes)))
	case n == 196:
		e.m.Tick()
	case n == 197:
		e.m.SetMaxRecvClass(Class(r.IntN(Classes)))
	case n == 199:
		e.m.SetWindow(r.IntN(2) * (1 + r.IntN([]int{e.m.g.Window[0], 2 * e.m.g.Capacity}[r.IntN(2)])))
	case n == 198:
		e.m.SetReadBuffer(r.IntN(2) * (1 + r.IntN(e.m.g.Window[0])))
	}
	return w.postDue(i)
}

// quiesce resumes both processes, cancels their reservations, and checks the model
// once it is idle.
func quiesce(t *testing.T, w *model) {
	t.Helper()
	for i := range w.ends {
		w.ends[i].stopped = false
		w.ends[i].m.Reserve(0)
		require.NoError(t, w.postDue(i))
	}
	require.NoError(t, w.runUntilIdle())
	require.NoError(t, w.checkIdle())
}

// nearWrap moves an idle model to just before its counters wrap.
func nearWrap(w *model) {
	const by = 1<<32 - 50
	for i := range w.ends {
		m := &w.ends[i].m
		for _, p := range []*uint32{
			&m.seq, &m.acked, &m.limit, &m.offset, &m.window, &m.posts, &m.signalled, &m.done, &w.ends[i].completed,
			&m.peerSeq, &m.received, &m.consumed, &m.advertisedLimit, &m.advertisedWindow,
		} {
			*p += by
		}
	}
}

func TestSimulation(t *testing.T) {
	var largest, grew, shrank, windowFull, coalesced int
	for seed := range uint64(240) {
		r := rand.New(rand.NewPCG(seed, 1))
		g, scale := &Standard, []int{8, 600, 20 << 10, 400 << 10}[seed%4]
		if seed%3 == 0 {
			g, scale = &tiny, 4
		}
		w, err := newModel(g, seed%5 == 0, []int{0, 48, 236}[r.IntN(3)], uint32(r.IntN(2))*FeatureLarge)
		require.NoError(t, err)
		quiesce(t, &w)
		if seed%2 == 1 {
			nearWrap(&w)
		}
		for step := range 3000 {
			recvClass := w.ends[0].m.RecvClass()
			if err := randomStep(&w, r, scale); err != nil {
				t.Fatalf("seed %d, step %d: %v", seed, step, err)
			}
			m := &w.ends[0].m
			count(&grew, m.RecvClass() > recvClass)
			count(&largest, m.NextClass() == Classes-1)
			count(&shrank, m.RecvClass() < recvClass)
			count(&windowFull, m.window == m.offset)
			count(&coalesced, m.Buffered() > 0)
			if step%500 == 499 {
				quiesce(t, &w)
			}
		}
		endTowardsStoppedPeer(t, &w, r, scale)
	}
	for what, n := range map[string]int{"the largest class": largest, "growth": grew, "shrinking": shrank, "a full window": windowFull, "coalescing": coalesced} {
		assert.Greater(t, n, 100, "too little of %s was simulated", what)
	}
}

func count(n *int, happened bool) {
	if happened {
		*n++
	}
}

// endTowardsStoppedPeer writes until nothing more is taken and closes. All of
// it must reach the peer's buffers while the peer's software does nothing.
func endTowardsStoppedPeer(t *testing.T, w *model, r *rand.Rand, scale int) {
	t.Helper()
	e, peer := &w.ends[0], &w.ends[1]
	peer.stopped = true
	for e.m.Available() > 0 {
		require.NoError(t, w.write(0, 1+r.IntN(scale)))
		if r.IntN(2) == 0 {
			require.NoError(t, w.probe(0))
			require.NoError(t, w.runUntilIdle())
		}
	}
	e.m.End(KindDisConn, w.confirm)
	require.NoError(t, w.postDue(0))
	require.NoError(t, w.runUntilIdle())
	require.Equal(t, !w.confirm, e.m.Delivered())

	// Now the writer has exited, and the peer goes on alone.
	e.stopped, peer.stopped = true, false
	require.NoError(t, w.runUntilIdle())
	require.True(t, peer.m.PeerEnded())
	require.Equal(t, e.written, peer.got)
}

func idleModel(t *testing.T) *model {
	t.Helper()
	w, err := newModel(&Standard, false, 236, 0)
	require.NoError(t, err)
	quiesce(t, &w)
	return &w
}

func TestAnIdleConnectionAcceptsOneKiB(t *testing.T) {
	for earlier := range 40 {
		for _, size := range []int{1, 100, 1024} {
			w := idleModel(t)
			for range earlier {
				require.NoError(t, w.write(0, 1))
				quiesce(t, w)
			}
			w.ends[1].stopped = true
			for w.ends[0].m.Available() > 0 {
				require.NoError(t, w.write(0, size))
				require.NoError(t, w.runUntilIdle())
			}
			require.GreaterOrEqual(t, w.ends[0].written-earlier, 1024, "after %d messages, in writes of %d", earlier, size)
		}
	}
}

func TestHeaderAndBodyGoAtOnce(t *testing.T) {
	w := idleModel(t)
	for range 100 {
		require.NoError(t, w.write(0, 40))
		require.NoError(t, w.write(0, 400))
		require.Zero(t, w.ends[0].m.Buffered())
		require.NoError(t, w.runUntilIdle())
		require.NoError(t, w.readBytes(1, 440))
		quiesce(t, w)
	}
}

func TestReceivesFollowTraffic(t *testing.T) {
	w := idleModel(t)
	m := &w.ends[1].m
	burst := func(read bool) {
		for range 60 {
			require.NoError(t, w.write(0, 1<<20))
			require.NoError(t, w.runUntilIdle())
			if read {
				require.NoError(t, w.readBytes(1, 1<<20))
			}
		}
		quiesce(t, w)
	}
	burst(false)
	require.Zero(t, m.postedSizes, "a stalled reader grew")

	burst(true)
	w.repost(1, true)
	require.Equal(t, m.f.mask(m.posted), m.postedSizes)
	require.GreaterOrEqual(t, (m.posted-2)*Standard.Payload[3], 1<<20)

	m.Tick()
	m.Tick()
	quiesce(t, w)
	require.Zero(t, m.postedSizes, "an idle reader kept large receives")
}

func TestUpdatesFromAFullWindow(t *testing.T) {
	w := idleModel(t)
	writer, m := &w.ends[0], &w.ends[1].m
	fill := func() {
		for quiesce(t, w); writer.m.Available() > 0; quiesce(t, w) {
			require.NoError(t, w.write(0, 1<<20))
		}
	}
	m.SetMaxRecvClass(0) // deeper receives would call for an update of their own
	m.SetWindow(Standard.Capacity - 1000)
	fill()
	m.SetWindow(2 * Standard.Capacity)
	fill()
	require.Equal(t, Standard.Capacity, m.Unread(), "the last small step was not announced")

	before := m.seq
	for range 100 {
		require.NoError(t, w.readBytes(1, 1000))
		fill()
	}
	require.Equal(t, before, m.seq, "small reads should share an update")

	m.SetWindow(m.Unread() + 1000)
	fill()
	require.Equal(t, Standard.Capacity-99_000, m.Unread(), "a window below the capacity must stay ahead")
}

func TestAResetCanFollowTheEnd(t *testing.T) {
	w := idleModel(t)
	for _, kind := range []Kind{KindDisConn, KindAbort} {
		w.ends[0].m.End(kind, false)
		require.NoError(t, w.postDue(0))
		require.NoError(t, w.runUntilIdle())
	}
	assert.True(t, w.ends[1].m.PeerEnded())
	assert.True(t, w.ends[1].m.PeerAborted())
}
