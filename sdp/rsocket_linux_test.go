package sdp

import (
	"bytes"
	"encoding/binary"
	"io"
	"net"
	"net/netip"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/cm"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/mem"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/rsocket"
	"github.com/sdpnet/sdpnet/verbs"
)

func TestConformanceFakeRsocket(t *testing.T) {
	for name, f := range map[string]fakeSetup{
		"ordinary":  {device: ordinary},
		"no inline": {device: fake.Options{Deferred: true, WithholdFlush: true, LateEstablished: true}},
	} {
		t.Run(name, func(t *testing.T) { f.fixture(t, Rsocket).conform(t, nil) })
	}
}

func TestConformanceDeviceRsocket(t *testing.T) {
	conformOnDevice(t, Rsocket)
}

// allowing returns the same two nodes with other transports allowed.
func (fx fixture) allowing(transports ...Transport) *fixture {
	fx.allowed = transports
	return &fx
}

func TestRsocketIsChosenOnlyWhenItMustBe(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, Rsocket)
	remote := fx.allowing(RDMA, Rsocket, TCP) // the default, between two hosts
	both := remote.listen(t)
	remote.connect(t, both, RDMA)
	fx.connect(t, both, Rsocket)

	c, s := fx.allowing().connect(t, fx.listen(t), Rsocket) // a default Dial
	transfer(t, c, s, 300<<10)

	_, err := fx.dialer().Dial("tcp", fx.allowing(RDMA).listen(t).Addr().String())
	require.ErrorIs(t, err, syscall.ECONNREFUSED)
	require.ErrorContains(t, err, cm.NotOffered.String())
}

func TestRsocketDeclinesIWARP(t *testing.T) {
	faults := make(chan error, 1)
	fx := fakeSetup{device: fake.Options{IWARP: true}, configure: func(c *cm.Config) {
		c.Fault = func(_ netip.AddrPort, err error) { faults <- err }
	}}.fixture(t, Rsocket)
	ln := fx.listen(t)
	_, err := fx.dialer().Dial("tcp", ln.Addr().String())
	require.ErrorIs(t, err, rsocket.ErrIWARP)

	require.Equal(t, verbs.EventRejected, dialAsC(t, fx, ln, fake.Options{IWARP: true}, nil).answer.Type)
	require.ErrorIs(t, <-faults, rsocket.ErrIWARP)
}

func TestRsocketLeavesHalfTheBudgetToSDP(t *testing.T) {
	const budget = 2 << 20
	fx := fakeSetup{device: ordinary, budget: budget}.fixture(t, Rsocket)
	ln := fx.allowing(RDMA, Rsocket).listen(t)
	first, served := fx.connect(t, ln, Rsocket)
	each := fx.server.stats().PinnedBytes
	require.LessOrEqual(t, each, int64(256<<10))
	for range budget/2/each - 1 {
		fx.connect(t, ln, Rsocket)
	}
	_, err := fx.dialer().Dial("tcp", ln.Addr().String())
	require.ErrorIs(t, err, mem.ErrNoMemory)
	require.ErrorContains(t, err, "half the budget")
	reason, _ := cm.ParseReject(dialAsC(t, fx, ln, ordinary, nil).answer.PrivateData)
	require.Equal(t, cm.NoMemory, reason)

	for range 20 {
		c, s := fx.allowing(RDMA).connect(t, ln, RDMA)
		transfer(t, c, s, 100<<10)
	}
	transfer(t, first, served, 300<<10)
}

func TestRsocketMemoryIsFreeOnceCloseReturns(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, Rsocket)
	fx.client = fakeSetup{device: ordinary, budget: 512 << 10}.node(t, fx.network, clientAddr.Next()) // room for one
	ln := fx.listen(t)
	for range 200 {
		c, _ := fx.connect(t, ln, Rsocket)
		require.NoError(t, c.Close())
	}
}

func TestRsocketSurvivesTheLockedMemoryLimit(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, Rsocket)
	ln := fx.listen(t)
	for _, limit := range []int64{4 << 10, 192 << 10} { // neither region fits, and one does
		fx.server.fake.SetMaxPinned(limit)
		_, err := fx.dialer().Dial("tcp", ln.Addr().String())
		require.ErrorContains(t, err, cm.NoMemory.String())
	}
	fx.server.fake.SetMaxPinned(0)
	fx.connect(t, ln, Rsocket)
}

