package faults

import (
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
	"github.com/sdpnet/sdpnet/sdp"
)

// stallRDMA returns a stopped process that has left n handshakes half done.
func stallRDMA(t *testing.T, server *process, e agent.Endpoint, n int) *process {
	t.Helper()
	client := spawn(t)
	server.Stop()
	// These dials must outlast the pause, which they would not if they could go on to TCP.
	startDials.Call(t, client, Dials{e.With(sdp.RDMA), n})
	testkit.EventuallyNoError(t, func() error {
		objects, err := agent.Output("rdma res show cm_id")
		return errors.Join(err, unless(strings.Count(objects, "state CONNECT ") >= n, "not all %d requests are out:\n%s", n, objects))
	})
	client.Stop()
	server.Resume()
	testkit.EventuallyNoError(t, func() error { return unless(server.usage().QueuePairs > 0, "the listener has begun no handshake") })
	return client
}

// stallShm returns n connections to the listener's Unix socket that send no hello.
func stallShm(t *testing.T, e agent.Endpoint, n int) []net.Conn {
	t.Helper()
	conns := make([]net.Conn, n)
	for i := range conns {
		c, err := net.Dial("unix", "@sdpnet/1/"+e.Address)
		require.NoError(t, err)
		t.Cleanup(func() { c.Close() })
		conns[i] = c
	}
	return conns
}

func requireAccepted(t *testing.T, p *process, tr sdp.Transport, n int64) {
	t.Helper()
	require.EqualValues(t, n, p.usage().Stats.Transports[tr].Accepted, "connections that Accept has returned")
}

func TestDiallerKilledInHandshake(t *testing.T) {
	onFast(t, func(t *testing.T, tr sdp.Transport) {
		const dials = 10
		p := spawn(t)
		e := p.echo(local(tr))
		f := agent.NewFlow(dial(t, e))
		require.NoError(t, f.Exchange(64))
		if tr == sdp.RDMA {
			stallRDMA(t, p, e, dials).Kill()
		} else {
			// One set of diallers ends before its hellos, and one before they are read.
			for _, c := range stallShm(t, e, dials) {
				c.Close()
			}
			client := spawn(t)
			p.Stop()
			startDials.Call(t, client, Dials{e, dials})
			testkit.EventuallyNoError(t, func() error { return unless(client.usage().Open == dials, "the dials have not finished") })
			client.Kill()
			p.Resume()
		}
		require.NoError(t, echoOnce(t, e))
		require.NoError(t, f.Exchange(buffered))
		require.NoError(t, f.Close())
		p.end().atRest(t)
		if tr == sdp.RDMA {
			requireAccepted(t, p, tr, 2)
		}
	})
}

func TestClientsStallInHandshake(t *testing.T) {
	onFast(t, func(t *testing.T, tr sdp.Transport) {
		if !isolate(t) {
			return
		}
		const stalledSize = 64 << 10
		p := spawn(t)
		e := p.echo(local(tr))
		p.spareThreads()
		require.NoError(t, echoOnce(t, e))
		before := p.end().atRest(t)

		n := count(tr, 500, 20)
		var stalled []net.Conn
		if tr == sdp.RDMA {
			stallRDMA(t, p, e, n)
		} else {
			stalled = stallShm(t, e, n)
		}
		require.NoError(t, echoOnce(t, e))
		during := p.usage()
		require.True(t, during.QueuePairs > 1 || during.Descriptors > before.Descriptors+n/2,
			"Accept waited until the stalled clients were gone: %v", during)
		during.Heap = p.end().collected().Heap
		require.LessOrEqual(t, during.Heap+during.Pinned, before.Heap+n*stalledSize)
		t.Logf("with %d clients stalled the listener has %v", n, during)

		// They never go away, so it is the listener that gives up.
		for _, c := range stalled {
			require.NoError(t, c.SetReadDeadline(time.Now().Add(testkit.Timeout)))
			_, err := io.Copy(io.Discard, c)
			require.NoError(t, err)
		}
		p.end().backTo(t, before)
		require.NoError(t, echoOnce(t, e))
		requireAccepted(t, p, tr, 3)
	})
}

func TestAbandonedDials(t *testing.T) {
	inEachMode(t, func(t *testing.T, e agent.Endpoint) {
		if !isolate(t) {
			return
		}
		const seed = 1
		waves := testkit.Size(10, 4)
		p, tr := spawn(t), e.Transports[0]
		// Abandoned dials fail their proofs, and others may find the backlog full and go on to TCP.
		p.troubled, e.Any = true, true
		e.Backlog = 16
		e = p.echo(e)

		var completed, canceled atomic.Int64
		note := func(c net.Conn) {
			if sdp.TransportOf(c) == tr {
				completed.Add(1)
			}
		}
		abandon := func(after time.Duration) error {
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			defer time.AfterFunc(after, cancel).Stop()
			c, err := e.Dial(ctx)
			if errors.Is(err, context.Canceled) {
				canceled.Add(1)
				return nil
			}
			if err != nil {
				return err
			}
			note(c)
			return c.Close()
		}
		dialNormally := func() {
			c := dial(t, e)
			note(c)
			require.NoError(t, errors.Join(agent.NewFlow(c).Exchange(64), c.Close()))
		}

		var typical time.Duration
		backAgain := warmUp(t, p, e, func() {
			dialNormally()
			began := time.Now()
			require.NoError(t, inParallel(4, 20, func(int) error { return abandon(testkit.Timeout) }))
			typical = time.Since(began) / 5
		})

		// The listener runs, and dials are cancelled at every stage.
		kept := agent.NewFlow(dial(t, e))
		require.Equal(t, tr, sdp.TransportOf(kept.Conn))
		note(kept.Conn)
		for wave := range waves {
			require.NoError(t, inParallel(4, 100, func(i int) error {
				return abandon(time.Duration(rand.New(rand.NewPCG(seed, uint64(wave*100+i))).Int64N(int64(typical))))
			}))
			require.NoError(t, kept.Exchange(64))
			dialNormally()
		}

		// The listener is stopped, and finds all the abandoned dials when it resumes.
		p.Stop()
		for goal := max(canceled.Load()+100, int64(100*waves)); canceled.Load() < goal; {
			require.NoError(t, inParallel(20, 100, func(int) error { return abandon(typical) }))
		}
		p.Resume()
		dialNormally()
		require.NoError(t, errors.Join(kept.Exchange(buffered), kept.Close()))
		t.Logf("%d dials were cancelled and %d completed", canceled.Load(), completed.Load())

		backAgain()
		requireAccepted(t, p, tr, completed.Load())
	}, sdp.SharedMemory)
}
