package sdp

import (
	"fmt"
	"io"
	"net"
	"reflect"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/cm"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake/faketest"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
	"github.com/sdpnet/sdpnet/verbs"
)

// echo sends back what c reads, in messages of size bytes, until the test ends.
func echo(t testing.TB, c net.Conn, size int) {
	var wg sync.WaitGroup
	wg.Go(func() {
		for b := make([]byte, size); ; {
			if _, err := io.ReadFull(c, b); err != nil {
				return
			}
			if _, err := c.Write(b); err != nil {
				return
			}
		}
	})
	t.Cleanup(func() {
		_ = c.Close()
		wg.Wait()
	})
}

func roundTrip(t testing.TB, c net.Conn, b []byte) {
	if _, err := c.Write(b); err != nil {
		t.Fatal(err)
	}
	if _, err := io.ReadFull(c, b); err != nil {
		t.Fatal(err)
	}
}

func TestSteadyTrafficAllocatesNothing(t *testing.T) {
	for _, spin := range []string{"auto", "0"} {
		t.Setenv("SDP_SPIN", spin)
		eachFixture(t, func(t *testing.T, fx *fixture) {
			for _, size := range []int{64, 64 << 10} {
				c, s := fx.pair(t)
				echo(t, s, size)
				b := make([]byte, size)
				step := func() {
					if err := c.SetDeadline(time.Now().Add(testkit.Timeout)); err != nil {
						t.Fatal(err)
					}
					roundTrip(t, c, b)
				}
				for range 100 {
					step()
				}
				testkit.AllocatesNothing(t, fmt.Sprintf("%d bytes, SDP_SPIN=%s", size, spin), testkit.Size(20, 8), step)
			}
		})
	}
}

func total(c fake.Calls) int { return c.PostSend + c.PostRecv + c.Poll + c.Arm }

// withAndWithoutCompanion runs a test on a connection that keeps what it has sent, and on one that does not.
func withAndWithoutCompanion(t *testing.T, test func(t *testing.T, fx *fixture)) {
	t.Run("alone", func(t *testing.T) { test(t, fakeSetup{device: ordinary}.fixture(t, RDMA)) })
	t.Run("with companion", func(t *testing.T) { test(t, fakeSetup{device: ordinary}.twoHosts(t)) })
}

func TestASmallWriteIsOneVerbsCall(t *testing.T) { withAndWithoutCompanion(t, testASmallWrite) }

func testASmallWrite(t *testing.T, fx *fixture) {
	c, s := fx.pair(t)
	b := make([]byte, 64)
	const rounds = 1000
	start, single := fx.client.fake.Calls(), 0
	for range rounds {
		before := fx.client.fake.Calls()
		_, err := c.Write(b)
		require.NoError(t, err)
		after := fx.client.fake.Calls()
		require.Equal(t, before.Inline+1, after.Inline, "the write was not posted at once, and inline")
		if total(after) == total(before)+1 {
			single++
		}
		_, err = io.ReadFull(s, b)
		require.NoError(t, err)
		_, err = s.Write(b)
		require.NoError(t, err)
		_, err = io.ReadFull(c, b)
		require.NoError(t, err)
	}
	end := fx.client.fake.Calls()
	assert.Greater(t, single, rounds*9/10, "the rest are a worker's calls, which are counted too")
	assert.Less(t, end.Sent-start.Sent, rounds*11/10, "credits should ride on the replies")
	assert.Less(t, end.Signalled-start.Signalled, rounds/8)
	assert.Less(t, end.PostRecv-start.PostRecv, rounds/2)
}

