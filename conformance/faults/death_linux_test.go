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

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
	"github.com/sdpnet/sdpnet/sdp"
)

// buffered is a number of bytes that every transport accepts before the peer reads.
const buffered = 48 << 10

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
func requireUnclosedEnd(t *testing.T, f *agent.Flow, err error, written int64) {
	t.Helper()
	if sdp.TransportOf(f.Conn) == sdp.RDMA {
		requireOpError(t, err, "read", syscall.ECONNRESET)
		return
	}
	require.Same(t, io.EOF, err)
	require.GreaterOrEqual(t, f.Received(), written, "a clean end after lost bytes")
}

func TestPeerKilledWhileReadWaits(t *testing.T) {
	inAllModes(t, func(t *testing.T, e agent.Endpoint) {
		bystander(t, e.Transports[0])
		p := spawn(t)
		f := p.connect(e)
		p.send(buffered)
		require.NoError(t, f.Receive(buffered))
		read := background(t, func() error { return readOn(f) })
		awaitParked(t, "faults.readOn", 1)
		p.Kill()
		requireUnclosedEnd(t, f, read(), buffered)
		require.EqualValues(t, buffered, f.Received())
	})
}

// readOn and writeOn continue until an error. They are functions of their own so
// that awaitParked can find them on a stack.
func readOn(f *agent.Flow) error  { return f.Receive(agent.Forever) }
func writeOn(f *agent.Flow) error { return f.Send(agent.Forever) }

func TestPeerKilledInMidStream(t *testing.T) {
	inAllModes(t, func(t *testing.T, e agent.Endpoint) {
		bystander(t, e.Transports[0])
		p := spawn(t)
		f := p.connect(e)
		startFlood.Call(t, p, agent.Latest)
		require.NoError(t, f.Receive(2<<20))
		read := background(t, func() error { return readOn(f) })
		p.Kill()
		requireUnclosedEnd(t, f, read(), p.flooded())
	})
}

func TestPeerKilledWhileWriteWaits(t *testing.T) {
	inAllModes(t, func(t *testing.T, e agent.Endpoint) {
		bystander(t, e.Transports[0])
		p := spawn(t)
		f := p.connect(e)
		write := background(t, func() error { return writeOn(f) })
		p.receive(1 << 20)
		awaitParked(t, "faults.writeOn", 1)
		p.Kill()
		requireOpError(t, write(), "write", syscall.ECONNRESET, syscall.EPIPE)
		requireOpError(t, f.Send(1), "write", syscall.EPIPE)
		require.NoError(t, f.Close())
	})
}

func TestListenerKilledInHandshake(t *testing.T) {
	inAllModes(t, func(t *testing.T, e agent.Endpoint) {
		bystander(t, e.Transports[0])
		p := spawn(t)
		e = p.listen(e)
		p.Stop()
		if e.Transports[0] != sdp.RDMA { // The kernel completes the dial for the stopped listener.
			f := agent.NewFlow(dial(t, e))
			p.Kill()
			requireOpError(t, readOn(f), "read", syscall.ECONNRESET)
			require.Zero(t, f.Received())
			return
		}
		before, err := rdmaObjects()
		require.NoError(t, err)
		var c net.Conn
		dialed := background(t, func() (err error) {
			c, err = e.Dialer().DialContext(t.Context(), e.Network, e.Address)
			return err
		})
		testkit.EventuallyNoError(t, func() error {
			now, err := rdmaObjects()
			return errors.Join(err, unless(now["qp"] > before["qp"], "the dial has no queue pair yet: %v", now))
		})
		p.Kill()
		if err := dialed(); err != nil || !hasCompanion(e) {
			requireOpError(t, err, "dial", syscall.ECONNREFUSED)
			return
		}
		// A dying process closes its files one by one, so TCP's port may outlast RDMA's. The dial then fares as above.
		defer c.Close()
		require.Equal(t, sdp.TCP, sdp.TransportOf(c))
		requireOpError(t, readOn(agent.NewFlow(c)), "read", syscall.ECONNRESET)
	})
}

func TestPortIsFreeAfterKill(t *testing.T) {
	onAll(t, func(t *testing.T, tr sdp.Transport) {
		p := spawn(t)
		e := p.listen(local(tr))
		dial(t, e) // stays open
		p.accept()
		p.Kill()
		requireOpError(t, echoOnce(t, e), "dial", syscall.ECONNREFUSED)

		ln, _ := listen(t, e)
		f := agent.NewFlow(dial(t, e))
		far := accept(t, ln, e)
		go agent.EchoConn(far)
		require.NoError(t, f.Exchange(buffered))
	})
}

