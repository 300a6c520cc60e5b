package sdp

import (
	"bytes"
	"crypto/tls"
	"encoding/json"
	"net"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

func TestCountersOutliveConnections(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA)
	c, s := fx.pair(t)
	transfer(t, c, s, 300)
	transfer(t, s, c, 20)
	want := TransportStats{Dialed: 1, Open: 1, ConnStats: ConnStats{BytesRead: 20, BytesWritten: 300}}
	assert.Equal(t, want, fx.client.stats().Transports[RDMA])
	assert.Equal(t, RDMA, TransportOf(tls.Client(c, &tls.Config{})))

	require.NoError(t, c.Close())
	want.Open = 0
	assert.Equal(t, want, fx.client.stats().Transports[RDMA])
	assert.Equal(t, want.ConnStats, c.Stats())

	text, err := json.Marshal(fx.client.stats())
	require.NoError(t, err)
	assert.Contains(t, string(text), `"rdma":{"Dialed":1,"Accepted":0,"Open":0,"BytesRead":20,`)
	var back Stats
	require.NoError(t, json.Unmarshal(text, &back))
	assert.Equal(t, want, back.Transports[RDMA])
}

type lockedBuffer struct {
	mu sync.Mutex
	b  bytes.Buffer
}

func (l *lockedBuffer) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.b.Write(p)
}

func (l *lockedBuffer) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.b.String()
}

func TestLoggingIsSilentByDefaultAndRateLimited(t *testing.T) {
	fx := fakeSetup{device: ordinary}.twoHosts(t)
	var out lockedBuffer
	fx.client.log.out = &out
	plain, err := net.Listen("tcp", fx.host+":0")
	require.NoError(t, err)
	defer plain.Close()

	t.Setenv("SDP_LOG", "")
	fx.connect(t, plain, TCP)
	assert.Empty(t, out.String())

	t.Setenv("SDP_LOG", "Info")
	dials := 0
	testkit.Eventually(t, "records to be suppressed", func() bool {
		c, s := fx.connect(t, plain, TCP)
		_, _, dials = c.Close(), s.Close(), dials+1
		return strings.Contains(out.String(), "suppressed=")
	})
	assert.Less(t, strings.Count(out.String(), "\n"), dials)
	assert.Contains(t, out.String(), `level=INFO msg="sdp: fell back to TCP" peer=`+plain.Addr().String()+" reason=no-listener")

	t.Setenv("SDP_LOG", "warn")
	fx.allowed = []Transport{RDMA} // With tcp allowed, the connection would outlive its device.
	c, _ := fx.connect(t, fx.listen(t), RDMA)
	fx.client.fake.RemoveDevice("fake0")
	_, err = c.Read(make([]byte, 1))
	require.Error(t, err)
	assert.Regexp(t, `level=WARN msg="sdp: connection failed" .*fake0 was removed`, out.String())
}
