package rdma_test

import (
	"io"
	"net"
	"runtime"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// eachStream runs a test on a connection of each protocol, on a device that sends at
// once and on one that sends later, has no inline data and is yielded to.
func eachStream(t *testing.T, test func(t *testing.T, fx *fixture, c, s *conn)) {
	t.Parallel()
	for protocol, want := range map[string]settings.Transport{"rdma": RDMA, "rsocket": Rsocket} {
		for name, device := range map[string]fake.Options{"ordinary": ordinary, "deferred": {Deferred: true, Software: true}} {
			t.Run(protocol+" "+name, func(t *testing.T) {
				fx := fakeSetup{device: device}.fixture(t, want)
				c, s := fx.pair(t)
				test(t, fx, c, s)
			})
		}
	}
}

// requireRest reads to the end, and checks the bytes and that the error lasts.
func requireRest(t *testing.T, c *conn, want string, wantErr error) {
	t.Helper()
	got, _ := io.ReadAll(c)
	require.Equal(t, want, string(got))
	awaitReadable(t, c)
	_, err := c.stream.Read(make([]byte, 1))
	require.Equal(t, wantErr, err)
	_, err = c.stream.Peek()
	require.Equal(t, wantErr, err)
}

func send(t *testing.T, c *conn, text string) {
	t.Helper()
	must[int](t)(io.WriteString(c, text))
}

// awaitReadable may have to ask again, since Ready is false while another goroutine has the lock.
func awaitReadable(t *testing.T, c *conn) {
	t.Helper()
	require.NoError(t, c.until(transport.In, func() (bool, error) { return c.stream.Ready(transport.In), nil }))
}

func (n node) awaitNoQPs(t *testing.T) {
	t.Helper()
	testkit.Eventually(t, "the queue pairs to go", func() bool { return n.fake.Live().QPs == 0 })
}

func TestBytesArriveInBothDirections(t *testing.T) {
	eachStream(t, func(t *testing.T, _ *fixture, c, s *conn) {
		assert.False(t, s.stream.Ready(transport.In))
		assert.Zero(t, must[int](t)(s.stream.Read(make([]byte, 1))))
		assert.Empty(t, must[[]byte](t)(s.stream.Peek()))
		for _, n := range []int{1, 236, 237, 512, 64 << 10, 600<<10 + 1} {
			transfer(t, c, s, n)
			transfer(t, s, c, n)
		}
	})
}

func TestBlockReadsUnlessItWasWoken(t *testing.T) {
	eachStream(t, func(t *testing.T, _ *fixture, c, s *conn) {
		p := make([]byte, 1)
		block := func() int {
			n, over, waited := s.stream.(transport.Blocker).Block(p, time.Hour)
			require.True(t, over && !waited)
			return n
		}
		send(t, c, "abc")
		for !s.stream.Ready(transport.In) { // A Wait could leave a Wake behind.
			runtime.Gosched()
		}
		require.Equal(t, "a", string(p[:block()]))

		s.stream.Wake(transport.In)
		require.Zero(t, block())
		require.Equal(t, "b", string(p[:must[int](t)(s.stream.Read(p))]))
	})
}

func TestAcceptedBytesArriveWithNoMoreHelpFromEitherProgram(t *testing.T) {
	eachStream(t, func(t *testing.T, fx *fixture, c, s *conn) {
		fx.server.fake.Stop()
		sent := 0
		for n := 1; n > 0; sent += n {
			n = must[int](t)(c.stream.Write(testkit.PatternAt(int64(sent), 7)))
		}
		stalls, _ := c.stream.Stalls()
		assert.Positive(t, stalls)
		fx.server.fake.Continue()

		got := make([]byte, sent)
		require.Positive(t, must[int](t)(io.ReadFull(s, got)))
		require.NoError(t, testkit.Check(0, got))
	})
}

func TestSmallWritesAndReadsGoRoundTheWindow(t *testing.T) {
	eachStream(t, func(t *testing.T, _ *fixture, c, s *conn) {
		s.stream.Tune(transport.Tuning{ReadBuffer: 1})
		want := testkit.Pattern(3, 300<<10)
		written := make(chan error, 1)
		go func() {
			var err error
			for piece := range slices.Chunk(want, 23) {
				if _, err = c.Write(piece); err != nil {
					break
				}
			}
			written <- err
		}()
		got := make([]byte, len(want))
		for piece := range slices.Chunk(got, 17) {
			must[int](t)(io.ReadFull(s, piece))
		}
		require.NoError(t, <-written)
		assert.True(t, slices.Equal(want, got))
	})
}

func TestLoansMayBeUsedInPart(t *testing.T) {
	eachStream(t, func(t *testing.T, _ *fixture, c, s *conn) {
		send(t, c, "one ")
		copy(c.borrow(t, transport.Out, c.stream.Reserve), "unsent")
		require.NoError(t, c.stream.Commit(0))
		copy(c.borrow(t, transport.Out, c.stream.Reserve), "two unsent")
		require.NoError(t, c.stream.Commit(4))
		send(t, c, "three")
		c.close()

		for _, consume := range []int{0, 2} {
			assert.Equal(t, "one ", string(s.borrow(t, transport.In, s.stream.Peek)[:4]))
			s.stream.Consume(consume)
		}
		requireRest(t, s, "e two three", io.EOF)
	})
}

func TestALoanFromPeekOutlastsClose(t *testing.T) {
	eachStream(t, func(t *testing.T, fx *fixture, c, s *conn) {
		send(t, c, "lent")
		loan := s.borrow(t, transport.In, s.stream.Peek)
		s.close()
		requireRest(t, c, "", io.EOF) // lent bytes are not unread ones, so there is no reset
		c.close()
		fx.client.awaitNoQPs(t)
		assert.Equal(t, 1, fx.server.fake.Live().QPs)
		assert.Equal(t, "lent", string(loan))

		s.stream.Consume(len(loan))
		fx.server.awaitNoQPs(t)
	})
}

func TestALoanFromReserveOutlastsClose(t *testing.T) {
	eachStream(t, func(t *testing.T, fx *fixture, c, s *conn) {
		send(t, c, "before")
		loan := c.borrow(t, transport.Out, c.stream.Reserve)
		c.close()
		requireRest(t, s, "before", io.EOF)
		s.close()
		fx.server.awaitNoQPs(t)
		assert.Equal(t, 1, fx.client.fake.Live().QPs)
		clear(loan)

		_ = c.stream.Commit(0) // the contract leaves open whether this fails
		fx.client.awaitNoQPs(t)
	})
}

func TestLoansOutlastTheRemovalOfTheDevice(t *testing.T) {
	eachStream(t, func(t *testing.T, fx *fixture, c, s *conn) {
		send(t, c, "lent")
		data, room := s.borrow(t, transport.In, s.stream.Peek), s.borrow(t, transport.Out, s.stream.Reserve)
		fx.server.fake.RemoveDevice("fake0")
		requireRest(t, c, "", syscall.ECONNRESET)
		require.ErrorIs(t, <-fx.server.faults, syscall.ECONNABORTED)
		clear(room)
		assert.Equal(t, "lent", string(data))
		require.Error(t, s.stream.Commit(0))
		s.stream.Consume(2)

		got, err := io.ReadAll(s)
		assert.Equal(t, "nt", string(got))
		require.ErrorIs(t, err, syscall.ECONNABORTED)
	})
}

func TestCloseWriteEndsOneDirection(t *testing.T) {
	eachStream(t, func(t *testing.T, _ *fixture, c, s *conn) {
		send(t, c, "request")
		require.NoError(t, c.stream.CloseWrite())
		requireRest(t, s, "request", io.EOF)
		transfer(t, s, c, 300<<10)
		require.NoError(t, s.stream.CloseWrite())
		requireRest(t, c, "", io.EOF)
	})
}

func TestUnreadBytesOutlastTheConnection(t *testing.T) {
	eachStream(t, func(t *testing.T, fx *fixture, c, s *conn) {
		send(t, c, "last words")
		c.close()
		testkit.Eventually(t, "registered memory to be freed", func() bool { return fx.server.pinned() == 0 })
		requireRest(t, s, "last words", io.EOF)
		_, err := s.stream.Write([]byte{1})
		assert.Equal(t, transport.ErrPeerClosed, err)
		_, err = s.stream.Reserve()
		assert.Equal(t, transport.ErrPeerClosed, err)
	})
}

func TestCloseWithUnreadBytesAndAbortAreResets(t *testing.T) {
	t.Parallel()
	for name, end := range map[string]func(t *testing.T, c, s *conn){
		"abort": func(_ *testing.T, c, _ *conn) { c.abort() },
		"unread bytes": func(t *testing.T, c, s *conn) {
			send(t, s, "unread")
			awaitReadable(t, c)
			c.close()
		},
	} {
		t.Run(name, func(t *testing.T) {
			eachStream(t, func(t *testing.T, _ *fixture, c, s *conn) {
				send(t, c, "before")
				end(t, c, s)
				requireRest(t, s, "before", syscall.ECONNRESET)
				_, err := s.stream.Write([]byte{1})
				assert.Equal(t, syscall.ECONNRESET, err)
			})
		})
	}
}

func TestKeepAliveFindsALinkFailure(t *testing.T) {
	eachStream(t, func(t *testing.T, fx *fixture, c, _ *conn) {
		fx.client.fake.SetTiming(fake.Timing{Send: time.Millisecond})
		fx.server.fake.LinkDown()
		defer fx.server.fake.LinkUp()
		c.stream.Tune(transport.Tuning{KeepAlive: net.KeepAliveConfig{Enable: true, Idle: time.Millisecond, Interval: time.Hour, Count: 1}})
		requireRest(t, c, "", syscall.ETIMEDOUT)
	})
}

func TestWakeTuneAndStallsMayFollowClose(t *testing.T) {
	eachStream(t, func(t *testing.T, fx *fixture, c, _ *conn) {
		c.close()
		testkit.Eventually(t, "registered memory to be freed", func() bool { return fx.client.pinned() == 0 })
		calls := fx.client.fake.Calls()
		c.stream.Wake(transport.In)
		c.stream.Tune(transport.Tuning{ReadBuffer: 1 << 20, KeepAlive: net.KeepAliveConfig{Enable: true, Idle: 1, Interval: 1, Count: 1}})
		credit, memory := c.stream.Stalls()
		assert.Zero(t, credit+memory)
		assert.Equal(t, calls, fx.client.fake.Calls())
	})
}
