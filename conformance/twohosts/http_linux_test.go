package twohosts

import (
	"bufio"
	"bytes"
	"io"
	"net/http"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/sdp"
)

var httpAnywhere = ListenOrder{Network: "tcp", Address: ":0", HTTP: true}

// spawnUnprivileged starts a server and a client with an ordinary login's rights.
func (p *pair) spawnUnprivileged(t *testing.T) (server, client *process) {
	server, client = p.a.spawn(t, "unprivileged"), p.b.spawn(t, "unprivileged")
	for _, agent := range []*process{server, client} {
		id := call[Identity](t, agent, "Identify", struct{}{})
		require.NotZero(t, id.UID)
		require.Equal(t, uint64(8*mib), id.Memlock)
	}
	return server, client
}

func (p *process) postOverRDMA(t *testing.T, order PostOrder) {
	t.Helper()
	got := call[Posted](t, p, "Post", order)
	require.Equal(t, Posted{got.Span, "rdma", "rdma", order.Up, order.Down}, got)
	t.Logf("%s: %d MiB up and %d MiB down in %v", order.Address, order.Up/mib, order.Down/mib, got.took())
}

func (p *pair) testHTTP(t *testing.T) {
	server, client := p.spawnUnprivileged(t)
	l := server.listen(t, httpAnywhere)
	for _, host := range []netip.Addr{a4, a6} {
		client.meet(t, server, host)
		client.postOverRDMA(t, PostOrder{Address: l.at(host), Up: 10 * mib, Down: 100 * mib})
	}

	// The processes live on, since their exit would free whatever they had leaked.
	last := server.listenAnywhere(t)
	open := client.connect(t, last, a6, sdp.RDMA)
	for _, g := range []*guest{p.a, p.b} {
		g.requireNoRNR(t)
		require.Positive(t, g.resources(t, "qp"), "an open connection must show")
		require.Positive(t, g.resources(t, "cm_id"), "an open connection must show")
	}
	open.close(t)
	last.close(t)
	l.close(t)
	for _, g := range []*guest{p.a, p.b} {
		await(t, "no queue pair or id is left", func() bool { return g.resources(t, "qp")+g.resources(t, "cm_id") == 0 })
	}
}

func (p *pair) testCurl(t *testing.T) {
	l := p.a.spawn(t).listen(t, httpAnywhere)
	for _, host := range []netip.Addr{a4, a6} {
		out := p.b.run(t, "curl --disable --silent --show-error --globoff --include http://"+l.at(host)+"/100000")
		response, err := http.ReadResponse(bufio.NewReader(bytes.NewReader(out.Stdout)), nil)
		require.NoError(t, err)
		require.Equal(t, http.StatusOK, response.StatusCode)
		require.Equal(t, "tcp", response.Header.Get("Transport"))
		n, err := io.Copy(new(pattern), response.Body)
		require.NoError(t, err)
		require.Equal(t, int64(100000), n)
	}
}
