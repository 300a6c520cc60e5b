package programs

import (
	"bufio"
	"bytes"
	"context"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

// serve runs srv until the test ends, and returns its address.
func (n *network) serve(srv *http.Server) string {
	ln := n.listen()
	n.background(func() {
		if srv.TLSConfig != nil {
			assert.ErrorIs(n.t, srv.ServeTLS(ln, "", ""), http.ErrServerClosed)
		} else {
			assert.ErrorIs(n.t, srv.Serve(ln), http.ErrServerClosed)
		}
	})
	n.t.Cleanup(func() { assert.NoError(n.t, srv.Close()) })
	return ln.Addr().String()
}

func (n *network) serveHTTP(h http.HandlerFunc) string {
	return n.serve(&http.Server{Handler: h, ReadHeaderTimeout: testkit.Timeout})
}

func (n *network) httpTransport() *http.Transport {
	tr := &http.Transport{DialContext: n.dial}
	n.t.Cleanup(tr.CloseIdleConnections)
	return tr
}

// request makes one round trip. The caller closes the body.
func request(ctx context.Context, tr http.RoundTripper, method, url string, body io.Reader) (*http.Response, error) {
	req, err := http.NewRequestWithContext(ctx, method, url, body)
	if err != nil {
		return nil, err
	}
	return tr.RoundTrip(req)
}

// fetch posts body, and asserts that the answer is 200 with want.
func (n *network) fetch(tr http.RoundTripper, url string, body, want []byte) {
	n.t.Helper()
	resp, err := request(n.ctx, tr, http.MethodPost, url, bytes.NewReader(body))
	if !assert.NoError(n.t, err) {
		return
	}
	defer resp.Body.Close()
	got, err := io.ReadAll(resp.Body)
	assert.NoError(n.t, err)
	assert.Equal(n.t, http.StatusOK, resp.StatusCode)
	assert.Equal(n.t, digest(want), digest(got))
}

func echoBody(w http.ResponseWriter, r *http.Request) {
	body, err := io.ReadAll(r.Body)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	_, _ = w.Write(body) // the client checks what arrives
}

func TestHTTPKeepAlive(t *testing.T) {
	onEveryTransport(t, func(t *testing.T, n *network) {
		addr := n.serveHTTP(echoBody)
		// One connection, driven by hand: http.Transport drops a good one if its
		// writer is scheduled late.
		c, err := n.dial(n.ctx, "tcp", addr)
		require.NoError(t, err)
		defer c.Close()
		br := bufio.NewReader(c)
		for i, size := range []int{0, 1, 4096, bulk(), 10, 70000, 0} {
			p := testkit.Pattern(i, size)
			req, err := http.NewRequestWithContext(n.ctx, http.MethodPost, "http://"+addr, bytes.NewReader(p))
			require.NoError(t, err)
			require.NoError(t, req.Write(c))
			resp, err := http.ReadResponse(br, req)
			require.NoError(t, err)
			got, err := io.ReadAll(resp.Body)
			require.NoError(t, err)
			require.NoError(t, resp.Body.Close())
			assert.Equal(t, digest(p), digest(got))
		}
	})
}

func TestHTTPConcurrentClients(t *testing.T) {
	onEveryTransport(t, func(_ *testing.T, n *network) {
		url, tr := "http://"+n.serveHTTP(echoBody), n.httpTransport()
		concurrently(8, func(i int) {
			for _, size := range []int{0, 100, bulk() / 8, 5000} {
				p := testkit.Pattern(i, size)
				n.fetch(tr, url, p, p)
			}
		})
	})
}

// The server sends a file through the connection's ReadFrom.
func TestHTTPServeFile(t *testing.T) {
	onEveryTransport(t, func(t *testing.T, n *network) {
		p, name := testkit.Pattern(0, bulk()), filepath.Join(t.TempDir(), "file")
		require.NoError(t, os.WriteFile(name, p, 0o600))
		url := "http://" + n.serveHTTP(func(w http.ResponseWriter, r *http.Request) { http.ServeFile(w, r, name) })
		tr := n.httpTransport()

		req, err := http.NewRequestWithContext(n.ctx, http.MethodGet, url, nil)
		require.NoError(t, err)
		req.Header.Set("Range", "bytes=1000-200999")
		resp, err := tr.RoundTrip(req)
		require.NoError(t, err)
		defer resp.Body.Close()
		got, err := io.ReadAll(resp.Body)
		require.NoError(t, err)
		assert.Equal(t, http.StatusPartialContent, resp.StatusCode)
		assert.Equal(t, digest(p[1000:201000]), digest(got))

		n.fetch(tr, url, nil, p)
	})
}

// upgradeToEcho takes the connection over, and echoes until the client's end of
// stream.
func (n *network) upgradeToEcho(w http.ResponseWriter, _ *http.Request) {
	c, rw, err := http.NewResponseController(w).Hijack()
	if !assert.NoError(n.t, err) {
		return
	}
	defer c.Close()
	_, err = io.WriteString(c, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n")
	assert.NoError(n.t, err)
	_, err = io.Copy(c, rw.Reader)
	assert.NoError(n.t, err)
}

// assertUpgradedEcho is upgradeToEcho's client. It ends with a half-close.
func (n *network) assertUpgradedEcho(addr string) {
	t := n.t
	c, err := n.dial(n.ctx, "tcp", addr)
	require.NoError(t, err)
	defer c.Close()
	_, err = io.WriteString(c, "GET / HTTP/1.1\r\nHost: test\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n")
	require.NoError(t, err)
	br := bufio.NewReader(c)
	resp, err := http.ReadResponse(br, nil)
	require.NoError(t, err)
	defer resp.Body.Close()
	require.Equal(t, http.StatusSwitchingProtocols, resp.StatusCode)
	half, ok := c.(interface{ CloseWrite() error })
	require.True(t, ok, "%T has no CloseWrite", c)
	assertEchoes(t, c, half.CloseWrite, br, testkit.Pattern(0, bulk()))
}

func TestHTTPHijack(t *testing.T) {
	onEveryTransport(t, func(_ *testing.T, n *network) {
		n.assertUpgradedEcho(n.serveHTTP(n.upgradeToEcho))
	})
}

// hangingHandler echoes, except that /hang sends one byte and then waits for its
// request to be cancelled, which it reports.
func (n *network) hangingHandler() (h http.HandlerFunc, cancelled <-chan struct{}) {
	done := make(chan struct{})
	return func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/hang" {
			echoBody(w, r)
			return
		}
		_, _ = w.Write([]byte{1})
		assert.NoError(n.t, http.NewResponseController(w).Flush())
		<-r.Context().Done()
		close(done)
	}, done
}

