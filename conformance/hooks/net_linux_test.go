package hooks

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http/httptrace"
	"net/netip"
	"os"
	"runtime"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/netutil"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp"
)

func exchange(t *testing.T, client, server tcpLike) {
	t.Helper()
	assert.Equal(t, client.LocalAddr().String(), server.RemoteAddr().String())
	sent := sendPattern(t, client, 1000)
	expectPattern(t, server, 1000)()
	sent()
}

func TestEveryDialAndListen(t *testing.T) {
	w, ctx := throughNet(), context.Background()
	listens := map[string]func() (net.Listener, error){
		"Listen":       func() (net.Listener, error) { return net.Listen("tcp4", anyPort()) },
		"ListenTCP":    func() (net.Listener, error) { return net.ListenTCP("tcp", &net.TCPAddr{IP: net.ParseIP(host)}) },
		"ListenConfig": func() (net.Listener, error) { return new(net.ListenConfig).Listen(ctx, "tcp", anyPort()) },
		"FileListener": func() (net.Listener, error) {
			predecessor := plainTCP().listener(t)
			defer predecessor.Close()
			f, err := predecessor.(*sdp.Listener).File()
			require.NoError(t, err)
			defer f.Close()
			return net.FileListener(f)
		},
	}
	dials := map[string]func(a *net.TCPAddr) (net.Conn, error){
		"Dial":        func(a *net.TCPAddr) (net.Conn, error) { return net.Dial("tcp", a.String()) },
		"DialTimeout": func(a *net.TCPAddr) (net.Conn, error) { return net.DialTimeout("tcp4", a.String(), testkit.Timeout) },
		"DialTCP":     func(a *net.TCPAddr) (net.Conn, error) { return net.DialTCP("tcp", &net.TCPAddr{IP: a.IP}, a) },
		"Dialer.DialTCP": func(a *net.TCPAddr) (net.Conn, error) {
			return new(net.Dialer).DialTCP(ctx, "tcp", netip.AddrPort{}, a.AddrPort())
		},
	}
	for listenName, listen := range listens {
		for dialName, dial := range dials {
			t.Run(listenName+" "+dialName, func(t *testing.T) {
				ln, err := listen()
				require.NoError(t, err)
				defer ln.Close()
				c, err := dial(ln.Addr().(*net.TCPAddr))
				client := w.own(t, c, err)
				require.IsType(t, &net.TCPConn{}, c)
				accepted, err := ln.(*net.TCPListener).AcceptTCP()
				exchange(t, client, w.own(t, accepted, err))
			})
		}
	}
}

func TestTraceAndControlAreCalledOnce(t *testing.T) {
	w := throughNet()
	ln := w.listener(t)
	var events []string
	note := func(event ...any) { events = append(events, fmt.Sprintln(event...)) }
	ctx := httptrace.WithClientTrace(context.Background(), &httptrace.ClientTrace{
		ConnectStart: func(network, address string) { note("start", network, address) },
		ConnectDone:  func(network, address string, err error) { note("done", network, address, err) },
	})
	d := net.Dialer{Control: func(network, address string, _ syscall.RawConn) error {
		note("control", network, address)
		return nil
	}}
	address := ln.Addr().String()
	c, err := d.DialContext(ctx, "tcp", address)
	exchange(t, w.own(t, c, err), w.accept(t, ln))
	assert.Equal(t, []string{"start tcp " + address + "\n", "control tcp4 " + address + "\n", "done tcp " + address + " <nil>\n"}, events)
}

func TestErrorsAreNetsOwn(t *testing.T) {
	ln := throughNet().listener(t)
	address := ln.Addr().String()
	_, err := net.Listen("tcp", address)
	assert.EqualError(t, err, "listen tcp "+address+": bind: address already in use")

	forbidden := &net.OpError{Op: "policy", Err: os.ErrPermission}
	d := net.Dialer{Control: func(string, string, syscall.RawConn) error { return forbidden }}
	_, err = d.Dial("tcp", address)
	assert.Same(t, forbidden, errors.Unwrap(err))

	ctx, cancel := context.WithCancel(context.Background())
	d.Control = func(string, string, syscall.RawConn) error { cancel(); return nil }
	_, err = d.DialContext(ctx, "tcp", address)
	assert.EqualError(t, err, "dial tcp "+address+": operation was canceled")

	_, err = net.DialTCP("tcp", nil, &net.TCPAddr{IP: net.ParseIP(host), Port: 1<<16 + ln.Addr().(*net.TCPAddr).Port})
	assert.ErrorIs(t, err, syscall.EINVAL)

	require.NoError(t, ln.Close())
	_, err = net.Dial("tcp", address)
	assert.EqualError(t, err, "dial tcp "+address+": connect: connection refused")
	_, err = ln.Accept()
	assert.EqualError(t, err, "accept tcp "+address+": use of closed network connection")
}

