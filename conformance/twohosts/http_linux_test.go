package twohosts

import (
	"bufio"
	"io"
	"net/http"
	"net/netip"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
	"github.com/sdpnet/sdpnet/sdp"
)

func (p *process) listenHTTP(t *testing.T) *listener {
	t.Helper()
	return p.listenWith(t, agent.Listen, anywhere, serveHTTP)
}

// spawnUnprivileged starts a server and a client with an ordinary login's rights.
func (p *pair) spawnUnprivileged(t *testing.T) (server, client *process) {
	server, client = p.a.spawn(t, "unprivileged"), p.b.spawn(t, "unprivileged")
	for _, end := range []*process{server, client} {
		id := identify.Call(t, end, agent.None{})
		require.NotZero(t, id.UID)
		require.Equal(t, uint64(8*mib), id.Memlock)
	}
	return server, client
}

func (p *process) postOverRDMA(t *testing.T, request Post) {
	t.Helper()
	got := post.Start(p, request).Wait(t)
	require.Equal(t, Posted{"rdma", "rdma", request.Up, request.Down}, got.Value)
	t.Logf("%s: %d MiB up and %d MiB down in %v", request.Address, request.Up/mib, request.Down/mib, got.Took())
}

func (p *pair) testHTTP(t *testing.T) {
	up := int64(2 * mib)
	if testkit.Long() {
		up = 10 * mib
	}
	server, client := p.spawnUnprivileged(t)
	l := server.listenHTTP(t)
	for _, host := range []netip.Addr{a4, a6} {
		client.meet(t, server, host)
		client.postOverRDMA(t, Post{Address: l.at(host).Address, Up: up, Down: 10 * up})
	}

	// The processes live on, since their exit would free whatever they had leaked.
	last := server.listen(t, anywhere)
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
		testkit.Eventually(t, "no queue pair or cm_id is left", func() bool { return g.resources(t, "qp")+g.resources(t, "cm_id") == 0 })
	}
}

func (p *pair) testCurl(t *testing.T) {
	l := p.a.spawn(t).listenHTTP(t)
	for _, host := range []netip.Addr{a4, a6} {
		out := p.b.Run(t, "curl --disable --silent --show-error --globoff --include http://"+l.at(host).Address+"/100000")
		response, err := http.ReadResponse(bufio.NewReader(strings.NewReader(out.Value)), nil)
		require.NoError(t, err)
		require.Equal(t, http.StatusOK, response.StatusCode)
		require.Equal(t, "tcp", response.Header.Get("Transport"))
		n, err := io.Copy(new(testkit.Stream), response.Body)
		require.NoError(t, err)
		require.Equal(t, int64(100000), n)
	}
}
