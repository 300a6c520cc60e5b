package sdp

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/conformance"
	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/limits"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
)

// movable returns a fixture whose connections move to TCP and back as quickly as they can. Its
// devices never give up by themselves.
func (f fakeSetup) movable(t *testing.T) *fixture {
	t.Parallel()
	fx := f.twoHosts(t)
	fx.stall = settings.MinStall
	for _, n := range []node{fx.client, fx.server} {
		n.fake.SetTiming(fake.Timing{Send: testkit.Timeout})
	}
	return fx
}

func awaitTransport(t *testing.T, want Transport, conns ...net.Conn) {
	t.Helper()
	for _, c := range conns {
		testkit.Eventually(t, "a move to "+want.String(), func() bool { return TransportOf(c) == want })
	}
}

// keepOnTCP moves a pair to TCP, where it stays until restore is called.
func (fx *fixture) keepOnTCP(t *testing.T, c, s net.Conn) (restore func()) {
	t.Helper()
	fx.client.fake.RemoveDevice("fake0")
	awaitTransport(t, TCP, c, s)
	return func() { fx.client.fake.RestoreDevice("fake0") }
}

// A flow sends the pattern in one direction, in pieces of every size and by every kind of call,
// and checks what arrives.
type flow struct {
	got     testkit.Stream
	sent    int64
	stopped atomic.Bool
	done    chan error
}

func startFlow(from, to *Conn, seed uint64) *flow {
	f := &flow{done: make(chan error, 2)}
	go func() {
		random := rand.New(rand.NewPCG(seed, 1))
		var err error
		for err == nil && !f.stopped.Load() {
			data := testkit.PatternAt(f.sent, 1+random.IntN(1<<(1+random.IntN(17))))
			if f.sent += int64(len(data)); random.IntN(4) == 0 {
				_, err = from.ReadFrom(bytes.NewReader(data))
			} else {
				_, err = from.Write(data)
			}
			if random.IntN(16) == 0 {
				time.Sleep(time.Millisecond) // so that some faults find the connection idle
			}
		}
		f.done <- cmp.Or(err, from.CloseWrite())
	}()
	go func() {
		random := rand.New(rand.NewPCG(seed, 2))
		var piece bytes.Buffer
		var err error
		for n := int64(1); n > 0 && err == nil; piece.Reset() {
			if limit := int64(1 + random.IntN(1<<17)); random.IntN(2) == 0 {
				n, err = to.drain(&piece, &piece, limit) // which borrows the stream's buffers
			} else {
				n, err = piece.ReadFrom(io.LimitReader(struct{ io.Reader }{to}, limit))
			}
			_, wrong := f.got.Write(piece.Bytes())
			err = cmp.Or(wrong, err)
		}
		f.done <- err
	}()
	return f
}

// awaitProgress waits for more bytes than could have been on their way when it was called.
func (f *flow) awaitProgress(t *testing.T) {
	t.Helper()
	goal := f.got.Offset() + 6<<20
	testkit.Eventually(t, "bytes to arrive", func() bool { return f.got.Offset() > goal || len(f.done) > 0 })
}

func (f *flow) finish(t *testing.T) {
	t.Helper()
	f.stopped.Store(true)
	require.NoError(t, errors.Join(<-f.done, <-f.done))
	require.Equal(t, f.sent, f.got.Offset())
}

func TestConnectionsTakeTurnsToMoveBack(t *testing.T) {
	const conns, perSecond = 30, 2
	fx := fakeSetup{}.movable(t)
	ln := fx.listen(t)
	var ends []net.Conn
	for range conns {
		client, server := fx.connect(t, ln, RDMA)
		ends = append(ends, client, server)
	}
	fx.client.fake.RemoveDevice("fake0")
	awaitTransport(t, TCP, ends...)
	testkit.Eventually(t, "the old queue pairs to go", func() bool { return fx.client.fake.Live().QPs == 0 })

	// No dial is answered, so each keeps its queue pair, and its turn for as long as it may.
	fx.server.fake.Stop()
	start := time.Now()
	fx.client.fake.RestoreDevice("fake0")
	testkit.Eventually(t, "unanswered dials to give up their turns", func() bool {
		dials := fx.client.fake.Live().QPs
		require.LessOrEqual(t, dials, perSecond*(1+int(time.Since(start)/time.Second)))
		return dials > perSecond
	})
	fx.server.fake.Continue()
	awaitTransport(t, RDMA, ends...)
}