func TestRsocketCloseNeedsNothingFromAStoppedPeer(t *testing.T) {
	fx := fakeSetup{device: fake.Options{Deferred: true}}.fixture(t, Rsocket)
	c, s := fx.pair(t)
	fx.server.fake.Stop()
	sent := testkit.Pattern(1, 1<<20)
	require.NoError(t, c.SetWriteDeadline(time.Now().Add(200*time.Millisecond)))
	n := 0
	for err := error(nil); err == nil; {
		var k int
		k, err = c.Write(sent[n:][:7])
		n += k
	}
	require.NoError(t, c.Close())
	testkit.Eventually(t, "the closed end to be freed", func() bool { return fx.client.stats().PinnedBytes == 0 })
	fx.server.fake.Continue()
	testkit.Eventually(t, "unread bytes to leave the ring", func() bool { return fx.server.stats().PinnedBytes == 0 })
	var got bytes.Buffer
	_, err := s.WriteTo(&got)
	require.NoError(t, err)
	require.Positive(t, n)
	require.Equal(t, sent[:n], got.Bytes())
}

func TestRsocketKeepsUnreadBytesThatWrapTheRing(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, Rsocket)
	c, s := fx.pair(t)
	transfer(t, c, s, 120<<10)
	sent := testkit.Pattern(1, 20<<10)
	_, err := c.Write(sent)
	require.NoError(t, err)
	require.NoError(t, c.Close())
	testkit.Eventually(t, "unread bytes to leave the ring", func() bool { return fx.server.stats().PinnedBytes == 0 })
	got, err := io.ReadAll(s)
	require.NoError(t, err)
	require.Equal(t, sent, got)
}

func TestRsocketResetComesAfterTheAcceptedBytes(t *testing.T) {
	for name, end := range map[string]func(*fixture, *Conn){
		"killed":  func(fx *fixture, _ *Conn) { fx.client.fake.Kill() },
		"aborted": func(_ *fixture, c *Conn) { _, _ = c.SetLinger(0), c.Close() },
	} {
		t.Run(name, func(t *testing.T) {
			fx := fakeSetup{device: fake.Options{Deferred: name == "aborted"}}.fixture(t, Rsocket)
			c, s := fx.pair(t)
			_, err := c.Write(testkit.Pattern(1, 5000))
			require.NoError(t, err)
			end(fx, c)
			got, err := io.ReadAll(s)
			require.ErrorIs(t, err, syscall.ECONNRESET)
			require.Equal(t, testkit.Pattern(1, 5000), got)
		})
	}
}

func TestRsocketKeepAliveFindsALinkFailure(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, Rsocket)
	c, _ := fx.pair(t)
	require.NoError(t, c.SetKeepAlivePeriod(time.Millisecond))
	fx.server.fake.LinkDown()
	defer fx.server.fake.LinkUp()
	_, err := c.Read(make([]byte, 1))
	require.ErrorIs(t, err, syscall.ETIMEDOUT)
}

func TestRsocketRoundTripsAreCheap(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, Rsocket)
	c, s := fx.pair(t)
	turns := func(n int, b []byte) (err error) {
		for i := 0; i < n && err == nil; i++ {
			if _, err = c.Write(b); err == nil {
				_, err = io.ReadFull(s, b)
			}
			c, s = s, c
		}
		return err
	}
	require.NoError(t, turns(1000, make([]byte, 64)))
	calls := fx.client.fake.Calls()
	assert.GreaterOrEqual(t, calls.Inline, 500)
	assert.Less(t, calls.Signalled, calls.Sent/4)
	// A run is just long enough for credit, or for a buffer, to come back each way.
	// The count is the whole process's, so a longer one would catch the runtime's.
	for n, b := range map[int][]byte{128: make([]byte, 64), 8: make([]byte, 20000)} {
		var err error
		assert.Zero(t, testing.AllocsPerRun(50, func() { err = turns(n, b) }))
		require.NoError(t, err)
	}
}

// A cPeer plays librdmacm's dialler on a fake device, and so can say anything.
type cPeer struct {
	t      *testing.T
	qp     provider.QP
	cq     provider.CQ
	mem    []byte // its table, and then its first buffer
	answer provider.Event
}

// Where things are in a hello, and the messages.
const (
	cTable, cRing       = 8, 24
	cGrant              = 0x80000000
	cShutdown, cGoodbye = 0xe0000002, 0xe0000000
	cCredits            = 32
)

// cHosts numbers the peers, so that each on a network has its own address.
var cHosts atomic.Uint32

