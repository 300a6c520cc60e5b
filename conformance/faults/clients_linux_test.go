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

	"github.com/sdpnet/sdpnet/sdp"
)

// stallRDMA returns a stopped process that has left n handshakes half done.
func stallRDMA(t *testing.T, server *process, e Endpoint, n int) *process {
	t.Helper()
	client := spawn(t)
	server.stop()
	tell(client, "StartDials", Crowd{e, n})
	eventually(t, func() error {
		objects, err := run("rdma res show cm_id")
		return errors.Join(err, unless(strings.Count(objects, "state CONNECT ") >= n, "not all %d requests are out:\n%s", n, objects))
	})
	client.stop()
	server.resume()
	eventually(t, func() error { return unless(server.usage().Links > 0, "the listener has begun no handshake") })
	return client
}

// stallShm returns n connections to the listener's rendezvous that send no hello.
func stallShm(t *testing.T, e Endpoint, n int) []net.Conn {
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
	onOurs(t, func(t *testing.T, tr sdp.Transport) {
		const dials = 10
		p := spawn(t)
		e := p.echo(local(tr))
		f := newFlow(dial(t, e))
		require.NoError(t, f.exchange(64))
		if tr == sdp.RDMA {
			stallRDMA(t, p, e, dials).kill()
		} else {
			// One set of diallers ends before its hellos, and one before they are read.
			for _, c := range stallShm(t, e, dials) {
				c.Close()
			}
			client := spawn(t)
			p.stop()
			tell(client, "StartDials", Crowd{e, dials})
			eventually(t, func() error { return unless(client.usage().Open == dials, "the dials have not finished") })
			client.kill()
			p.resume()
		}
		require.NoError(t, visit(t, e))
		require.NoError(t, f.exchange(lastWords))
		require.NoError(t, f.Close())
		p.end().atRest(t)
		if tr == sdp.RDMA {
			requireAccepted(t, p, tr, 2)
		}
	})
}

func TestClientsStallInHandshake(t *testing.T) {
	onOurs(t, func(t *testing.T, tr sdp.Transport) {
		if !isolate(t) {
			return
		}
		const stalledSize = 64 << 10
		p := spawn(t)
		e := p.echo(local(tr))
		tell(p, "SpareThreads", none)
		require.NoError(t, visit(t, e))
		before := p.end().atRest(t)

		n := count(tr, 500, 20)
		var stalled []net.Conn
		if tr == sdp.RDMA {
			stallRDMA(t, p, e, n)
		} else {
			stalled = stallShm(t, e, n)
		}
		require.NoError(t, visit(t, e))
		during := p.usage()
		require.True(t, during.Links > 1 || during.Descriptors > before.Descriptors+n/2,
			"Accept waited until the stalled clients were gone: %v", during)
		during.Heap = p.end().collected().Heap
		require.LessOrEqual(t, during.Heap+during.Pinned, before.Heap+n*stalledSize)
		t.Logf("with %d clients stalled the listener has %v", n, during)

		// They never go away, so it is the listener that gives up.
		for _, c := range stalled {
			require.NoError(t, c.SetReadDeadline(time.Now().Add(patience)))
			_, err := io.Copy(io.Discard, c)
			require.NoError(t, err)
		}
		p.end().backTo(t, before)
		require.NoError(t, visit(t, e))
		requireAccepted(t, p, tr, 3)
	})
}

func TestAbandonedDials(t *testing.T) {
	onOurs(t, func(t *testing.T, tr sdp.Transport) {
		if !isolate(t) {
			return
		}
		const seed = 1
		p := spawn(t)
		e := local(tr)
		e.Backlog = 16
		e = p.echo(e)

		var completed, canceled atomic.Int64
		abandon := func(after time.Duration) error {
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			defer time.AfterFunc(after, cancel).Stop()
			c, err := e.dial(ctx)
			if errors.Is(err, context.Canceled) {
				canceled.Add(1)
				return nil
			}
			if err != nil {
				return err
			}
			completed.Add(1)
			return c.Close()
		}
		honest := func() {
			require.NoError(t, visit(t, e))
			completed.Add(1)
		}

		var typical time.Duration
		backAgain := warmUp(t, p, tr, func() {
			honest()
			began := time.Now()
			require.NoError(t, inParallel(4, 20, func(int) error { return abandon(patience) }))
			typical = time.Since(began) / 5
		})

		// The listener runs, and dials are cancelled at every stage.
		kept := newFlow(dial(t, e))
		completed.Add(1)
		for wave := range 10 {
			require.NoError(t, inParallel(4, 100, func(i int) error {
				return abandon(time.Duration(rand.New(rand.NewPCG(seed, uint64(wave*100+i))).Int64N(int64(typical))))
			}))
			require.NoError(t, kept.exchange(64))
			honest()
		}

		// It is stopped, and later meets all that was left for it.
		p.stop()
		for goal := max(canceled.Load()+100, 1000); canceled.Load() < goal; {
			require.NoError(t, inParallel(20, 100, func(int) error { return abandon(typical) }))
		}
		p.resume()
		honest()
		require.NoError(t, errors.Join(kept.exchange(lastWords), kept.Close()))
		t.Logf("%d dials were cancelled and %d completed", canceled.Load(), completed.Load())

		backAgain()
		requireAccepted(t, p, tr, completed.Load())
	})
}