func TestAConnectionOutlivesItsPath(t *testing.T) {
	for name, c := range map[string]struct {
		reason string
		fault  func(h *fake.Host) (mend func())
	}{
		"a cut link": {"stall", func(h *fake.Host) func() {
			h.LinkDown()
			return h.LinkUp
		}},
		"a removed device": {"device", func(h *fake.Host) func() {
			h.RemoveDevice("fake0")
			return func() { h.RestoreDevice("fake0") }
		}},
		"a failed queue pair": {"error", func(h *fake.Host) func() {
			h.FailOpen(syscall.ENOMEM)
			h.BreakQPs()
			return func() { h.FailOpen(nil) }
		}},
	} {
		for _, where := range []string{"client", "server"} {
			t.Run(name+" on the "+where, func(t *testing.T) {
				fx := fakeSetup{device: fake.Options{Inline: 236, Deferred: true}}.movable(t)
				if c.reason != "stall" {
					fx.stall = settings.DefaultStall // so that a busy host can't cause a move first
				}
				ln := fx.listen(t)
				client, server := fx.connect(t, ln, RDMA)
				require.NoError(t, ln.Close())
				up, down := startFlow(client.(*Conn), server.(*Conn), 1), startFlow(server.(*Conn), client.(*Conn), 2)
				up.awaitProgress(t)

				mend := c.fault(map[string]node{"client": fx.client, "server": fx.server}[where].fake)
				up.awaitProgress(t)
				down.awaitProgress(t)
				mend()
				testkit.Eventually(t, "both ends to move back", func() bool {
					return fx.client.stats().Moves["restored"] > 0 && fx.server.stats().Moves["restored"] > 0
				})
				down.awaitProgress(t)
				up.finish(t)
				down.finish(t)

				awaitTransport(t, RDMA, client, server)
				moves := []map[string]uint64{fx.client.stats().Moves, fx.server.stats().Moves}
				assert.Positive(t, moves[0][c.reason]+moves[1][c.reason], "%v", moves)
				assert.EqualValues(t, 1, fx.client.stats().Transports[RDMA].Open)
			})
		}
	}
}

func TestRandomFaultsLoseNoByte(t *testing.T) {
	for name, f := range map[string]fakeSetup{
		"ordinary":            {device: ordinary, configure: tickEvery(20 * time.Millisecond)},
		"no inline, in 2 MiB": {device: fake.Options{Deferred: true, WithholdFlush: true}, budget: 2 << 20},
	} {
		t.Run(name, func(t *testing.T) {
			fx := f.movable(t)
			random := rand.New(rand.NewPCG(3, 4))
			// A path that keeps failing is left for longer and longer, so each round has new connections.
			rounds := 3
			if testkit.Long() {
				rounds = 40
			}
			for round := range rounds {
				var flows []*flow
				var conns []net.Conn
				for i := range uint64(3) {
					c, s := fx.pair(t)
					flows = append(flows, startFlow(c, s, uint64(round)<<8+i), startFlow(s, c, uint64(round)<<8+i+100))
					conns = append(conns, c, s)
				}
				for range 3 {
					time.Sleep(time.Duration(random.IntN(40_000)) * time.Microsecond)
					[]node{fx.client, fx.server}[random.IntN(2)].fake.BreakQPs()
				}
				for _, f := range flows {
					f.finish(t)
				}
				awaitTransport(t, RDMA, conns...)
				for _, c := range conns {
					require.NoError(t, c.Close())
				}
			}
			assert.Positive(t, fx.client.stats().Moves["restored"])
		})
	}
}

func TestAnIdleConnectionMovesAndIsLogged(t *testing.T) {
	t.Setenv("SDP_LOG", "info")
	fx := fakeSetup{device: ordinary}.twoHosts(t)
	var out lockedBuffer
	fx.client.log.out, fx.server.log.out = io.Discard, &out
	c, s := fx.pair(t)
	fx.server.fake.RemoveDevice("fake0")
	awaitTransport(t, TCP, c, s)
	fx.server.fake.RestoreDevice("fake0")
	awaitTransport(t, RDMA, c, s)
	transfer(t, c, s, 1<<20)

	assert.Equal(t, map[string]uint64{"device": 1, "restored": 1}, fx.server.stats().Moves)
	assert.Equal(t, map[string]uint64{"peer": 1, "restored": 1}, fx.client.stats().Moves)
	assert.Regexp(t, `WARN msg="sdp: moved to TCP" peer=`+c.LocalAddr().String()+` reason=device error=".*fake0 was removed`, out.String())
	assert.Contains(t, out.String(), `INFO msg="sdp: moved back to RDMA" peer=`+c.LocalAddr().String())
}

func TestAConnectionComesBackByAnotherDevice(t *testing.T) {
	fx := fakeSetup{device: ordinary}.movable(t)
	c, s := fx.pair(t)
	fx.client.fake.AddDevice("fake1", serverAddr.Next())
	fx.client.fake.RemoveDevice("fake0")
	testkit.Eventually(t, "a path on the new device", func() bool {
		return fx.client.stats().Moves["restored"] > 0 && len(fx.client.stats().Workers["fake1"]) > 0
	})
	transfer(t, c, s, 1<<20)
	assert.Equal(t, clientAddr.String(), c.LocalAddr().(*net.TCPAddr).IP.String())
}

