package cm

import (
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
	"github.com/sdpnet/sdpnet/verbs"
)

func TestTheErrorOfEachEvent(t *testing.T) {
	const consumerReject = 28
	for _, c := range []struct {
		kind  verbs.EventType
		code  int
		data  []byte
		errno syscall.Errno
		also  error
		text  string
	}{
		{kind: verbs.EventDisconnected, code: -int(syscall.ETIMEDOUT), errno: syscall.ECONNRESET},
		{kind: verbs.EventRejected, code: statusTimeout, errno: syscall.ECONNABORTED},
		{kind: verbs.EventRejected, code: statusBadGID, errno: syscall.EHOSTUNREACH, text: "no RDMA device for that address"},
		{kind: verbs.EventRejected, code: statusNoListener, errno: syscall.ECONNREFUSED},
		{kind: verbs.EventRejected, code: -int(syscall.ECONNRESET), errno: syscall.ECONNREFUSED},
		{kind: verbs.EventRejected, code: consumerReject, errno: syscall.ECONNREFUSED, text: "another protocol (status 28)"},
		{kind: verbs.EventRejected, code: consumerReject, data: BacklogFull.Bytes(), errno: syscall.ECONNREFUSED, text: "backlog is full"},
		{kind: verbs.EventAddrError, code: -int(syscall.ENODEV), errno: syscall.ENODEV, also: verbs.ErrNoDevice},
		{kind: verbs.EventAddrError, code: -int(syscall.ETIMEDOUT), errno: syscall.ETIMEDOUT, text: "finding an RDMA route"},
		{kind: verbs.EventRouteError, errno: syscall.EHOSTUNREACH, text: "finding an RDMA route"},
		{kind: verbs.EventUnreachable, code: -int(syscall.ETIMEDOUT), errno: syscall.ETIMEDOUT, also: ErrSilent},
		{kind: verbs.EventUnreachable, errno: syscall.EHOSTUNREACH, also: ErrSilent},
		{kind: verbs.EventConnectError, code: -int(syscall.EINVAL), errno: syscall.ECONNRESET, text: "handshake failed"},
		{kind: verbs.EventConnectError, code: -int(syscall.ENOMEM), errno: syscall.ENOMEM, text: "handshake failed"},
	} {
		err := eventError(provider.Event{Type: c.kind, Code: c.code, PrivateData: c.data})
		require.ErrorIs(t, err, c.errno, "%+v", c)
		require.ErrorContains(t, err, c.text)
		if c.also != nil {
			require.ErrorIs(t, err, c.also)
		}
	}
	for _, kind := range []verbs.EventType{
		verbs.EventAddrResolved, verbs.EventRouteResolved, verbs.EventEstablished, verbs.EventDeviceRemoval,
	} {
		assert.NoError(t, eventError(provider.Event{Type: kind}), kind)
	}
}

func TestARejectAfterTheListenerHasAcceptedIsAReset(t *testing.T) {
	fx := newFixture(t, fake.Options{})
	c, _ := fx.connect(fx.listen(transport.ListenConfig{}), Route{})
	deliver(c.ep, provider.Event{Type: verbs.EventRejected}, true)
	assert.Equal(t, syscall.ECONNRESET, c.err())
}