// counted returns how many connections the process dials and accepts on a transport during f.
func counted(transport sdp.Transport, f func()) [2]uint64 {
	before := sdp.ReadStats().Transports[transport]
	f()
	after := sdp.ReadStats().Transports[transport]
	return [2]uint64{after.Dialed - before.Dialed, after.Accepted - before.Accepted}
}

func TestEachConnectionIsCountedOnce(t *testing.T) {
	for _, w := range []way{byHand(), plainTCP()} {
		assert.Equal(t, [2]uint64{1, 1}, counted(w.want, func() {
			client, _ := w.pair(t)
			_, isOurs := client.(*sdp.Conn)
			assert.Equal(t, w.want != sdp.TCP, isOurs)
		}))
	}
	var want [2]uint64
	if hooked {
		want = [2]uint64{1, 1}
	}
	w := throughNet()
	assert.Equal(t, want, counted(w.want, func() { w.pair(t) }))
	t.Setenv("SDP_TRANSPORTS", "tcp")
	w.want = sdp.TCP
	assert.Equal(t, want, counted(w.want, func() { w.pair(t) }))
}

func TestTCPAloneIsAPlainBuild(t *testing.T) {
	t.Setenv("SDP_TRANSPORTS", "tcp")
	w := throughNet()
	w.want = sdp.TCP
	ln := w.listener(t)
	client, server := w.connect(t, ln)
	f, err := server.(*net.TCPConn).File()
	require.NoError(t, err)
	defer f.Close()
	taken, err := net.FileConn(f)
	exchange(t, client, w.own(t, taken, err))

	// A dialler that could use another transport finds none.
	t.Setenv("SDP_TRANSPORTS", "")
	way{dial: sdp.DialContext, want: sdp.TCP}.connect(t, ln)
}

func TestSettingsApply(t *testing.T) {
	if !hooked {
		t.Skip("plain package net has no settings")
	}
	plain := plainTCP().listener(t)
	t.Setenv("SDP_TRANSPORTS", fast.String())
	_, err := net.Dial("tcp", plain.Addr().String())
	require.ErrorIs(t, err, syscall.ECONNREFUSED)

	t.Setenv("SDP_SPIN", "fast")
	_, err = net.Dial("tcp", plain.Addr().String())
	require.ErrorContains(t, err, `SDP_SPIN="fast" is not valid`)
	_, err = net.Listen("tcp", anyPort())
	require.ErrorContains(t, err, `SDP_SPIN="fast" is not valid`)
}

func TestRulesApply(t *testing.T) {
	if !hooked {
		t.Skip("plain package net has no rules")
	}
	w, tcp := throughNet(), throughNet()
	tcp.want = sdp.TCP
	ln, plain := w.listener(t), plainTCP().listener(t)
	transports := fast.String() + ",tcp"
	t.Setenv("SDP_TRANSPORTS", "tcp")
	t.Setenv("SDP_RULES", "any "+host+" "+transports)
	w.pair(t)

	t.Setenv("SDP_TRANSPORTS", transports)
	t.Setenv("SDP_RULES", "dial "+ln.Addr().String()+" tcp; dial "+plain.Addr().String()+" "+fast.String())
	tcp.connect(t, ln)
	w.pair(t)
	_, err := net.Dial("tcp", plain.Addr().String())
	require.ErrorIs(t, err, syscall.ECONNREFUSED)
	require.ErrorContains(t, err, "SDP_RULES rule 2")

	t.Setenv("SDP_RULES", "listen "+host+" tcp")
	ln = tcp.listener(t)
	tcp.connect(t, ln)
	f, err := ln.(*net.TCPListener).File()
	require.NoError(t, err)
	successor, err := net.FileListener(f)
	require.NoError(t, errors.Join(err, f.Close(), ln.Close()))
	defer successor.Close()
	tcp.connect(t, successor)
}

func TestFileOfAConnection(t *testing.T) {
	w := throughNet()
	client, server := w.pair(t)
	f, err := server.(*net.TCPConn).File()
	if hooked {
		require.ErrorIs(t, err, errors.ErrUnsupported)
		require.ErrorContains(t, err, "SDP_TRANSPORTS=tcp")
	} else {
		require.NoError(t, errors.Join(err, f.Close()))
	}
	exchange(t, client, server)
	require.NoError(t, server.Close())
	_, err = server.(*net.TCPConn).File()
	require.ErrorIs(t, err, net.ErrClosed)
}

func TestAListenerPassesToItsSuccessor(t *testing.T) {
	w := throughNet()
	old := w.listener(t).(*net.TCPListener)
	f, err := old.File()
	require.NoError(t, err)
	require.NoError(t, old.Close())
	successor, err := net.FileListener(f)
	require.NoError(t, errors.Join(err, f.Close()))
	defer successor.Close()
	testkit.Eventually(t, "the successor to have the transport", func() bool {
		c, err := net.Dial("tcp", old.Addr().String())
		require.NoError(t, err)
		defer c.Close()
		accepted, err := successor.Accept()
		require.NoError(t, err)
		defer accepted.Close()
		return sdp.TransportOf(accepted) == w.want
	})
}

