package sdp

import (
	"io"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/cm"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/sdpwire"
	"github.com/sdpnet/sdpnet/verbs"
)

// A scripted peer drives a fake device by hand, and so can say anything.
type scripted struct {
	t       testing.TB
	manager provider.Manager
	qp      provider.QP
	cq      provider.CQ
	receive verbs.RecvRequest
}

var scriptedAddr = netip.MustParseAddr("127.77.1.1")

func must[T any](t testing.TB) func(T, error) T {
	return func(v T, err error) T {
		t.Helper()
		require.NoError(t, err)
		return v
	}
}

func newScripted(t testing.TB, fx *fixture) *scripted {
	host := fx.network.AddHost(fake.Options{Inline: 4096, Unchecked: true}, scriptedAddr)
	t.Cleanup(host.Kill)
	return &scripted{t: t, manager: must[provider.Manager](t)(host.Open())}
}

func (p *scripted) next() provider.Event { return must[provider.Event](p.t)(p.manager.Next()) }

func (p *scripted) makeQP(id provider.ID) {
	t := p.t
	pd := must[provider.PD](t)(id.Device().NewPD())
	p.cq = must[provider.CQ](t)(must[provider.Channel](t)(id.Device().NewChannel()).NewCQ(128, 0, 1))
	p.qp = must[provider.QP](t)(id.NewQP(pd, p.cq, verbs.QPConfig{SendDepth: 64, RecvDepth: 64}))
	mem := make([]byte, 512)
	mr := must[provider.MR](t)(pd.Register(mem, verbs.AccessLocal))
	p.receive = verbs.RecvRequest{Data: mem, LKey: mr.LKey()}
	for range 12 {
		require.NoError(t, p.qp.PostRecv([]verbs.RecvRequest{p.receive}))
	}
}

// dial sends a hello, and returns the next event.
func (p *scripted) dial(to netip.AddrPort, hello []byte) provider.Event {
	id := must[provider.ID](p.t)(p.manager.NewID())
	require.NoError(p.t, id.ResolveAddr(netip.AddrPort{}, to, time.Second))
	p.next()
	require.NoError(p.t, id.ResolveRoute(time.Second))
	p.next()
	p.makeQP(id)
	require.NoError(p.t, id.Connect(verbs.ConnParams{PrivateData: hello, Retry: 6}))
	return p.next()
}

func (p *scripted) send(h sdpwire.Header, payload []byte) {
	message := append(make([]byte, sdpwire.HeaderLen), payload...)
	h.Put(message)
	require.NoError(p.t, p.qp.PostSend([]verbs.SendRequest{{Data: message, Inline: true}}))
}

func goodHello(kind sdpwire.Kind) sdpwire.Hello {
	return sdpwire.Hello{Header: sdpwire.Header{Kind: kind, Bufs: 12, Window: 1 << 20}, Newest: 1, Oldest: 1}
}

func dataHeader(seq uint32, payload int) sdpwire.Header {
	return sdpwire.Header{Kind: sdpwire.KindData, Bufs: 12, Len: uint32(sdpwire.HeaderLen + payload), Seq: seq, Window: 1 << 20}
}

func TestALyingPeerEndsOnlyItsOwnConnection(t *testing.T) {
	for want, lie := range map[string]func(h *sdpwire.Header) (payload []byte){
		"length 99":         func(h *sdpwire.Header) []byte { h.Len = 99; return nil },
		"sequence number 7": func(h *sdpwire.Header) []byte { h.Seq = 7; return nil },
		"credit count 900":  func(h *sdpwire.Header) []byte { h.Bufs = 900; return nil },
		"takes back":        func(h *sdpwire.Header) []byte { h.Bufs = 2; return nil },
		"acknowledgement":   func(h *sdpwire.Header) []byte { h.Ack = 50; return nil },
		"message id":        func(h *sdpwire.Header) []byte { h.Kind = 0x42; return nil },
		"too long":          func(h *sdpwire.Header) []byte { h.Len += 1000; return make([]byte, 1000) },
	} {
		t.Run(want, func(t *testing.T) {
			fx := fakeSetup{device: ordinary}.fixture(t, RDMA)
			ln := fx.listen(t)
			goodClient, goodServer := fx.connect(t, ln, RDMA)

			p := newScripted(t, fx)
			require.Equal(t, verbs.EventEstablished, p.dial(ln.l.bound, goodHello(sdpwire.KindHello).Bytes()).Type)
			p.send(dataHeader(1, 4), []byte("true"))
			h := dataHeader(2, 0)
			payload := lie(&h)
			p.send(h, payload)

			s, err := ln.Accept()
			got, err := io.ReadAll(own(t, s, err, RDMA))
			assert.Equal(t, "true", string(got))
			require.ErrorIs(t, err, syscall.EPROTO)
			require.ErrorContains(t, err, want)

			transfer(t, goodClient, goodServer, 100<<10)
			fx.connect(t, ln, RDMA)
		})
	}
}