// A parked round trip over TCP makes five system calls at each end: write, read, epoll_wait twice, and
// read again. On a card, ours makes one to sleep and one to take the event. Soft-RoCE adds one each to post,
// to yield and to arm. A busy host can make any wait too long to block, so this looks for a calm stretch.
func TestAParkedRoundTripMakesTwoSystemCallsAndNoHandOff(t *testing.T) {
	t.Setenv("SDP_SPIN", "0")
	withAndWithoutCompanion(t, func(t *testing.T, fx *fixture) {
		const rounds = 20
		c, s := fx.pair(t)
		b := make([]byte, 64)
		var server sync.WaitGroup
		defer server.Wait()
		defer c.Close()
		server.Go(func() {
			for b := make([]byte, len(b)); ; {
				if _, err := io.ReadFull(s, b); err != nil {
					return
				}
				time.Sleep(time.Microsecond) // so that the client is asleep when the answer comes
				if _, err := s.Write(b); err != nil {
					return
				}
			}
		})
		require.NoError(t, testkit.Poll(testkit.Timeout, func() error {
			before := fx.client.fake.Calls()
			for range rounds {
				roundTrip(t, c, b)
			}
			after := fx.client.fake.Calls()
			blocks, events := after.Block-before.Block, after.Events-before.Events
			systemCalls, callsIntoC := blocks+events+after.Mute-before.Mute, total(after)-total(before)+events
			if blocks < rounds/2 || after.HandOffs > before.HandOffs || systemCalls > 2*rounds || callsIntoC > 5*rounds {
				return fmt.Errorf("%d round trips took the calls from %+v to %+v", rounds, before, after)
			}
			return nil
		}))
	})
}

// A stream that is kept until it is acknowledged must need no more answers than the peer sends
// anyway. Where memory is short it asks for some, but copies nothing out of its buffers.
func TestKeepingAStreamCostsNoMessageOrCopy(t *testing.T) {
	const size, writes = 64 << 10, 400
	measure := func(budget int64, allowed ...Transport) (answers int, allocs float64) {
		fx := fakeSetup{device: ordinary, budget: budget}.fixture(t, RDMA).allowing(allowed...)
		c, s := fx.pair(t)
		var reader sync.WaitGroup
		reader.Go(func() { _, _ = io.Copy(io.Discard, s) })
		defer reader.Wait()
		defer c.Close()
		write := func() { must[int](t)(c.Write(testkit.PatternAt(0, size))) }
		for range writes {
			write()
		}
		before := fx.server.fake.Calls().Sent
		allocs = testing.AllocsPerRun(writes, write)
		return fx.server.fake.Calls().Sent - before, allocs
	}
	alone, _ := measure(0, RDMA)
	kept, allocs := measure(0, RDMA, TCP)
	t.Logf("%d answers alone, and %d with a companion", alone, kept)
	assert.Less(t, kept, writes/4, "the peer answers an eighth of them for credit, and at most as many for window")
	assert.Zero(t, allocs)
	_, allocs = measure(1<<20, RDMA, TCP)
	assert.Zero(t, allocs)
}

func TestWritesThatOutrunTheNetworkAreJoined(t *testing.T) { withAndWithoutCompanion(t, testJoining) }

func testJoining(t *testing.T, fx *fixture) {
	c, s := fx.pair(t)
	testkit.Eventually(t, "large receives", func() bool {
		transfer(t, c, s, 4<<20)
		return fx.server.pinned() > 1<<20
	})
	fx.server.fake.Stop()
	before, data := fx.client.fake.Calls(), testkit.Pattern(5, 1000*64)
	for i := 0; i < len(data); i += 64 {
		_, err := c.Write(data[i : i+64])
		require.NoError(t, err)
	}
	assert.Less(t, total(fx.client.fake.Calls())-total(before), 100)

	fx.server.fake.Continue() // and the writer does nothing more
	got := make([]byte, len(data))
	_, err := io.ReadFull(s, got)
	require.NoError(t, err)
	require.Equal(t, data, got)
}

// lockShared takes the mutexes that v leads to within the RDMA packages, in the order
// of their fields, and adds them to held. It follows pointers and maps. That reaches what
// a whole process or device shares, but no worker, since those are kept in a slice.
func lockShared(v reflect.Value, held map[*sync.Mutex]bool) {
	switch {
	case v.Kind() == reflect.Pointer:
		lockShared(v.Elem(), held)
	case v.Kind() == reflect.Map:
		for _, value := range v.Seq2() {
			lockShared(value, held)
		}
	case v.Kind() == reflect.Struct && strings.Contains(v.Type().PkgPath(), "/internal/rdma/"):
		for _, field := range v.Fields() {
			if field.Type() != reflect.TypeFor[sync.Mutex]() {
				lockShared(field, held)
				continue
			}
			mu := (*sync.Mutex)(field.Addr().UnsafePointer())
			if held[mu] {
				return // we have been here
			}
			mu.Lock()
			held[mu] = true
		}
	}
}

