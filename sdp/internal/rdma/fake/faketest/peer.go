package faketest

import (
	"net/netip"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/verbs"
)

// PeerReceives is how many receives a Peer posts on each queue pair. It posts no more
// by itself.
const PeerReceives = 12

// A Peer is a host that the test drives by hand. The fake does not check it, so it
// can say anything. Its methods end the test if a call fails.
type Peer struct {
	Host    *fake.Host
	Addr    netip.Addr // one of 127/8, so that real TCP works beside it
	Manager provider.Manager

	// These belong to the latest call of MakeQP.
	QP      provider.QP
	CQ      provider.CQ
	Receive verbs.RecvRequest

	t testing.TB
}

// peers numbers the peers, so that each on a network has its own address.
var peers atomic.Uint32

// NewPeer adds a peer to the network, and kills it when the test ends.
func NewPeer(t testing.TB, network *fake.Network, options fake.Options) *Peer {
	n := peers.Add(1)
	p := &Peer{t: t, Addr: netip.AddrFrom4([4]byte{127, 78, byte(n >> 8), byte(n)})}
	options.Inline, options.Unchecked = 1<<17, true
	p.Host = network.AddHost(options, p.Addr)
	t.Cleanup(p.Host.Kill)
	var err error
	p.Manager, err = p.Host.Open()
	p.check(err)
	return p
}

func (p *Peer) check(err error) {
	if err != nil {
		p.t.Helper()
		p.t.Fatalf("the test's peer: %v", err)
	}
}

// Next waits for the connection manager's next event.
func (p *Peer) Next() provider.Event {
	event, err := p.Manager.Next()
	p.check(err)
	return event
}

// Listen listens on a port, and returns the whole address.
func (p *Peer) Listen(port uint16) netip.AddrPort {
	id, err := p.Manager.NewID()
	p.check(err)
	p.check(id.Bind(netip.AddrPortFrom(p.Addr, port), false))
	p.check(id.Listen(1))
	return id.LocalAddr()
}

// Resolve returns a new id that has a route to the address.
func (p *Peer) Resolve(to netip.AddrPort) provider.ID {
	id, err := p.Manager.NewID()
	p.check(err)
	p.check(id.ResolveAddr(netip.AddrPort{}, to, time.Second))
	p.Next()
	p.check(id.ResolveRoute(time.Second))
	p.Next()
	return id
}

// MakeQP gives id a queue pair, and posts receives of 512 bytes.
func (p *Peer) MakeQP(id provider.ID) {
	pd, err := id.Device().NewPD()
	p.check(err)
	channel, err := id.Device().NewChannel()
	p.check(err)
	p.CQ, err = channel.NewCQ(128, 0, 1)
	p.check(err)
	p.QP, err = id.NewQP(pd, p.CQ, verbs.QPConfig{SendDepth: 64, RecvDepth: 64})
	p.check(err)
	buffer := make([]byte, 512)
	mr, err := pd.Register(buffer, verbs.AccessLocal)
	p.check(err)
	p.Receive = verbs.RecvRequest{Data: buffer, LKey: mr.LKey()}
	for range PeerReceives {
		p.check(p.QP.PostRecv([]verbs.RecvRequest{p.Receive}))
	}
}

// Connect sends a request with the private data. Next gives the answer.
func (p *Peer) Connect(to netip.AddrPort, hello []byte) {
	id := p.Resolve(to)
	p.MakeQP(id)
	p.check(id.Connect(verbs.ConnParams{PrivateData: hello, Retry: 6}))
}

// Dial is Connect and then Next.
func (p *Peer) Dial(to netip.AddrPort, hello []byte) provider.Event {
	p.Connect(to, hello)
	return p.Next()
}

// Accept waits for a request, and accepts it with the private data.
func (p *Peer) Accept(reply []byte) {
	id := p.Next().ID
	p.MakeQP(id)
	p.check(id.Accept(verbs.ConnParams{PrivateData: reply}))
}

// Send posts one message.
func (p *Peer) Send(message []byte) {
	p.check(p.QP.PostSend([]verbs.SendRequest{{Data: message, Inline: true}}))
}