func dialAsC(t *testing.T, fx *fixture, ln net.Listener, options fake.Options, change func(hello []byte)) *cPeer {
	options.Inline, options.Unchecked = 1<<17, true
	host := fx.network.AddHost(options, netip.AddrFrom4([4]byte{127, 77, 2, byte(cHosts.Add(1))}))
	t.Cleanup(host.Kill)
	p := &cPeer{t: t, mem: make([]byte, 32+1<<16)}
	manager, err := host.Open()
	require.NoError(t, err)
	await := func(err error) {
		require.NoError(t, err)
		p.answer, err = manager.Next()
		require.NoError(t, err)
	}
	id, err := manager.NewID()
	require.NoError(t, err)
	await(id.ResolveAddr(netip.AddrPort{}, addrPort(ln.Addr().(*net.TCPAddr)), time.Second))
	await(id.ResolveRoute(time.Second))
	pd, err := id.Device().NewPD()
	require.NoError(t, err)
	mr, err := pd.Register(p.mem, verbs.AccessRemoteWrite)
	require.NoError(t, err)
	channel, err := id.Device().NewChannel()
	require.NoError(t, err)
	p.cq, err = channel.NewCQ(512, 0, 1)
	require.NoError(t, err)
	p.qp, err = id.NewQP(pd, p.cq, verbs.QPConfig{SendDepth: 256, RecvDepth: cCredits})
	require.NoError(t, err)
	require.NoError(t, p.qp.PostRecv(make([]verbs.RecvRequest, cCredits)))

	hello := []byte{1, 2, 0, cCredits, 0, 0, 0, 0}
	hello = append(hello, cEntry(binary.BigEndian, mr.Addr(), mr.RKey(), 2)...)
	hello = append(hello, cEntry(binary.BigEndian, mr.Addr()+32, mr.RKey(), 1<<16)...)
	if change != nil {
		change(hello)
	}
	await(id.Connect(verbs.ConnParams{PrivateData: hello, Retry: 7, RNRRetry: 7}))
	return p
}

func cEntry(order binary.AppendByteOrder, addr uint64, rkey, length uint32) []byte {
	return order.AppendUint32(order.AppendUint32(order.AppendUint64(nil, addr), rkey), length)
}

// write puts data at an offset in the table or the ring that our answer named.
func (p *cPeer) write(area int, offset uint64, data []byte, message uint32) {
	named := p.answer.PrivateData[area:]
	require.NoError(p.t, p.qp.PostSend([]verbs.SendRequest{{
		Op: verbs.OpWriteImm, Imm: message, Data: data, Inline: true,
		RemoteAddr: binary.BigEndian.Uint64(named) + offset, RKey: binary.BigEndian.Uint32(named[8:]),
	}}))
}

func (p *cPeer) say(message uint32) { p.write(cRing, 0, nil, message) }

func (p *cPeer) advertise(slot, addr uint64, length uint32) {
	p.write(cTable, 16*slot, cEntry(binary.NativeEndian, addr, 1, length), cGrant|cCredits)
}

func (p *cPeer) hear() verbs.Completion {
	var got [1]verbs.Completion
	testkit.Eventually(p.t, "a message", func() bool {
		n, err := p.cq.Poll(got[:])
		return n > 0 || err != nil
	})
	require.True(p.t, got[0].HasImm)
	return got[0]
}

func acceptRsocket(t *testing.T, ln net.Listener) *Conn {
	c, err := ln.Accept()
	return own(t, c, err, Rsocket).(*Conn)
}