func TestConnectionsShareNoLockOnTheDataPath(t *testing.T) {
	eachFixture(t, func(t *testing.T, fx *fixture) {
		c, s := fx.pair(t)
		echo(t, s, 64)
		b := make([]byte, 64)
		fx.client.counters.mu.Lock()
		defer fx.client.counters.mu.Unlock()
		fx.client.log.mu.Lock()
		defer fx.client.log.mu.Unlock()
		field := reflect.ValueOf(fx.client.drivers[1]).Elem().FieldByName("manager")
		if m := (*atomic.Pointer[cm.Manager])(field.Addr().UnsafePointer()).Load(); fx.want == RDMA {
			held := map[*sync.Mutex]bool{}
			defer func() {
				for mu := range held {
					mu.Unlock()
				}
			}()
			lockShared(reflect.ValueOf(m), held)
			require.GreaterOrEqual(t, len(held), 4, "the manager, the endpoint group, a device and the memory have one each")
		}
		for range 1000 {
			roundTrip(t, c, b)
		}
	})
}

// bareVerbs returns a function that makes the calls into a fake device that one
// message of a round trip takes, with no transport above them.
func bareVerbs(b *testing.B, fx *fixture) func() {
	p := faketest.NewPeer(b, fx.network, fake.Options{})
	request := p.Dial(p.Listen(9), nil)
	from, to := *p, p
	to.MakeQP(request.ID)
	require.NoError(b, request.ID.Accept(verbs.ConnParams{}))
	p.Next()
	p.Next()

	send := []verbs.SendRequest{{Data: make([]byte, 96), Inline: true}}
	receives := slices.Repeat([]verbs.RecvRequest{to.Receive}, 4)
	done, n := make([]verbs.Completion, 16), 0
	return func() {
		n++
		send[0].Signal = n%10 == 0
		err := from.QP.PostSend(send)
		if send[0].Signal {
			_, _ = from.CQ.Poll(done) // in a round trip, the poll for the reply takes this
		}
		got, _ := to.CQ.Poll(done)
		if n%len(receives) == 0 && err == nil {
			err = to.QP.PostRecv(receives)
		}
		if err != nil || got != 1 {
			b.Fatal(got, err)
		}
	}
}

// BenchmarkFakeCardOwnCPU times a 64-byte Write and its Read. For our own part
// it takes off the time of the fake device alone, measured in turn with it.
func BenchmarkFakeCardOwnCPU(b *testing.B) {
	fx := fakeSetup{device: fake.Options{Inline: 236, Unchecked: true}}.fixture(b, RDMA).allowing(RDMA, TCP)
	c, s := fx.pair(b)
	buf, bare := make([]byte, 64), bareVerbs(b, fx)
	const batch = 1000
	var whole, verbsAlone time.Duration
	for b.Loop() {
		start := time.Now()
		for range batch {
			if _, err := c.Write(buf); err != nil {
				b.Fatal(err)
			}
			if _, err := s.Read(buf); err != nil {
				b.Fatal(err)
			}
			c, s = s, c
		}
		middle := time.Now()
		for range batch {
			bare()
		}
		whole, verbsAlone = whole+middle.Sub(start), verbsAlone+time.Since(middle)
	}
	b.ReportMetric(float64(whole)/float64(b.N*batch), "ns/op")
	b.ReportMetric(float64(whole-verbsAlone)/float64(b.N*batch), "own-ns/op")
}

func TestADialToAPlainServerAllocatesNoMoreThanPackageNet(t *testing.T) {
	if testkit.Race() {
		t.Skip("the race detector allocates")
	}
	ln := must[net.Listener](t)(net.Listen("tcp", "127.0.0.1:0"))
	defer ln.Close()
	address := ln.Addr().String()
	allocations := func(dial func(network, address string) (net.Conn, error)) float64 {
		return testing.AllocsPerRun(50, func() { _ = must[net.Conn](t)(dial("tcp", address)).(*net.TCPConn).Close() })
	}
	assert.LessOrEqual(t, allocations(Dial), allocations(net.Dial))
}

func TestAWaitKnowsOfASoftwareDevice(t *testing.T) {
	for _, software := range []bool{false, true} {
		device := ordinary
		device.Software = software
		fx := fakeSetup{device: device}.twoHosts(t)
		c, ok := connectBy(t, fx.dialer(), fx.listen(t), RDMA).(*Conn)
		require.True(t, ok)
		s, ok := c.c.stream.(transport.DeviceStream)
		require.True(t, ok)
		require.Equal(t, software, s.OnSoftwareDevice())
	}
}
