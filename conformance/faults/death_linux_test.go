package faults

import (
	"errors"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/sdp"
)

// lastWords is as much as every transport takes before the reader has begun.
const lastWords = 48 << 10

func requireOpError(t *testing.T, err error, op string, causes ...error) {
	t.Helper()
	opErr, ok := err.(*net.OpError) //nolint:errorlint // net/http doesn't unwrap either
	require.True(t, ok, "not an OpError: %v", err)
	require.Equal(t, op, opErr.Op, "%v", err)
	for _, cause := range causes {
		if errors.Is(err, cause) {
			return
		}
	}
	require.Failf(t, "wrong error", "got %q, want one of %q", err, causes)
}

// requireUnclosedEnd checks how reading ended after a writer that had written at
// least so much went away without Close.
func requireUnclosedEnd(t *testing.T, f *flow, err error, written int64) {
	t.Helper()
	if sdp.TransportOf(f.Conn) == sdp.RDMA {
		requireOpError(t, err, "read", syscall.ECONNRESET)
		return
	}
	require.Same(t, io.EOF, err)
	require.GreaterOrEqual(t, f.received.Load(), written, "a clean end after lost bytes")
}

func TestPeerKilledWhileReadWaits(t *testing.T) {
	onAll(t, func(t *testing.T, tr sdp.Transport) {
		bystander(t, tr)
		p := spawn(t)
		f := p.connect(tr)
		tell(p, "Send", lastWords)
		require.NoError(t, f.receive(lastWords))
		read := background(t, func() error { return readOn(f) })
		awaitParked(t, "faults.readOn", 1)
		p.kill()
		requireUnclosedEnd(t, f, read(), lastWords)
		require.EqualValues(t, lastWords, f.received.Load())
	})
}

// readOn and writeOn go on until an error, under names for awaitParked to find.
func readOn(f *flow) error  { return f.receive(forever) }
func writeOn(f *flow) error { return f.send(forever) }

func TestPeerKilledInMidStream(t *testing.T) {
	onAll(t, func(t *testing.T, tr sdp.Transport) {
		bystander(t, tr)
		p := spawn(t)
		f := p.connect(tr)
		tell(p, "Flood", none)
		require.NoError(t, f.receive(2<<20))
		read := background(t, func() error { return readOn(f) })
		p.kill()
		requireUnclosedEnd(t, f, read(), p.flooded())
	})
}

func TestPeerKilledWhileWriteWaits(t *testing.T) {
	onAll(t, func(t *testing.T, tr sdp.Transport) {
		bystander(t, tr)
		p := spawn(t)
		f := p.connect(tr)
		write := background(t, func() error { return writeOn(f) })
		tell(p, "Receive", 1<<20)
		awaitParked(t, "faults.writeOn", 1)
		p.kill()
		requireOpError(t, write(), "write", syscall.ECONNRESET, syscall.EPIPE)
		requireOpError(t, f.send(1), "write", syscall.EPIPE)
		require.NoError(t, f.Close())
	})
}

func TestListenerKilledInHandshake(t *testing.T) {
	onAll(t, func(t *testing.T, tr sdp.Transport) {
		bystander(t, tr)
		p := spawn(t)
		e := p.listen(local(tr))
		p.stop()
		if tr != sdp.RDMA { // the kernel stands in for the listener
			f := newFlow(dial(t, e))
			p.kill()
			requireOpError(t, readOn(f), "read", syscall.ECONNRESET)
			require.Zero(t, f.received.Load())
			return
		}
		before, err := rdmaObjects()
		require.NoError(t, err)
		dialed := background(t, func() error { return visit(t, e) })
		eventually(t, func() error {
			now, err := rdmaObjects()
			return errors.Join(err, unless(now["qp"] > before["qp"], "the dial has no queue pair yet: %v", now))
		})
		p.kill()
		requireOpError(t, dialed(), "dial", syscall.ECONNREFUSED)
	})
}

func TestPortIsFreeAfterKill(t *testing.T) {
	onAll(t, func(t *testing.T, tr sdp.Transport) {
		p := spawn(t)
		e := p.listen(local(tr))
		dial(t, e) // stays open
		tell(p, "Accept", none)
		p.kill()
		requireOpError(t, visit(t, e), "dial", syscall.ECONNREFUSED)

		ln, _ := listen(t, e)
		f := newFlow(dial(t, e))
		far := accept(t, ln, e)
		go echo(far)
		require.NoError(t, f.exchange(lastWords))
	})
}

