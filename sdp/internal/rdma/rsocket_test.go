package rdma_test

import (
	"encoding/binary"
	"io"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/cm"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake/faketest"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/mem"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/rsocket"
	"github.com/sdpnet/sdpnet/verbs"
)

func TestRsocketDeclinesIWARP(t *testing.T) {
	fx := fakeSetup{device: fake.Options{IWARP: true}}.fixture(t, Rsocket)
	ln := fx.listen(t)
	_, err := fx.dial(ln)
	require.ErrorIs(t, err, rsocket.ErrIWARP)

	require.Equal(t, verbs.EventRejected, dialAsC(t, fx, ln, fake.Options{IWARP: true}, nil).answer.Type)
	require.ErrorIs(t, <-fx.server.faults, rsocket.ErrIWARP)
}

func TestRsocketLeavesHalfTheBudgetToSDP(t *testing.T) {
	const budget = 2 << 20
	fx := fakeSetup{device: ordinary, budget: budget}.fixture(t, Rsocket)
	ln := fx.allowing(RDMA, Rsocket).listen(t)
	first, served := fx.connect(t, ln, Rsocket)
	each := fx.server.usage().PinnedBytes
	require.LessOrEqual(t, each, int64(256<<10))
	for range budget/2/each - 1 {
		fx.connect(t, ln, Rsocket)
	}
	_, err := fx.dial(ln)
	require.ErrorIs(t, err, mem.ErrNoMemory)
	require.ErrorContains(t, err, "half the budget")
	require.Regexp(t, `an rsocket connection needs \d{3} KiB, and together they may have 1024 KiB.*SDP_MAX_PINNED`, err.Error())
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
		c.close()
	}
}

func TestRsocketSurvivesTheLockedMemoryLimit(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, Rsocket)
	ln := fx.listen(t)
	for _, limit := range []int64{4 << 10, 192 << 10} { // neither region fits, and one does
		fx.server.fake.SetMaxPinned(limit)
		_, err := fx.dial(ln)
		require.ErrorContains(t, err, cm.NoMemory.String())
	}
	fx.server.fake.SetMaxPinned(0)
	fx.connect(t, ln, Rsocket)
}

func TestRsocketKeepsUnreadBytesThatWrapTheRing(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, Rsocket)
	c, s := fx.pair(t)
	transfer(t, c, s, 120<<10)
	sent := testkit.Pattern(1, 20<<10)
	_, err := c.Write(sent)
	require.NoError(t, err)
	c.close()
	testkit.Eventually(t, "unread bytes to leave the ring", func() bool { return fx.server.usage().PinnedBytes == 0 })
	got, err := io.ReadAll(s)
	require.NoError(t, err)
	require.Equal(t, sent, got)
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

func dialAsC(t *testing.T, fx *fixture, ln listener, options fake.Options, change func(hello []byte)) *cPeer {
	p, peer := &cPeer{t: t, mem: make([]byte, 32+1<<16)}, faketest.NewPeer(t, fx.network, options)
	id := peer.Resolve(ln.addr)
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
	require.NoError(t, id.Connect(verbs.ConnParams{PrivateData: hello, Retry: 7, RNRRetry: 7}))
	p.answer = peer.Next()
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

func TestRsocketLiarEndsOnlyItsOwnConnection(t *testing.T) {
	t.Parallel()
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
			s := ln.accept(t, Rsocket)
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
	ownerConn := ln.accept(t, Rsocket)
	owner.write(cRing, 0, []byte("mine"), 4)
	owner.say(cShutdown)

	other := dialAsC(t, fx, ln, ordinary, nil)
	otherConn := ln.accept(t, Rsocket)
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
	s := ln.accept(t, Rsocket)
	sent, n := testkit.Pattern(1, 1<<16+1), 0
	for stalls := uint64(0); stalls == 0; stalls, _ = s.stream.Stalls() {
		k, _ := s.stream.Write(sent[n:][:1])
		n += k
	}
	require.NoError(t, s.stream.CloseWrite())
	s.abort()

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
	ln.accept(t, Rsocket)
}

func TestRsocketBadHelloIsRejected(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, Rsocket)
	p := dialAsC(t, fx, fx.listen(t), ordinary, func(hello []byte) { hello[3] = 0 })
	reason, _ := cm.ParseReject(p.answer.PrivateData)
	require.Equal(t, cm.BadHello, reason)
}
