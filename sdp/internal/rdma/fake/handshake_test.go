package fake

import (
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/verbs"
)

func TestBind(t *testing.T) {
	for _, c := range []struct {
		first, second string
		v6only        bool
		want          error
	}{
		{"127.0.0.2:1", "127.0.0.2:1", false, syscall.EADDRINUSE},
		{"0.0.0.0:1", "127.0.0.2:1", false, syscall.EADDRINUSE},
		{"127.0.0.2:1", "[::]:1", false, syscall.EADDRINUSE},
		{"127.0.0.1:1", "127.0.0.2:1", false, syscall.EADDRINUSE},
		{"0.0.0.0:1", "[::]:1", true, nil},
		{"0.0.0.0:1", "[2001:db8::2]:1", false, nil},
		{"0.0.0.0:0", "0.0.0.0:0", false, nil},
		{"0.0.0.0:1", "127.0.0.3:2", false, syscall.EADDRNOTAVAIL},
		{"0.0.0.0:1", "[fe80::1]:2", false, syscall.EINVAL},
	} {
		run(t, c.first+" "+c.second, Options{}, func(r *fixture) {
			require.NotZero(r, r.a.listen(c.first, c.v6only).LocalAddr().Port())
			require.ErrorIs(r, must(r.a.cm.NewID()).Bind(at(c.second), c.v6only), c.want)
		})
	}
}

func TestWhichListenerGetsTheRequest(t *testing.T) {
	for _, c := range []struct {
		listen, dial    string
		v6only, answers bool
	}{
		{"[::]:1", "127.0.0.3:1", false, true},
		{"[::]:1", "127.0.0.3:1", true, false},
		{"[::]:1", "[2001:db8::3]:1", true, true},
		{"0.0.0.0:1", "[2001:db8::3]:1", false, false},
		{"127.0.0.1:1", "127.0.0.3:1", false, true},
		{"127.0.0.3:1", "127.0.0.4:1", false, false},
		{"0.0.0.0:1", "127.0.0.4:1", false, true},
	} {
		run(t, c.listen+" "+c.dial, Options{}, func(r *fixture) {
			r.b.host.AddDevice("fake1", ip("127.0.0.4"))
			l := r.b.listen(c.listen, c.v6only)
			r.a.dial(at(c.dial), "")
			if c.answers {
				require.Equal(r, l, r.b.takeRequest().Listener)
			} else {
				r.a.expect(verbs.EventRejected, 8)
			}
		})
	}
}

func TestHandshakeOnRoCEAndIWARP(t *testing.T) {
	for _, o := range []Options{{}, {IWARP: true}} {
		status := func(roce int, iwarp syscall.Errno) int {
			if o.IWARP {
				return -int(iwarp)
			}
			return roce
		}
		padded := func(s string, room int) []byte {
			if o.IWARP {
				room = len(s)
			}
			return append([]byte(s), make([]byte, room-len(s))...)
		}
		run(t, "private data", o, func(r *fixture) {
			r.a.dial(service, "hello")
			require.Equal(r, padded("hello", 56), r.b.takeRequest().PrivateData)
			require.NoError(r, r.b.id.Reject([]byte("no")))
			require.Equal(r, padded("no", 148), r.a.expect(verbs.EventRejected, status(28, syscall.ECONNREFUSED)).PrivateData)
			r.accept(verbs.ConnParams{PrivateData: []byte("yes")})
			require.Equal(r, padded("yes", 196), r.a.expect(verbs.EventEstablished, 0).PrivateData)
		})
		run(t, "the listener closes", o, func(r *fixture) {
			r.a.dial(service, "")
			require.NoError(r, r.listener.Close())
			r.b.expectNoEvent()
			r.a.expect(verbs.EventRejected, status(28, syscall.ECONNRESET))
			r.a.dial(service, "")
			r.a.expect(verbs.EventRejected, status(8, syscall.ECONNREFUSED))
		})
		run(t, "the dialler goes before Accept", o, func(r *fixture) {
			r.a.dial(service, "")
			r.a.drop()
			r.b.takeRequest()
			r.b.expectNoEvent()
			require.ErrorIs(r, r.b.id.Accept(verbs.ConnParams{}), syscall.EINVAL)
			require.Empty(r, r.net.Violations())
		})
		run(t, "the dialler goes after Accept", o, func(r *fixture) {
			r.accept(verbs.ConnParams{})
			r.a.drop()
			r.a.expectNoEvent()
			r.b.expect(verbs.EventRejected, status(28, syscall.ECONNRESET))
		})
		run(t, "the acceptor goes after Accept", o, func(r *fixture) {
			r.accept(verbs.ConnParams{})
			r.b.drop()
			r.a.expect(verbs.EventRejected, status(28, syscall.ECONNRESET))
		})
		run(t, "backlog", o, func(r *fixture) {
			r.a.dial(service, "")
			r.a.dial(service, "")
			r.b.takeRequest()
			if o.IWARP {
				r.a.expect(verbs.EventRejected, -int(syscall.ECONNREFUSED))
			} else {
				r.b.expectNoEvent()
				r.b.takeRequest()
			}
		})
	}
}