func TestPeerStoppedAndContinued(t *testing.T) {
	onAll(t, func(t *testing.T, tr sdp.Transport) {
		bystander(t, tr)
		p := spawn(t)
		f := agent.NewFlow(dial(t, p.echo(local(tr))))
		require.NoError(t, f.Exchange(1<<20))
		p.Stop()

		require.NoError(t, f.SetReadDeadline(time.Now().Add(20*time.Millisecond)))
		_, err := f.Read(make([]byte, 1))
		requireOpError(t, err, "read", os.ErrDeadlineExceeded)
		require.NoError(t, f.Fill())

		if tr == sdp.RDMA {
			// Its device still answers, so the connection must stay where it is.
			time.Sleep(settings.DefaultStall * 3 / 2)
		}

		// The count of the Write that timed out says where the stream goes on.
		owed := f.Sent() - f.Received()
		write := background(t, func() error { return f.Send(1 << 20) })
		p.Resume()
		require.NoError(t, f.Receive(owed+1<<20))
		require.NoError(t, write())
		require.Equal(t, tr, sdp.TransportOf(f.Conn))
	})
}

func TestCloseNeedsNothingFromStoppedPeer(t *testing.T) {
	inAllModes(t, func(t *testing.T, e agent.Endpoint) {
		bystander(t, e.Transports[0])
		p := spawn(t)
		f := p.connect(e)
		p.Stop()
		require.NoError(t, f.Fill())
		read := background(t, func() error { return readOn(f) })
		write := background(t, func() error { return writeOn(f) })
		awaitParked(t, "faults.readOn", 1)
		awaitParked(t, "faults.writeOn", 1)

		require.NoError(t, background(t, f.Close)())
		requireOpError(t, read(), "read", net.ErrClosed)
		requireOpError(t, write(), "write", net.ErrClosed)
		p.Resume()
		require.Equal(t, f.Sent(), p.drain())
	})
}

func TestStoppedReaderOutlivesWriter(t *testing.T) {
	// A connection that has been busy has granted its writer more room when its reader stops.
	for name, earlier := range map[string]int64{"new": 1, "busy": 2 << 20} {
		t.Run(name, func(t *testing.T) {
			inAllModes(t, func(t *testing.T, e agent.Endpoint) {
				reader, writer := spawn(t), spawn(t)
				writer.dial(reader.listen(e))
				reader.accept()
				sent := agent.Send.Start(writer, agent.Transfer{Bytes: earlier})
				reader.receive(earlier)
				sent.Wait(t)

				reader.Stop()
				written := writer.fill()
				writer.SendAndExit(0, agent.CloseAndExit)
				reader.Resume()
				require.Equal(t, written, reader.drain())
				t.Logf("%d bytes waited for the reader", written-earlier)
			})
		})
	}
}

func TestPeerExits(t *testing.T) {
	// Each of these has the peer send n bytes and exit, and only then returns our end.
	moments := map[string]func(*testing.T, agent.Endpoint, int64, agent.Sequel) *agent.Flow{
		"before_Read": func(t *testing.T, e agent.Endpoint, n int64, exit agent.Sequel) *agent.Flow {
			p := spawn(t)
			f := p.connect(e)
			p.SendAndExit(n, exit)
			return f
		},
		"before_Accept": func(t *testing.T, e agent.Endpoint, n int64, exit agent.Sequel) *agent.Flow {
			ln, e := listen(t, e)
			p := spawn(t)
			p.dial(e)
			p.SendAndExit(n, exit)
			return agent.NewFlow(accept(t, ln, e))
		},
	}
	for name, moment := range moments {
		t.Run(name, func(t *testing.T) {
			inAllModes(t, func(t *testing.T, e agent.Endpoint) {
				bystander(t, e.Transports[0])
				for _, n := range []int64{0, 100, buffered} {
					f := moment(t, e, n, agent.CloseAndExit)
					require.NoError(t, f.Drain())
					require.Equal(t, n, f.Received())
					require.Same(t, io.EOF, f.Receive(1))
				}

				f := moment(t, e, buffered, agent.Exit)
				requireUnclosedEnd(t, f, readOn(f), buffered)
				require.LessOrEqual(t, f.Received(), int64(buffered))
				t.Logf("without Close, %d of %d bytes arrived", f.Received(), buffered)
			})
		})
	}
}

func TestBothEndsCloseAtOnce(t *testing.T) {
	inAllModes(t, func(t *testing.T, e agent.Endpoint) {
		rounds := 200
		if inGuest {
			rounds = testkit.Size(40, 15)
		}
		bystander(t, e.Transports[0])
		spawn(t).closeTogether(e, rounds)
	})
}

// closeTogether has both ends of so many connections close at the same moment.
func (p *process) closeTogether(e agent.Endpoint, rounds int) {
	t, e := p.t, p.listen(e)
	theirs := agent.ExchangeAndClose.Start(p, rounds)
	for round := range rounds {
		require.NoError(t, agent.NewFlow(dial(t, e)).ExchangeAndClose(round), "round %d", round)
	}
	theirs.Wait(t)
	p.end().atRest(t)
}