func descriptors(t *testing.T) int {
	open, err := os.ReadDir("/proc/self/fd")
	require.NoError(t, err)
	return len(open)
}

func TestWhatIsDroppedIsCollected(t *testing.T) {
	eachWay(t, func(t *testing.T, w way) {
		// The first connection opens what the process keeps for good.
		client, server := w.pair(t)
		exchange(t, client, server)
		before := descriptors(t)

		ln, err := w.listen("tcp", anyPort())
		require.NoError(t, err)
		dropped, err := w.dial(context.Background(), "tcp", ln.Addr().String())
		require.NoError(t, err)
		peer := w.accept(t, ln)
		expectIdle(t, dropped.(syscall.Conn), syscall.Read)
		require.NoError(t, rawOf(t, dropped.(syscall.Conn)).Control(func(uintptr) {}))
		testkit.Eventually(t, "the dropped connection to close", func() bool {
			runtime.GC()
			return checkIdle(t, peer, peek) == "EOF"
		})
		require.NoError(t, peer.Close())
		testkit.Eventually(t, "all descriptors to close", func() bool {
			runtime.GC()
			return descriptors(t) <= before
		})
	})
}

func TestARawConnKeepsItsListener(t *testing.T) {
	eachWay(t, func(t *testing.T, w way) {
		ln, err := w.listen("tcp", anyPort())
		require.NoError(t, err)
		address, raw := ln.Addr().String(), rawOf(t, ln.(syscall.Conn))
		free := func(address string) bool {
			runtime.GC()
			ln, err := plainTCP().listen("tcp", address)
			return err == nil && ln.Close() == nil
		}
		// These show when the collector has had time to close it.
		for range 2 {
			dropped, err := w.listen("tcp", anyPort())
			require.NoError(t, err)
			other := dropped.Addr().String()
			testkit.Eventually(t, "a dropped listener to close", func() bool { return free(other) })
		}
		require.NoError(t, raw.Control(func(uintptr) {}))
		testkit.Eventually(t, "the listener to go with its RawConn", func() bool { return free(address) })
	})
}

type (
	embedsInterface struct{ net.Conn }
	embedsDeeply    struct {
		io.Writer
		*embedsInterface
	}
	hidesConn struct{ hidden }
	hidden    interface{ net.Conn }
)

func (embedsDeeply) Write([]byte) (int, error) { return 0, nil }

func TestTransportOfSeesThroughWrappers(t *testing.T) {
	eachWay(t, func(t *testing.T, w way) {
		ln := w.listener(t)
		c, err := w.dial(context.Background(), "tcp", ln.Addr().String())
		client := w.own(t, c, err)
		limited, err := netutil.LimitListener(ln, 1).Accept()
		require.NoError(t, err)
		defer limited.Close()
		for _, wrapper := range []net.Conn{
			limited, tls.Server(limited, &tls.Config{}), embedsInterface{limited}, embedsDeeply{nil, &embedsInterface{client}},
		} {
			assert.Equal(t, w.want, sdp.TransportOf(wrapper), "%T", wrapper)
		}
		loop := &embedsInterface{}
		loop.Conn = loop
		for _, wrapper := range []net.Conn{nil, loop, embedsInterface{}, embedsDeeply{}, (*embedsInterface)(nil), hidesConn{client}} {
			assert.Zero(t, sdp.TransportOf(wrapper), "%T", wrapper)
		}
	})
}

func TestOptionsReachTheConnection(t *testing.T) {
	c, _ := throughNet().pair(t)
	tcp := c.(*net.TCPConn)
	setAll := func() []error {
		return []error{
			tcp.SetKeepAlive(true), tcp.SetKeepAlivePeriod(time.Minute), tcp.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true}),
			tcp.SetLinger(1), tcp.SetNoDelay(false), tcp.SetReadBuffer(1 << 16), tcp.SetWriteBuffer(1 << 16),
		}
	}
	require.NoError(t, errors.Join(setAll()...))
	multipath, err := tcp.MultipathTCP()
	require.NoError(t, err)
	assert.False(t, multipath)
	require.NoError(t, tcp.Close())
	for _, err := range setAll() {
		assert.ErrorIs(t, err, net.ErrClosed)
	}
}

func TestADialThatRunsOutOfTimeHasPackageNetsOwnError(t *testing.T) {
	address := throughNet().listener(t).Addr().String()
	var want, got *net.OpError
	_, err := net.DialTimeout("tcp", address, -1)
	require.ErrorAs(t, err, &want)

	d := net.Dialer{Timeout: 10 * time.Millisecond, ControlContext: func(ctx context.Context, _, _ string, _ syscall.RawConn) error {
		<-ctx.Done()
		return nil
	}}
	_, err = d.Dial("tcp", address)
	require.ErrorAs(t, err, &got)
	assert.Equal(t, fmt.Sprintf("%T", want.Err), fmt.Sprintf("%T", got.Err))
}
