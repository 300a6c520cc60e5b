package rdma_test

import (
	"io"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/cm"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake/faketest"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/sdpwire"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
	"github.com/sdpnet/sdpnet/verbs"
)

func sendMessage(p *faketest.Peer, h sdpwire.Header, payload []byte) {
	message := append(make([]byte, sdpwire.HeaderLen), payload...)
	h.Put(message)
	p.Send(message)
}

func goodHello(kind sdpwire.Kind) sdpwire.Hello {
	return sdpwire.Hello{Header: sdpwire.Header{Kind: kind, Bufs: faketest.PeerReceives, Window: 1 << 20}, Newest: 1, Oldest: 1}
}

func dataHeader(seq uint32, payload int) sdpwire.Header {
	return sdpwire.Header{Kind: sdpwire.KindData, Bufs: faketest.PeerReceives, Len: uint32(sdpwire.HeaderLen + payload), Seq: seq, Window: 1 << 20}
}

func TestALyingPeerEndsOnlyItsOwnConnection(t *testing.T) {
	t.Parallel()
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

			p := faketest.NewPeer(t, fx.network, fake.Options{})
			require.Equal(t, verbs.EventEstablished, p.Dial(ln.addr, goodHello(sdpwire.KindHello).Bytes()).Type)
			sendMessage(p, dataHeader(1, 4), []byte("true"))
			h := dataHeader(2, 0)
			payload := lie(&h)
			sendMessage(p, h, payload)

			got, err := io.ReadAll(ln.accept(t, RDMA))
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
	p := faketest.NewPeer(t, fx.network, fake.Options{})
	future, probe, stingy := goodHello(sdpwire.KindHello), goodHello(sdpwire.KindHello), goodHello(sdpwire.KindHello)
	future.Oldest, future.Newest, probe.Probe, stingy.Bufs = 2, 3, true, 1
	for _, c := range []struct {
		hello []byte
		want  cm.Reason
	}{
		{nil, cm.BadHello}, {[]byte("GET / HTTP/1.1"), cm.BadHello}, {stingy.Bytes(), cm.BadHello},
		{future.Bytes(), cm.BadVersion}, {probe.Bytes(), cm.ProbeAnswered},
	} {
		answer := p.Dial(ln.addr, c.hello)
		require.Equal(t, verbs.EventRejected, answer.Type)
		reason, _ := cm.ParseReject(answer.PrivateData)
		assert.Equal(t, c.want, reason)
	}
	fx.connect(t, ln, RDMA)
}

func TestANewerDiallerIsServed(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA)
	ln := fx.listen(t)
	p := faketest.NewPeer(t, fx.network, fake.Options{})
	hello := goodHello(sdpwire.KindHello)
	hello.Newest, hello.Features = 7, 0xffffffff&^sdpwire.FeatureProofOnly
	reply, err := sdpwire.ParseHello(p.Dial(ln.addr, hello.Bytes()).PrivateData, sdpwire.KindHelloAck)
	require.NoError(t, err)
	assert.Equal(t, [3]int{1, 1, sdpwire.FeatureMTU | sdpwire.FeatureLarge}, [3]int{int(reply.Oldest), int(reply.Newest), int(reply.Features)})

	h := dataHeader(1, 2)
	h.Flags = 0x40
	sendMessage(p, h, []byte("hi"))
	got := make([]byte, 2)
	_, err = io.ReadFull(ln.accept(t, RDMA), got)
	require.NoError(t, err)
	assert.Equal(t, "hi", string(got))
}

func TestStalledHandshakesAreBoundedAndTimeOut(t *testing.T) {
	timeout := func(c *cm.Config) { c.HandshakeTimeout = time.Second }
	fx := fakeSetup{device: ordinary, configure: timeout}.fixture(t, RDMA)
	ln := fx.listenWith(t, transport.ListenConfig{Backlog: 4})
	p := faketest.NewPeer(t, fx.network, fake.Options{})
	for range 3 {
		require.Equal(t, verbs.EventEstablished, p.Dial(ln.addr, goodHello(sdpwire.KindHello).Bytes()).Type)
	}
	fx.connect(t, ln, RDMA)
	for range 200 {
		p.Dial(ln.addr, goodHello(sdpwire.KindHello).Bytes())
		require.LessOrEqual(t, fx.server.pinned(), int64(2*baseSlab))
		if fx.server.fake.Live().QPs < 5 {
			break // the first ones have timed out already
		}
	}
	fx.connect(t, ln, RDMA) // which waits for a place, as a TCP dial would
	testkit.Eventually(t, "the handshakes to time out", func() bool { return fx.server.fake.Live().QPs == 2 })
}