func TestRsocketLiarEndsOnlyItsOwnConnection(t *testing.T) {
	for want, lie := range map[string]func(*cPeer){
		"announced 900 bytes and wrote 1": func(p *cPeer) { p.write(cRing, 4, []byte{1}, 900) },
		"room for 65532":                  func(p *cPeer) { p.write(cRing, 4, make([]byte, 65533), 65533) },
		"limit from 32 to 31":             func(p *cPeer) { p.say(cGrant | 31) },
		"limit from 32 to 33":             func(p *cPeer) { p.say(cGrant | 33) },
		"advertisement of 3 bytes":        func(p *cPeer) { p.write(cTable, 16, make([]byte, 3), cGrant|cCredits) },
		"buffer of 0 bytes":               func(p *cPeer) { p.advertise(0, 4096, 10) }, // in the wrong slot
		"buffer of 10 bytes":              func(p *cPeer) { p.advertise(1, 1<<64-5, 10) },
		"more than the 2 buffers":         func(p *cPeer) { p.advertise(1, 4096, 10); p.advertise(0, 4096, 10) },
		"message 0x20000000":              func(p *cPeer) { p.say(0x20000000) },
		"message 0xc0000000":              func(p *cPeer) { p.say(0xc0000000) },
		"used a send":                     func(p *cPeer) { _ = p.qp.PostSend([]verbs.SendRequest{{}}) },
	} {
		t.Run(want, func(t *testing.T) {
			fx := fakeSetup{device: ordinary}.fixture(t, Rsocket)
			ln := fx.listen(t)
			goodClient, goodServer := fx.connect(t, ln, Rsocket)
			p := dialAsC(t, fx, ln, ordinary, nil)
			s := acceptRsocket(t, ln)
			for _, harmless := range []uint32{0, 0x40000000, 0xe0000001, 0xe0000063} {
				p.say(harmless)
			}
			p.write(cRing, 0, []byte("true"), 4)
			lie(p)
			got, err := io.ReadAll(s)
			assert.Equal(t, "true", string(got))
			require.ErrorIs(t, err, syscall.EPROTO)
			require.ErrorContains(t, err, want)
			transfer(t, goodClient, goodServer, 300<<10)
			fx.connect(t, ln, Rsocket)
		})
	}
}

// The second peer is given the first one's address and key.
func TestRsocketKeysWorkOnlyOnTheirOwnConnection(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, Rsocket)
	ln := fx.listen(t)
	owner := dialAsC(t, fx, ln, ordinary, nil)
	ownerConn := acceptRsocket(t, ln)
	owner.write(cRing, 0, []byte("mine"), 4)
	owner.say(cShutdown)

	other := dialAsC(t, fx, ln, ordinary, nil)
	otherConn := acceptRsocket(t, ln)
	other.answer = owner.answer
	other.write(cRing, 0, []byte("ours"), 4)
	got, err := io.ReadAll(otherConn)
	require.Error(t, err)
	require.Empty(t, got)

	got, err = io.ReadAll(ownerConn)
	require.NoError(t, err)
	require.Equal(t, "mine", string(got))
}

// The peer never reposts a receive, as librdmacm doesn't between its calls.
func TestRsocketDeliversToAnIdleCProgram(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, Rsocket)
	ln := fx.listen(t)
	p := dialAsC(t, fx, ln, ordinary, func(hello []byte) { hello[1] |= 1 }) // it is big-endian
	s := acceptRsocket(t, ln)
	sent, n := testkit.Pattern(1, 1<<16+1), 0
	for s.Stats().CreditStalls == 0 {
		k, _ := relay{s.c}.Write(sent[n:][:1])
		n += k
	}
	require.NoError(t, s.CloseWrite())
	require.NoError(t, s.SetLinger(0))
	require.NoError(t, s.Close())

	for got, granted := 0, false; got < n || !granted; {
		m := p.hear()
		if m == (verbs.Completion{Len: 16, Imm: cGrant | 128, HasImm: true}) {
			granted = true
			continue
		}
		require.Positive(t, m.Len)
		require.Equal(t, m.Len, m.Imm)
		got += int(m.Len)
	}
	ring := p.answer.PrivateData[cRing:]
	require.Equal(t, cEntry(binary.BigEndian, binary.BigEndian.Uint64(ring)+1<<16, binary.BigEndian.Uint32(ring[8:]), 1<<16), p.mem[16:32])
	require.Equal(t, sent[:n], p.mem[32:][:n])
	require.Equal(t, []uint32{cShutdown, cGoodbye}, []uint32{p.hear().Imm, p.hear().Imm})
}

func TestRsocketAcceptWaitsForOurDiallersFirstMessage(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, Rsocket)
	ln := fx.listen(t)
	p := dialAsC(t, fx, ln, ordinary, func(hello []byte) { hello[1] |= 0x80 })
	require.Equal(t, verbs.EventEstablished, p.answer.Type)
	fx.connect(t, ln, Rsocket) // which checks that Accept gave this one
	p.say(cGrant | cCredits)
	acceptRsocket(t, ln)
}

func TestRsocketBadHelloIsRejected(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, Rsocket)
	p := dialAsC(t, fx, fx.listen(t), ordinary, func(hello []byte) { hello[3] = 0 })
	reason, _ := cm.ParseReject(p.answer.PrivateData)
	require.Equal(t, cm.BadHello, reason)
}