func TestAPathThatDropsLargePacketsComesBackWithSmallerOnes(t *testing.T) {
	for _, fromClient := range []bool{true, false} {
		t.Run(fmt.Sprint("from the client: ", fromClient), func(t *testing.T) {
			fx := fakeSetup{device: ordinary}.movable(t)
			from, to := fx.pair(t)
			sender := fx.client
			if !fromClient {
				from, to, sender = to, from, fx.server
			}
			fx.server.fake.DropPacketsOver(1400)
			testkit.Eventually(t, "a megabyte over RDMA", func() bool {
				before := sender.stats().Moves
				onRDMA := TransportOf(from) == RDMA
				transfer(t, from, to, 1<<20)
				return onRDMA && before["restored"] > 0 && assert.ObjectsAreEqual(before, sender.stats().Moves)
			})
			assert.Positive(t, sender.stats().Moves["stall"])
		})
	}
}

// stoppablePair returns a pair whose server finds no stalls. A stopped fake host hides its
// completions, but unlike a stopped process it still runs its timers.
func (fx *fixture) stoppablePair(t *testing.T) (client, server net.Conn) {
	t.Helper()
	config := fx.listenConfig()
	config.Stall = settings.MaxStall
	return fx.connect(t, fx.listenWith(t, config), RDMA)
}

func TestAStoppedPeerIsNoStall(t *testing.T) {
	fx := fakeSetup{device: ordinary, budget: 1 << 20}.movable(t)
	c, s := fx.stoppablePair(t)
	transfer(t, c, s, 1<<20)
	fx.server.fake.Stop()
	require.NoError(t, c.SetWriteDeadline(time.Now().Add(3*fx.stall)))
	n, err := c.Write(testkit.Pattern(0, 8<<20))
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	fx.server.fake.Continue()
	got := make([]byte, n)
	must[int](t)(io.ReadFull(s, got))
	require.NoError(t, testkit.Check(0, got))
	assert.Empty(t, fx.client.stats().Moves)
}

// All its sends have completed, and the update that it waits for is lost with the link.
func TestASenderWithNoCreditFindsACutLink(t *testing.T) {
	fx := fakeSetup{device: ordinary}.movable(t)
	c, s := fx.stoppablePair(t)
	fx.server.fake.Stop()
	data := testkit.Pattern(0, 1<<20)
	require.NoError(t, c.SetWriteDeadline(time.Now().Add(3*fx.stall)))
	n, err := c.Write(data)
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	fx.client.fake.LinkDown()
	fx.server.fake.Continue()
	awaitTransport(t, TCP, c)
	got := make([]byte, n)
	must[int](t)(io.ReadFull(s, got))
	require.NoError(t, testkit.Check(0, got))
}

func TestCallsAndEndsBehaveAcrossAMove(t *testing.T) {
	fx := fakeSetup{device: ordinary}.movable(t)
	c, s := fx.pair(t)
	read := make(chan string)
	go func() {
		got, err := io.ReadAll(s)
		read <- fmt.Sprint(string(got), " ", err)
	}()
	fx.server.fake.LinkDown()
	must[int](t)(c.Write([]byte("last")))
	require.NoError(t, c.CloseWrite())
	assert.Equal(t, "last <nil>", <-read)
	awaitTransport(t, TCP, c, s)

	require.NoError(t, c.SetReadDeadline(time.Now().Add(time.Millisecond)))
	_, err := c.Read(make([]byte, 1))
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	require.NoError(t, c.SetReadDeadline(time.Now().Add(testkit.Timeout)))

	fx.server.fake.LinkUp()
	awaitTransport(t, RDMA, c, s)
	transfer(t, s, c, 100_000)
	_, err = s.Read(make([]byte, 1))
	require.Equal(t, io.EOF, err)

	fx.keepOnTCP(t, c, s)
	require.NoError(t, s.SetLinger(0))
	require.NoError(t, s.Close())
	_, err = c.Read(make([]byte, 1))
	require.ErrorIs(t, err, syscall.ECONNRESET)
}

