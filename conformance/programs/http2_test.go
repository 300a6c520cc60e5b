package programs

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"io"
	"net"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp"
)

// tlsConfigs returns a new certificate for the network's host, and trust in it.
func (n *network) tlsConfigs() (server, client *tls.Config) {
	public, private, err := ed25519.GenerateKey(nil)
	require.NoError(n.t, err)
	template := &x509.Certificate{
		IPAddresses: []net.IP{net.ParseIP(n.host)},
		NotBefore:   time.Now().Add(-time.Hour),
		NotAfter:    time.Now().Add(time.Hour),
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	require.NoError(n.t, err)
	cert, err := x509.ParseCertificate(der)
	require.NoError(n.t, err)
	roots := x509.NewCertPool()
	roots.AddCert(cert)
	return &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: private}}},
		&tls.Config{RootCAs: roots}
}

// serveHTTP2 returns a server's URL and a client, which speak HTTP/2 alone.
func (n *network) serveHTTP2(h http.HandlerFunc) (string, *http.Transport) {
	var only http.Protocols
	only.SetHTTP2(true)
	server, client := n.tlsConfigs()
	addr := n.serve(&http.Server{
		Protocols: &only, TLSConfig: server, ReadHeaderTimeout: testkit.Timeout,
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			assert.Equal(n.t, "HTTP/2.0", r.Proto)
			h(w, r)
		}),
		ConnContext: func(ctx context.Context, c net.Conn) context.Context {
			assert.IsType(n.t, &tls.Conn{}, c)
			assert.Equal(n.t, n.transport, sdp.TransportOf(c))
			return ctx
		},
	})
	tr := n.httpTransport()
	tr.Protocols, tr.TLSClientConfig = &only, client
	return "https://" + addr, tr
}

func TestHTTP2Multiplexing(t *testing.T) {
	onEveryTransport(t, func(t *testing.T, n *network) {
		url, tr := n.serveHTTP2(echoBody)
		n.fetch(tr, url, nil, nil)
		concurrently(16, func(i int) {
			p := testkit.Pattern(i, bulk()/8+i)
			n.fetch(tr, url, p, p)
		})
		assert.EqualValues(t, 1, n.dialled.Load(), "connections")
	})
}

func TestHTTP2FullDuplex(t *testing.T) {
	onEveryTransport(t, func(t *testing.T, n *network) {
		url, tr := n.serveHTTP2(func(w http.ResponseWriter, r *http.Request) {
			assert.NoError(t, http.NewResponseController(w).Flush())
			_, err := io.Copy(w, r.Body)
			assert.NoError(t, err)
		})
		pr, pw := io.Pipe()
		resp, err := request(n.ctx, tr, http.MethodPost, url, pr)
		require.NoError(t, err)
		defer resp.Body.Close()
		assertEchoes(t, pw, pw.Close, resp.Body, testkit.Pattern(0, bulk()))
	})
}

func TestHTTP2Cancellation(t *testing.T) {
	onEveryTransport(t, func(t *testing.T, n *network) {
		h, cancelled := n.hangingHandler()
		url, tr := n.serveHTTP2(h)
		n.assertCancels(tr, url, cancelled)
		assert.EqualValues(t, 1, n.dialled.Load(), "connections")
	})
}