// assertCancels is hangingHandler's client.
func (n *network) assertCancels(tr http.RoundTripper, url string, cancelled <-chan struct{}) {
	ctx, cancel := context.WithCancel(n.ctx)
	defer cancel()
	resp, err := request(ctx, tr, http.MethodGet, url+"/hang", nil)
	require.NoError(n.t, err)
	defer resp.Body.Close()
	_, err = io.ReadFull(resp.Body, make([]byte, 1))
	require.NoError(n.t, err)

	cancel()
	_, err = io.ReadAll(resp.Body)
	require.ErrorIs(n.t, err, context.Canceled)
	wait(n, cancelled, "the server to see the cancellation")
	n.fetch(tr, url, []byte("next"), []byte("next"))
}

func TestHTTPCancellation(t *testing.T) {
	onEveryTransport(t, func(_ *testing.T, n *network) {
		h, cancelled := n.hangingHandler()
		url := "http://" + n.serveHTTP(h)
		n.assertCancels(n.httpTransport(), url, cancelled)
	})
}

// Shutdown refuses new clients, closes idle ones, and lets a request finish.
func TestHTTPShutdown(t *testing.T) {
	onEveryTransport(t, func(t *testing.T, n *network) {
		p := testkit.Pattern(0, bulk())
		entered, release := make(chan struct{}), make(chan struct{})
		srv := &http.Server{ReadHeaderTimeout: testkit.Timeout, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/slow" {
				close(entered)
				wait(n, release, "the release of the handler")
				_, _ = w.Write(p)
			}
		})}
		addr := n.serve(srv)

		idle, err := n.dial(n.ctx, "tcp", addr)
		require.NoError(t, err)
		defer idle.Close()
		_, err = io.WriteString(idle, "GET / HTTP/1.1\r\nHost: test\r\n\r\n")
		require.NoError(t, err)
		resp, err := http.ReadResponse(bufio.NewReader(idle), nil)
		require.NoError(t, err)
		require.NoError(t, resp.Body.Close())

		tr := n.httpTransport()
		n.background(func() { n.fetch(tr, "http://"+addr+"/slow", nil, p) })
		wait(n, entered, "the request to arrive")
		shutdown := make(chan error, 1)
		go func() { shutdown <- srv.Shutdown(n.ctx) }()

		// The listener is closed before the idle connections are.
		_, err = idle.Read(make([]byte, 1))
		assert.Equal(t, io.EOF, err)
		_, err = n.dial(n.ctx, "tcp", addr)
		var refused *net.OpError
		if assert.ErrorAs(t, err, &refused) && runtime.GOOS != "windows" {
			assert.ErrorIs(t, refused, syscall.ECONNREFUSED)
		}
		assert.Empty(t, shutdown, "Shutdown did not wait for the request")
		close(release)
		assert.NoError(t, wait(n, shutdown, "Shutdown"))
	})
}
