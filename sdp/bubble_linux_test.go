package sdp

import (
	"context"
	"io"
	"net"
	"net/http"
	"os"
	"runtime"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

// These tests use connections in testing/synctest bubbles. Most mistakes there
// show as a fatal error, a deadlock panic or a hang.

// sockets makes listeners and connections, with this package or with package net.
type sockets struct {
	host   string
	want   Transport
	listen func(ctx context.Context, network, address string) (net.Listener, error)
	dial   func(ctx context.Context, network, address string) (net.Conn, error)
}

// eachSockets runs a test with package net, as the control, and on every transport.
func eachSockets(t *testing.T, test func(t *testing.T, s sockets)) {
	t.Run("package net", func(t *testing.T) {
		test(t, sockets{"127.0.0.1", TCP, new(net.ListenConfig).Listen, new(net.Dialer).DialContext})
	})
	onFixture := func(t *testing.T, fx *fixture) {
		test(t, sockets{fx.host, fx.want, fx.listenConfig().Listen, fx.dialer().DialContext})
	}
	t.Run("tcp", func(t *testing.T) { onFixture(t, localFixture(TCP)) })
	eachFastTransport(t, onFixture)
	t.Run("device with companion", func(t *testing.T) { onFixture(t, deviceFixture(t, RDMA, "SDP_TEST_ADDR").withCompanion(t)) })
}

// open and pair leave closing to the caller, who may be in another bubble by then.
func (s sockets) open(t *testing.T) net.Listener {
	return must[net.Listener](t)(s.listen(t.Context(), "tcp", net.JoinHostPort(s.host, "0")))
}

func (s sockets) pair(t *testing.T, ln net.Listener) (client, server net.Conn) {
	client = must[net.Conn](t)(s.dial(t.Context(), "tcp", ln.Addr().String()))
	server = must[net.Conn](t)(ln.Accept())
	require.Equal(t, s.want, TransportOf(client))
	require.Equal(t, s.want, TransportOf(server))
	return client, server
}

func closeAll(t *testing.T, all ...io.Closer) {
	for _, c := range all {
		assert.NoError(t, c.Close())
	}
}

type deadliner interface{ SetDeadline(t time.Time) error }

func TestABubbleCanSleepWithSocketsOpen(t *testing.T) {
	eachSockets(t, func(t *testing.T, s sockets) {
		synctest.Test(t, func(t *testing.T) {
			start, ln := time.Now(), s.open(t)
			time.Sleep(time.Hour)
			client, server := s.pair(t, ln)
			require.NoError(t, client.SetDeadline(time.Now().Add(testkit.Timeout)))
			transfer(t, client, server, 1<<20)
			time.Sleep(time.Hour) // past the deadline and many keepalive periods
			transfer(t, client, server, 10)
			closeAll(t, client, server, ln)
			assert.Equal(t, 2*time.Hour, time.Since(start))
		})
	})
}

func TestSocketsMoveBetweenBubbles(t *testing.T) {
	outside := func(t *testing.T, f func(*testing.T)) { f(t) }
	for name, places := range map[string][4]func(*testing.T, func(*testing.T)){
		"made inside":     {synctest.Test, synctest.Test, outside, outside},
		"made outside":    {outside, outside, synctest.Test, synctest.Test},
		"used in another": {synctest.Test, synctest.Test, synctest.Test, outside},
	} {
		t.Run(name, func(t *testing.T) {
			eachSockets(t, func(t *testing.T, s sockets) {
				var ln net.Listener
				var client, server net.Conn
				resetDeadline := func(t *testing.T, d deadliner) {
					for _, in := range []time.Duration{-1, testkit.Timeout} {
						require.NoError(t, d.SetDeadline(time.Now().Add(in)))
					}
				}
				use := func(t *testing.T) {
					for _, d := range []deadliner{ln.(deadliner), client, server} {
						resetDeadline(t, d)
					}
					keepAlive := client.(interface{ SetKeepAlivePeriod(d time.Duration) error })
					require.NoError(t, keepAlive.SetKeepAlivePeriod(time.Minute))
					transfer(t, client, server, 600<<10)
					transfer(t, server, client, 10)
				}
				places[0](t, func(t *testing.T) { ln = s.open(t); resetDeadline(t, ln.(deadliner)) })
				places[1](t, func(t *testing.T) { client, server = s.pair(t, ln); use(t) })
				places[2](t, use)
				places[3](t, func(t *testing.T) {
					closeAll(t, client)
					_, err := server.Read(make([]byte, 1))
					assert.Equal(t, io.EOF, err)
					closeAll(t, server, ln)
				})
			})
		})
	}
}

func TestSocketsOfABubbleAreCollectedAfterIt(t *testing.T) {
	eachSockets(t, func(t *testing.T, s sockets) {
		var server net.Conn
		var address string
		synctest.Test(t, func(t *testing.T) {
			ln := s.open(t)
			var client net.Conn
			client, server = s.pair(t, ln)
			require.NoError(t, client.SetDeadline(time.Now().Add(testkit.Timeout)))
			address = ln.Addr().String()
		})
		defer closeAll(t, server)
		testkit.Eventually(t, "the client to be closed", func() bool {
			runtime.GC()
			require.NoError(t, server.SetReadDeadline(time.Now().Add(10*time.Millisecond)))
			_, err := server.Read(make([]byte, 1))
			return err == io.EOF //nolint:errorlint // it comes bare
		})
		testkit.Eventually(t, "the listener to be closed", func() bool {
			runtime.GC()
			ln, err := s.listen(t.Context(), "tcp", address)
			return err == nil && ln.Close() == nil
		})
	})
}

func TestDeadlinesInABubblePassOnTheRealClock(t *testing.T) {
	const wait = 10 * time.Millisecond
	eachSockets(t, func(t *testing.T, s sockets) {
		realStart := time.Now()
		synctest.Test(t, func(t *testing.T) {
			start, ln := time.Now(), s.open(t)
			client, server := s.pair(t, ln)
			defer closeAll(t, client, server, ln)

			require.NoError(t, ln.(deadliner).SetDeadline(start.Add(wait)))
			_, err := ln.Accept()
			require.ErrorIs(t, err, os.ErrDeadlineExceeded)
			require.NoError(t, client.SetDeadline(start.Add(wait)))
			_, err = client.Read(make([]byte, 1))
			require.ErrorIs(t, err, os.ErrDeadlineExceeded)
			require.NoError(t, client.SetDeadline(start.Add(wait)))
			for b := make([]byte, 1<<20); ; {
				if _, err = client.Write(b); err != nil {
					break
				}
			}
			require.ErrorIs(t, err, os.ErrDeadlineExceeded)
			assert.Zero(t, time.Since(start), "a blocked call let the bubble's clock move")
		})
		assert.GreaterOrEqual(t, time.Since(realStart), 3*wait)
	})
}

func TestABubbleWaitsForAPeerOutsideIt(t *testing.T) {
	eachSockets(t, func(t *testing.T, s sockets) {
		address, done := make(chan string), make(chan struct{})
		go func() {
			defer close(done)
			to := <-address
			time.Sleep(5 * time.Millisecond)
			if c, err := s.dial(t.Context(), "tcp", to); assert.NoError(t, err) {
				time.Sleep(5 * time.Millisecond)
				assert.NoError(t, c.(interface{ SetLinger(sec int) error }).SetLinger(0))
				closeAll(t, c)
			}
		}()
		synctest.Test(t, func(t *testing.T) {
			var clockMoved atomic.Bool
			defer time.AfterFunc(time.Nanosecond, func() { clockMoved.Store(true) }).Stop()
			ln := s.open(t)
			address <- ln.Addr().String()
			c := must[net.Conn](t)(ln.Accept())
			defer closeAll(t, c, ln)
			assert.Equal(t, s.want, TransportOf(c))
			_, err := c.Read(make([]byte, 1))
			require.ErrorIs(t, err, syscall.ECONNRESET)
			assert.False(t, clockMoved.Load(), "Accept or Read counted as durably blocked")
		})
		<-done
	})
}

func TestHTTPInABubble(t *testing.T) {
	eachSockets(t, func(t *testing.T, s sockets) {
		synctest.Test(t, func(t *testing.T) {
			ln := s.open(t)
			server := &http.Server{
				ReadHeaderTimeout: testkit.Timeout,
				ConnState:         func(c net.Conn, _ http.ConnState) { assert.Equal(t, s.want, TransportOf(c)) },
				Handler:           http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { _, _ = io.WriteString(w, r.URL.Path) }),
			}
			go func() { _ = server.Serve(ln) }()
			defer closeAll(t, server)
			client := &http.Client{Timeout: testkit.Timeout, Transport: &http.Transport{DialContext: s.dial}}
			defer client.CloseIdleConnections()
			for _, path := range []string{"/first", "/second"} {
				reply, err := client.Get("http://" + ln.Addr().String() + path)
				require.NoError(t, err)
				assert.Equal(t, path, string(must[[]byte](t)(io.ReadAll(reply.Body))))
				require.NoError(t, reply.Body.Close())
			}
		})
	})
}

func TestADialInABubbleEndsWithItsContext(t *testing.T) {
	eachFastTransport(t, func(t *testing.T, fx *fixture) {
		ln := fx.fullListener(t)
		synctest.Test(t, func(t *testing.T) {
			start, d := time.Now(), fx.dialer()
			d.Timeout = 20 * time.Millisecond
			_, err := d.Dial("tcp", ln.Addr().String())
			require.ErrorIs(t, err, context.DeadlineExceeded)

			ctx, cancel := context.WithCancel(t.Context())
			d.Timeout = 0
			d.Control = func(string, string, syscall.RawConn) error {
				assert.Equal(t, start, time.Now(), "Control must run in the caller's bubble")
				go cancel()
				return nil
			}
			for range 2 { // while it dials, and then beforehand
				_, err = d.DialContext(ctx, "tcp", ln.Addr().String())
				require.ErrorIs(t, err, context.Canceled)
			}
			assert.Zero(t, time.Since(start))
		})
	})
}
