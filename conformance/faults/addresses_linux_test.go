package faults

import (
	"errors"
	"net"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
	"github.com/sdpnet/sdpnet/sdp"
)

// Servers key their tables by RemoteAddr, and may keep a connection long after
// its client has gone.
func TestOpenConnectionsHaveDistinctAddresses(t *testing.T) {
	inAllModes(t, func(t *testing.T, e agent.Endpoint) {
		tr := e.Transports[0]
		closed, killed := count(tr, 200, 20), count(tr, 50, 5)
		ln, e := listen(t, e)
		kept := map[string]net.Addr{}
		next := func() net.Conn {
			c, err := e.Accept(ln)
			require.NoError(t, err)
			if kept[c.RemoteAddr().String()] != nil {
				c.Close()
				require.FailNow(t, "two open connections come from "+c.RemoteAddr().String())
			}
			return c
		}
		keep := func() {
			c := next()
			t.Cleanup(func() { c.Close() })
			kept[c.RemoteAddr().String()] = c.RemoteAddr()
		}
		settled := false
		acceptAndClose := func(near net.Conn) {
			defer near.Close()
			far := next()
			defer far.Close()
			// If an open connection already has a client's port, the listener reports another
			// port for it. On shared memory, that may happen only until the listener has
			// checked each of its open connections for a peer that is gone.
			if tr != sdp.RDMA && settled || kept[near.LocalAddr().String()] == nil {
				require.Equal(t, near.LocalAddr().String(), far.RemoteAddr().String())
			}
			require.Equal(t, near.RemoteAddr().String(), far.LocalAddr().String())
		}

		for range closed {
			c := dial(t, e)
			keep()
			require.NoError(t, c.Close())
		}
		p := spawn(t)
		p.makeKnown(e)
		startDials.Call(t, p, Dials{e, killed})
		for range killed {
			keep()
		}
		p.Kill()

		// The kernel picks source ports at random, so some are soon reused. Shared
		// memory reuses a port only after it has used all the others.
		clients := count(tr, 1000, 200)
		if testkit.Long() && tr == sdp.SharedMemory {
			clients = 40_000
		}
		for i := range clients {
			settled = tr == sdp.TCP || i > 100+2*len(kept)
			c, err := e.Dial(t.Context())
			require.NoError(t, err)
			acceptAndClose(c)
		}

		// Binding to a port that is taken forces the clash. Such a dial may fail.
		for _, addr := range kept {
			d := e.Dialer()
			d.LocalAddr = addr
			if c, err := e.Checked(d.Dial(e.Network, e.Address)); err == nil {
				acceptAndClose(c)
			} else {
				requireOpError(t, err, "dial", syscall.EADDRINUSE, syscall.EADDRNOTAVAIL, syscall.ECONNREFUSED)
			}
		}
	})
}

func TestDialRacesWithClose(t *testing.T) {
	race := func(t *testing.T, e agent.Endpoint) {
		const diallers = 4
		e.Any = len(e.Transports) > 1
		makeKnown(t, e)
		for round := range count(e.Transports[0], 300, 30) {
			ln, err := e.Listen()
			require.NoError(t, err)
			target := e
			target.Address = ln.Addr().String()
			var dials atomic.Int64
			err = inParallel(diallers, diallers, func(int) error {
				for {
					last := dials.Add(1) - int64(diallers+round%8)
					if last == 0 {
						ln.Close()
					}
					c, err := target.Dial(t.Context())
					switch {
					case errors.Is(err, syscall.ECONNREFUSED), errors.Is(err, syscall.ECONNRESET):
						return nil
					case err != nil:
						return err
					}
					c.Close()
					if last > 100 { // another program may have the port by now
						return nil
					}
				}
			})
			require.ErrorIs(t, ln.Close(), net.ErrClosed, "a dial failed while the listener was open: %v", err)
			require.NoError(t, err, "round %d", round)
		}
	}
	onAll(t, func(t *testing.T, tr sdp.Transport) {
		race(t, alone(tr))
		if tr != sdp.TCP {
			race(t, local(tr, sdp.TCP))
		}
	})
}
