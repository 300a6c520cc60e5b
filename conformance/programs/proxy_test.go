package programs

import (
	"io"
	"log"
	"net/http"
	"net/http/httputil"
	"net/url"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

// serveProxy puts a reverse proxy in front of h, and returns its address. Both
// hops are on the network's transport.
func (n *network) serveProxy(h http.HandlerFunc) string {
	backend := &url.URL{Scheme: "http", Host: n.serveHTTP(h)}
	proxy := &httputil.ReverseProxy{
		Transport: n.httpTransport(),
		ErrorLog:  log.New(io.Discard, "", 0), // it logs cancellations
		Rewrite: func(r *httputil.ProxyRequest) {
			r.SetURL(backend)
			r.SetXForwarded()
		},
	}
	return n.serveHTTP(func(w http.ResponseWriter, r *http.Request) {
		// The proxy's transport reads a body once more after its last byte. By then the answer may have begun,
		// which would close the body, and the transport would cut the answer short for that error.
		assert.NoError(n.t, http.NewResponseController(w).EnableFullDuplex())
		proxy.ServeHTTP(w, r)
	})
}

func TestReverseProxy(t *testing.T) {
	onEveryTransport(t, func(t *testing.T, n *network) {
		addr := n.serveProxy(func(w http.ResponseWriter, r *http.Request) {
			assert.Equal(t, n.host, r.Header.Get("X-Forwarded-For"))
			echoBody(w, r)
		})
		tr := n.httpTransport()
		concurrently(4, func(i int) {
			for _, size := range []int{0, 100, bulk() / 4} {
				p := testkit.Pattern(i, size)
				n.fetch(tr, "http://"+addr, p, p)
			}
		})
	})
}

func TestReverseProxyCancellation(t *testing.T) {
	onEveryTransport(t, func(_ *testing.T, n *network) {
		h, cancelled := n.hangingHandler()
		addr := n.serveProxy(h)
		n.assertCancels(n.httpTransport(), "http://"+addr, cancelled)
	})
}

// The client's half-close has to cross the proxy for the echo to end.
func TestReverseProxyUpgrade(t *testing.T) {
	onEveryTransport(t, func(_ *testing.T, n *network) {
		n.assertUpgradedEcho(n.serveProxy(n.upgradeToEcho))
	})
}