func TestHandshake(t *testing.T) {
	run(t, "no answer", Options{}, func(r *fixture) {
		start := time.Now()
		r.a.dial(at("127.0.0.9:80"), "")
		r.a.expect(verbs.EventUnreachable, -int(syscall.ETIMEDOUT))
		require.Equal(r, 78*time.Second, time.Since(start))
	})
	run(t, "a link that comes back", Options{}, func(r *fixture) {
		r.a.host.LinkDown()
		r.a.dial(service, "")
		sleep()
		r.b.expectNoEvent()
		r.a.host.LinkUp()
		r.b.takeRequest()
	})
	run(t, "no source device", Options{}, func(r *fixture) {
		r.a.host.RemoveDevice("fake0")
		require.NoError(r, must(r.a.cm.NewID()).ResolveAddr(netip.AddrPort{}, service, 0))
		r.a.expect(verbs.EventAddrError, -int(syscall.ENODEV))
	})
	run(t, "no route to loopback", Options{}, func(r *fixture) {
		i := must(r.a.cm.NewID())
		require.NoError(r, i.ResolveAddr(netip.AddrPort{}, at("127.0.0.1:80"), 0))
		require.ErrorIs(r, i.ResolveRoute(0), syscall.ENODEV)
	})
	run(t, "a host dials itself", Options{}, func(r *fixture) {
		r.b.resolve(service)
		require.NoError(r, r.b.id.SetAckTimeout(14))
		require.NoError(r, r.b.id.Connect(verbs.ConnParams{Retry: 6}))
		require.Equal(r, service.Addr(), r.b.takeRequest().ID.RemoteAddr().Addr())
		require.Equal(r, DialParams{AckTimeout: 14, Retry: 6}, r.b.host.LastDial())
	})
	run(t, "the acceptor's data waits for the dialler", Options{}, func(r *fixture) {
		r.accept(verbs.ConnParams{})
		r.a.receive(1)
		r.b.send("first")
		r.a.expectCompletions()
		r.a.expect(verbs.EventEstablished, 0)
		r.a.expectMessage("first")
	})
	run(t, "data before Established", Options{LateEstablished: true}, func(r *fixture) {
		r.accept(verbs.ConnParams{})
		r.b.receive(1)
		r.a.expect(verbs.EventEstablished, 0)
		r.a.send("early")
		r.b.expectMessage("early")
		r.b.expectAsync(verbs.AsyncCommEstablished, 7)
		r.b.expectNoEvent()
		start := time.Now()
		require.NoError(r, r.b.id.Notify())
		r.b.expect(verbs.EventEstablished, 0)
		require.Zero(r, time.Since(start))
	})
}
