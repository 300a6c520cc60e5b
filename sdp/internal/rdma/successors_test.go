package rdma_test

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"net/netip"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/cm"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake/faketest"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/sdpwire"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
	"github.com/sdpnet/sdpnet/verbs"
)

const secret = "0123456789abcdef"

func token(key, message string) sdpwire.Token {
	mac := hmac.New(sha256.New, []byte(key))
	mac.Write([]byte(message))
	return sdpwire.Token(mac.Sum(nil))
}

func movableHello(kind sdpwire.Kind, features uint32, token sdpwire.Token, number uint32) []byte {
	h := goodHello(kind)
	h.Features, h.Token, h.Number = features|sdpwire.FeatureMTU|sdpwire.FeatureMove, token, number
	return h.Bytes()
}

// ownPath ends a path when the test ends.
func ownPath(t *testing.T, p transport.Path) transport.Path {
	t.Cleanup(func() {
		p.Detach()
		p.Abort()
	})
	return p
}

func TestARequestWithAWrongTokenGetsNoPath(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA).allowing(RDMA, settings.TCP)
	ln := fx.listenWith(t, transport.ListenConfig{
		Prove: func(_ context.Context, _ transport.Channel, p transport.Path) (transport.Stream, error) {
			return p, nil
		},
	})
	p := faketest.NewPeer(t, fx.network, fake.Options{})
	dial := func(to netip.AddrPort, hello []byte) sdpwire.Hello {
		return must[sdpwire.Hello](t)(sdpwire.ParseHello(p.Dial(to, hello).PrivateData, sdpwire.KindHelloAck))
	}
	reply := dial(ln.addr, movableHello(sdpwire.KindHello, sdpwire.FeatureProof, sdpwire.Token{}, 0))
	sendMessage(p, dataHeader(1, 0), nil)
	first := ownPath(t, must[transport.Stream](t)(ln.Accept()).(transport.Path))
	offers := make(chan uint32, 8)
	successors := first.Successors([]byte(secret), func(number uint32, p transport.Path) bool {
		ownPath(t, p)
		offers <- number
		return true
	})
	defer successors.Close()

	paths := netip.AddrPortFrom(ln.addr.Addr(), uint16(reply.Number))
	for _, wrong := range []sdpwire.Token{{}, token("another secret", "D"), token(secret, "A\x00\x00\x00\x01")} {
		answer := p.Dial(paths, movableHello(sdpwire.KindHello, 0, wrong, 1))
		require.Equal(t, verbs.EventRejected, answer.Type)
		reason, _ := cm.ParseReject(answer.PrivateData)
		assert.Equal(t, cm.NotOffered, reason)
	}
	require.Empty(t, offers)

	reply = dial(paths, movableHello(sdpwire.KindHello, 0, token(secret, "D"), 7))
	assert.Equal(t, token(secret, "A\x00\x00\x00\x07"), reply.Token)
	assert.EqualValues(t, 7, <-offers)
}

func TestAReplyWithAWrongTokenGivesNoPath(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA).allowing(RDMA, settings.TCP)
	p := faketest.NewPeer(t, fx.network, fake.Options{})
	addr := p.Listen(7)
	// answer accepts the request that dial makes, and returns that request.
	answer := func(reply []byte, dial func()) sdpwire.Hello {
		var dialling sync.WaitGroup
		dialling.Go(dial)
		defer dialling.Wait()
		event := p.Next()
		for event.Type != verbs.EventConnectRequest {
			event = p.Next()
		}
		p.MakeQP(event.ID)
		require.NoError(t, event.ID.Accept(verbs.ConnParams{PrivateData: reply}))
		return must[sdpwire.Hello](t)(sdpwire.ParseHello(event.PrivateData, sdpwire.KindHello))
	}
	var claim transport.Claim
	var err error
	answer(movableHello(sdpwire.KindHelloAck, sdpwire.FeatureProof, sdpwire.Token{}, uint32(addr.Port())), func() {
		claim, err = fx.client.Claim(t.Context(), fx.dialConfig(addr))
	})
	require.NoError(t, err)
	first := ownPath(t, must[transport.Stream](t)(claim.Connect(t.Context())).(transport.Path))
	successors := first.Successors([]byte(secret), nil)

	var next transport.Path
	dial := func() { next, err = successors.Dial(t.Context(), 2) }
	for name, reply := range map[string][]byte{
		"no token":          goodHello(sdpwire.KindHelloAck).Bytes(),
		"another secret":    movableHello(sdpwire.KindHelloAck, 0, token("another secret", "A\x00\x00\x00\x02"), 0),
		"an earlier path's": movableHello(sdpwire.KindHelloAck, 0, token(secret, "A\x00\x00\x00\x01"), 0),
		"the request's own": movableHello(sdpwire.KindHelloAck, 0, token(secret, "D"), 0),
	} {
		answer(reply, dial)
		require.ErrorContains(t, err, "does not have the connection's secret", name)
		require.Nil(t, next, name)
	}
	request := answer(movableHello(sdpwire.KindHelloAck, 0, token(secret, "A\x00\x00\x00\x02"), 0), dial)
	require.NoError(t, err)
	ownPath(t, next)
	assert.Equal(t, token(secret, "D"), request.Token)
	assert.EqualValues(t, 2, request.Number)
}