func TestPeerStoppedAndContinued(t *testing.T) {
	onAll(t, func(t *testing.T, tr sdp.Transport) {
		bystander(t, tr)
		p := spawn(t)
		f := newFlow(dial(t, p.echo(local(tr))))
		require.NoError(t, f.exchange(1<<20))
		p.stop()

		require.NoError(t, f.SetReadDeadline(time.Now().Add(20*time.Millisecond)))
		_, err := f.Read(make([]byte, 1))
		requireOpError(t, err, "read", os.ErrDeadlineExceeded)
		require.NoError(t, f.fill())

		// The count of the Write that timed out says where the stream goes on.
		owed := f.sent.Load() - f.received.Load()
		write := background(t, func() error { return f.send(1 << 20) })
		p.resume()
		require.NoError(t, f.receive(owed+1<<20))
		require.NoError(t, write())
	})
}

func TestCloseNeedsNothingFromStoppedPeer(t *testing.T) {
	onAll(t, func(t *testing.T, tr sdp.Transport) {
		bystander(t, tr)
		p := spawn(t)
		f := p.connect(tr)
		p.stop()
		require.NoError(t, f.fill())
		read := background(t, func() error { return readOn(f) })
		write := background(t, func() error { return writeOn(f) })
		awaitParked(t, "faults.readOn", 1)
		awaitParked(t, "faults.writeOn", 1)

		require.NoError(t, background(t, f.Close)())
		requireOpError(t, read(), "read", net.ErrClosed)
		requireOpError(t, write(), "write", net.ErrClosed)
		p.resume()
		require.Equal(t, f.sent.Load(), ask[int64](p, "Drain", none))
	})
}

func TestStoppedReaderOutlivesWriter(t *testing.T) {
	// A connection that has been busy has more on offer when its reader stops.
	for name, earlier := range map[string]int64{"new": 1, "busy": 2 << 20} {
		t.Run(name, func(t *testing.T) {
			onAll(t, func(t *testing.T, tr sdp.Transport) {
				reader, writer := spawn(t), spawn(t)
				tell(writer, "Dial", reader.listen(local(tr)))
				tell(reader, "Accept", none)
				sent := start(writer, "Send", earlier, new(None))
				tell(reader, "Receive", earlier)
				require.NoError(t, sent())

				reader.stop()
				written := ask[int64](writer, "Fill", none)
				writer.exit(Farewell{Close: true})
				reader.resume()
				require.Equal(t, written, ask[int64](reader, "Drain", none))
				t.Logf("%d bytes waited for the reader", written-earlier)
			})
		})
	}
}

func TestPeerExits(t *testing.T) {
	// Each of these has the peer exit, and only then returns our end.
	moments := map[string]func(*testing.T, sdp.Transport, Farewell) *flow{
		"before_Read": func(t *testing.T, tr sdp.Transport, last Farewell) *flow {
			p := spawn(t)
			f := p.connect(tr)
			p.exit(last)
			return f
		},
		"before_Accept": func(t *testing.T, tr sdp.Transport, last Farewell) *flow {
			ln, e := listen(t, local(tr))
			p := spawn(t)
			tell(p, "Dial", e)
			p.exit(last)
			return newFlow(accept(t, ln, e))
		},
	}
	for name, moment := range moments {
		t.Run(name, func(t *testing.T) {
			onAll(t, func(t *testing.T, tr sdp.Transport) {
				bystander(t, tr)
				for _, n := range []int64{0, 100, lastWords} {
					f := moment(t, tr, Farewell{Send: n, Close: true})
					require.NoError(t, f.drain())
					require.Equal(t, n, f.received.Load())
					require.Same(t, io.EOF, f.receive(1))
				}

				f := moment(t, tr, Farewell{Send: lastWords})
				requireUnclosedEnd(t, f, readOn(f), lastWords)
				require.LessOrEqual(t, f.received.Load(), int64(lastWords))
				t.Logf("without Close, %d of %d bytes arrived", f.received.Load(), lastWords)
			})
		})
	}
}

// closeTogether runs at both ends. Each closes the moment that it has the other's
// last byte, when its own may still be on their way.
func closeTogether(c net.Conn, round int) error {
	f := newFlow(c)
	err := f.exchange(1 + int64(round)*7919%(100<<10))
	if round%2 == 1 {
		err = errors.Join(err, c.(interface{ CloseWrite() error }).CloseWrite(), f.drain())
	}
	return errors.Join(err, c.Close())
}

func TestBothEndsCloseAtOnce(t *testing.T) {
	onAll(t, func(t *testing.T, tr sdp.Transport) {
		rounds := 200
		if inGuest {
			rounds = 40
		}
		bystander(t, tr)
		spawn(t).closeTogether(tr, rounds)
	})
}

func (p *process) closeTogether(tr sdp.Transport, rounds int) {
	t, e := p.t, p.listen(local(tr))
	theirs := start(p, "CloseTogether", rounds, new(None))
	for round := range rounds {
		require.NoError(t, closeTogether(dial(t, e), round), "round %d", round)
	}
	require.NoError(t, theirs())
	p.end().atRest(t)
}