// The fixture checks that no memory is used after it is freed, and that none is left.
func TestLoansOutliveAMoveAndAClose(t *testing.T) {
	for _, closing := range []bool{false, true} {
		for _, lender := range []Transport{RDMA, TCP} {
			t.Run(fmt.Sprintf("from %v, closing: %v", lender, closing), func(t *testing.T) {
				fx := fakeSetup{device: ordinary}.movable(t)
				c, s := fx.pair(t)
				transfer(t, c, s, 1<<20)
				transfer(t, s, c, 1<<20)
				restore := func() {}
				if lender == TCP {
					restore = fx.keepOnTCP(t, c, s)
				}
				must[int](t)(c.Write([]byte("?")))
				question, room := must[[]byte](t)(s.c.peek()), must[[]byte](t)(s.c.reserve())
				if lender == RDMA {
					restore = fx.keepOnTCP(t, c, s)
				}
				restore()
				awaitTransport(t, RDMA, c)
				if closing {
					require.NoError(t, s.Close())
				}

				assert.Equal(t, "?", string(question))
				s.c.consume(1)
				want, err := "!", s.c.commit(copy(room, "!"))
				if closing {
					require.ErrorIs(t, err, net.ErrClosed)
					want = ""
				} else {
					require.NoError(t, err)
					awaitTransport(t, RDMA, s)
					require.NoError(t, s.CloseWrite())
				}
				assert.Equal(t, want, string(must[[]byte](t)(io.ReadAll(c))))
			})
		}
	}
}

func TestCloseDeliversOverTCPWhatRDMACant(t *testing.T) {
	fx := fakeSetup{device: ordinary}.movable(t)
	fx.stall = time.Minute
	c, s := fx.pair(t)
	transfer(t, c, s, 8<<20)
	transfer(t, s, c, 1) // so that no credit is still on its way when the link goes
	fx.server.fake.LinkDown()
	data := testkit.Pattern(0, 4<<20)
	first := must[int](t)(c.Write(data[:1000]))
	require.NoError(t, c.SetWriteDeadline(time.Now().Add(50*time.Millisecond)))
	n, err := c.Write(data[first:])
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	require.NoError(t, c.Close())

	var got testkit.Stream
	must[int64](t)(io.Copy(&got, s))
	assert.EqualValues(t, first+n, got.Offset())
	assert.Empty(t, fx.server.stats().Moves, "a close is no move")
	assert.Equal(t, RDMA, TransportOf(s))
}

func TestAWriterGetsAsFarAheadOnTCP(t *testing.T) {
	fx := fakeSetup{device: ordinary}.twoHosts(t)
	c, s := fx.pair(t)
	before := limits.Memory.Taken()
	restore := fx.keepOnTCP(t, c, s)
	data := testkit.Pattern(0, 4_000_000)
	must[int](t)(c.Write(data))
	testkit.Eventually(t, "the bytes to be on the account", func() bool { return limits.Memory.Taken()-before > 3<<20 })

	// The connection moves back with the bytes unread, and they come before those that follow.
	restore()
	awaitTransport(t, RDMA, c, s)
	must[int](t)(c.Write(testkit.PatternAt(int64(len(data)), 1000)))
	require.NoError(t, c.CloseWrite())
	var got testkit.Stream
	must[int64](t)(io.Copy(&got, s))
	assert.EqualValues(t, len(data)+1000, got.Offset())
	testkit.Eventually(t, "the account to be paid back", func() bool { return limits.Memory.Taken() <= before })
}

func TestWithoutTCPAConnectionEndsWithItsPath(t *testing.T) {
	fx := fakeSetup{device: ordinary}.movable(t)
	ln := fx.allowing(RDMA).listen(t)
	c, _ := fx.connect(t, ln, RDMA)
	fx.client.fake.RemoveDevice("fake0")
	_, err := c.Read(make([]byte, 1))
	require.ErrorIs(t, err, syscall.ECONNABORTED)
	assert.Empty(t, fx.client.stats().Moves)
}

// TestConformanceWhileMoving breaks the queue pairs again and again, but not during a dial.
func TestConformanceWhileMoving(t *testing.T) {
	fx := fakeSetup{device: fake.Options{Inline: 236}}.fixture(t, RDMA)
	fx.allowed, fx.stall = []Transport{RDMA, TCP}, settings.MinStall
	var dialling sync.RWMutex
	var breaker sync.WaitGroup
	done := make(chan struct{})
	breaker.Go(func() {
		for i := 0; !isDone(done); i++ {
			time.Sleep(time.Millisecond)
			if dialling.TryLock() {
				[]node{fx.client, fx.server}[i%2].fake.BreakQPs()
				dialling.Unlock()
			}
		}
	})
	network := fx.conformanceNetwork(nil)
	dial := network.Dial
	network.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
		dialling.RLock()
		defer dialling.RUnlock()
		return dial(ctx, network, address)
	}
	network.Check = func(t *testing.T, c net.Conn) {
		if _, ok := c.(*Conn); !ok { // Only then, since the counters take the lock of every connection.
			t.Fatalf("a %T from %v: %+v, %+v", c, c.RemoteAddr(), fx.client.stats(), fx.server.stats())
		}
	}
	t.Run("suite", func(t *testing.T) { conformance.Run(t, network) })
	close(done)
	breaker.Wait()
	assert.Positive(t, fx.client.stats().Moves["restored"])
}
