package rdma_test

import (
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake/faketest"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/sdpwire"
	"github.com/sdpnet/sdpnet/verbs"
)

func TestAConnectionWorksBetweenPortsOfDifferentMTUs(t *testing.T) {
	for name, smaller := range map[string]func(*fixture) node{
		"a smaller acceptor": func(fx *fixture) node { return fx.server },
		"a smaller dialler":  func(fx *fixture) node { return fx.client },
	} {
		t.Run(name, func(t *testing.T) {
			fx := fakeSetup{device: ordinary}.fixture(t, RDMA)
			smaller(fx).fake.SetMTU(1024)
			client, server := fx.pair(t)
			transfer(t, client, server, 256<<10)
			transfer(t, server, client, 256<<10)
		})
	}
}

func TestAHostsSmallerMTUIsRemembered(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA)
	fx.server.fake.SetMTU(1024)
	fx.pair(t)
	// The listener would now ask for nothing, so only what the dialler remembers gets packets through.
	fx.server.fake.SetMTU(4096)
	fx.server.fake.DropPacketsOver(1024)
	client, server := fx.pair(t)
	transfer(t, client, server, 256<<10)
}

func TestOnlyAHelloWithTheFeatureIsRejectedForItsMTU(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA)
	fx.server.fake.SetMTU(1024)
	ln := fx.listen(t)
	for features, want := range map[uint32]verbs.EventType{0: verbs.EventEstablished, sdpwire.FeatureMTU: verbs.EventRejected} {
		hello := goodHello(sdpwire.KindHello)
		hello.Features = features
		assert.Equal(t, want, faketest.NewPeer(t, fx.network, fake.Options{}).Dial(ln.addr, hello.Bytes()).Type)
	}
}

func TestAnRsocketsDiallerIsNotAskedForASmallerMTU(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, Rsocket)
	fx.server.fake.SetMTU(1024)
	client, server := fx.pair(t)
	transfer(t, client, server, 200)
	_, err := client.Write(make([]byte, 2048))
	require.NoError(t, err)
	_, err = client.Read(make([]byte, 1))
	assert.ErrorIs(t, err, syscall.ETIMEDOUT)
}