func TestHellosThatAreRejected(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA)
	ln := fx.listen(t)
	p := newScripted(t, fx)
	future, probe, stingy := goodHello(sdpwire.KindHello), goodHello(sdpwire.KindHello), goodHello(sdpwire.KindHello)
	future.Oldest, future.Newest, probe.Probe, stingy.Bufs = 2, 3, true, 1
	for _, c := range []struct {
		hello []byte
		want  cm.Reason
	}{
		{nil, cm.BadHello}, {[]byte("GET / HTTP/1.1"), cm.BadHello}, {stingy.Bytes(), cm.BadHello},
		{future.Bytes(), cm.BadVersion}, {probe.Bytes(), cm.ProbeAnswered},
	} {
		answer := p.dial(ln.l.bound, c.hello)
		require.Equal(t, verbs.EventRejected, answer.Type)
		reason, _ := cm.ParseReject(answer.PrivateData)
		assert.Equal(t, c.want, reason)
	}
	fx.connect(t, ln, RDMA)
}

func TestANewerDiallerIsServed(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA)
	ln := fx.listen(t)
	p := newScripted(t, fx)
	hello := goodHello(sdpwire.KindHello)
	hello.Newest, hello.Features = 7, 0xffffffff
	reply, err := sdpwire.ParseHello(p.dial(ln.l.bound, hello.Bytes()).PrivateData, sdpwire.KindHelloAck)
	require.NoError(t, err)
	assert.Equal(t, [3]int{1, 1, 0}, [3]int{int(reply.Oldest), int(reply.Newest), int(reply.Features)})

	h := dataHeader(1, 2)
	h.Flags = 0x40
	p.send(h, []byte("hi"))
	s, err := ln.Accept()
	got := make([]byte, 2)
	_, err = io.ReadFull(own(t, s, err, RDMA), got)
	require.NoError(t, err)
	assert.Equal(t, "hi", string(got))
}

func TestAListenerThatWeCannotUnderstandMeansTCP(t *testing.T) {
	future := goodHello(sdpwire.KindHelloAck)
	future.Oldest, future.Newest = 2, 2
	for name, answer := range map[string]func(id provider.ID) error{
		"too new":        func(id provider.ID) error { return id.Reject(cm.BadVersion.Bytes()) },
		"unknown reason": func(id provider.ID) error { return id.Reject(cm.Reason(200).Bytes()) },
		"wrong version":  func(id provider.ID) error { return id.Accept(verbs.ConnParams{PrivateData: future.Bytes()}) },
		"rubbish":        func(id provider.ID) error { return id.Accept(verbs.ConnParams{PrivateData: testkit.Pattern(1, 100)}) },
	} {
		t.Run(name, func(t *testing.T) {
			fx := fakeSetup{device: ordinary}.twoHosts(t)
			ln, err := net.Listen("tcp", scriptedAddr.String()+":0")
			require.NoError(t, err)
			defer ln.Close()
			p := newScripted(t, fx)
			id := must[provider.ID](t)(p.manager.NewID())
			require.NoError(t, id.Bind(addrPort(ln.Addr().(*net.TCPAddr)), false))
			require.NoError(t, id.Listen(1))
			answered := make(chan error, 1)
			go func() {
				request := p.next()
				p.makeQP(request.ID)
				answered <- answer(request.ID)
			}()
			fx.connect(t, ln, TCP)
			require.NoError(t, <-answered)
			assert.NotContains(t, fx.client.stats().Fallbacks, "no-answer")
		})
	}
}

func TestStalledHandshakesAreBoundedAndTimeOut(t *testing.T) {
	timeout := func(c *cm.Config) { c.HandshakeTimeout = time.Second }
	fx := fakeSetup{device: ordinary, configure: timeout}.fixture(t, RDMA)
	lc := fx.listenConfig()
	lc.Backlog = 4
	ln := fx.listenWith(t, lc)
	p := newScripted(t, fx)
	for range 3 {
		require.Equal(t, verbs.EventEstablished, p.dial(ln.l.bound, goodHello(sdpwire.KindHello).Bytes()).Type)
	}
	fx.connect(t, ln, RDMA)
	for range 200 {
		p.dial(ln.l.bound, goodHello(sdpwire.KindHello).Bytes())
		require.LessOrEqual(t, fx.server.pinned(), int64(2*baseSlab))
		if fx.server.fake.Live().QPs < 5 {
			break // the first ones have timed out already
		}
	}
	fx.connect(t, ln, RDMA) // which waits for a place, as a TCP dial would
	testkit.Eventually(t, "the handshakes to time out", func() bool { return fx.server.fake.Live().QPs == 2 })
}
