package sdp

import (
	"context"
	"encoding/binary"
	"io"
	"net"
	"net/netip"
	"os"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/dns/dnsmessage"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

// eachFixtureAndTCP adds a dial that tries shared memory, and falls back.
func eachFixtureAndTCP(t *testing.T, test func(t *testing.T, fx *fixture, ln *Listener)) {
	eachFixture(t, func(t *testing.T, fx *fixture) { test(t, fx, fx.listen(t)) })
	t.Run("tcp", func(t *testing.T) {
		fx := localFixture(TCP)
		ln := fx.listen(t)
		fx.allowed = []Transport{SharedMemory, TCP}
		test(t, fx, ln)
	})
}

// unusedAddr returns host with a port that TCP had free a moment ago.
func unusedAddr(t *testing.T, host string) *net.TCPAddr {
	t.Helper()
	ln, err := net.Listen("tcp", net.JoinHostPort(host, "0"))
	require.NoError(t, err)
	require.NoError(t, ln.Close())
	return ln.Addr().(*net.TCPAddr)
}

func TestLocalAddrIsWhatBothEndsSee(t *testing.T) {
	eachFixtureAndTCP(t, func(t *testing.T, fx *fixture, ln *Listener) {
		// Where there is a choice, source is not what the route would give.
		routed, source := fx.host, fx.host
		if fx.client.fake != nil {
			routed, source = clientAddr.String(), "127.200.0.1"
			fx.client.fake.AddDevice("fake1", netip.MustParseAddr(source))
		} else if fx.host == "127.0.0.1" {
			source = "127.0.0.9"
		}
		from := func(local *net.TCPAddr) *net.TCPAddr {
			d := fx.dialer()
			d.LocalAddr = local
			c, err := d.Dial("tcp", ln.Addr().String())
			own(t, c, err, fx.want)
			s, err := ln.Accept()
			transfer(t, c, own(t, s, err, fx.want), 100)
			require.Equal(t, c.LocalAddr().String(), s.RemoteAddr().String())
			return c.LocalAddr().(*net.TCPAddr)
		}

		got := from(&net.TCPAddr{IP: net.ParseIP(source)})
		assert.Equal(t, source, got.IP.String())
		assert.NotZero(t, got.Port)

		whole := unusedAddr(t, source)
		assert.Equal(t, whole.String(), from(whole).String())

		port := unusedAddr(t, "").Port
		assert.Equal(t, net.JoinHostPort(routed, strconv.Itoa(port)), from(&net.TCPAddr{Port: port}).String())
	})
}

func TestABadLocalAddrFailsAsInPackageNet(t *testing.T) {
	fx := localFixture(SharedMemory)
	fx.allowed = nil
	ln := fx.listen(t)
	for name, local := range map[string]net.Addr{
		"not TCP":        &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1)},
		"other family":   &net.TCPAddr{IP: net.IPv6loopback},
		"another host's": &net.TCPAddr{IP: net.IPv4(203, 0, 113, 1)},
	} {
		_, want := (&net.Dialer{LocalAddr: local}).Dial("tcp", ln.Addr().String())
		require.Error(t, want, name)
		_, got := (&Dialer{LocalAddr: local}).Dial("tcp", ln.Addr().String())
		assert.EqualError(t, got, want.Error(), name)
	}
	requireNoArrival(t, ln)
}

func TestAPastDeadlineStopsEveryTransport(t *testing.T) {
	eachFixtureAndTCP(t, func(t *testing.T, fx *fixture, ln *Listener) {
		d := fx.dialer()
		d.Deadline = time.Now().Add(-time.Second)
		_, want := (&net.Dialer{Deadline: d.Deadline}).Dial("tcp", ln.Addr().String())
		require.Error(t, want)
		for _, d.Timeout = range []time.Duration{0, time.Hour} {
			_, err := d.Dial("tcp", ln.Addr().String())
			require.EqualError(t, err, want.Error())
			assert.True(t, os.IsTimeout(err))
		}
		requireNoArrival(t, ln)

		d.Deadline = time.Now().Add(testkit.Timeout)
		c, err := d.Dial("tcp", ln.Addr().String())
		own(t, c, err, fx.want)
	})
}

func TestTheSoonerOfDeadlineAndTimeoutEndsADial(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA)
	ln := fx.listen(t)
	fx.server.fake.LinkDown()
	defer fx.server.fake.LinkUp()
	const soon = 50 * time.Millisecond
	for _, c := range []struct{ deadline, timeout time.Duration }{{soon, 0}, {soon, time.Hour}, {time.Hour, soon}} {
		ctx, cancel := context.WithTimeout(t.Context(), testkit.Timeout)
		defer cancel()
		start, d := time.Now(), fx.dialer()
		d.Deadline, d.Timeout = start.Add(c.deadline), c.timeout
		_, err := d.DialContext(ctx, "tcp", ln.Addr().String())
		require.ErrorIs(t, err, context.DeadlineExceeded, "%+v", c)
		require.NoError(t, ctx.Err(), "%+v did not end the dial", c)
		assert.GreaterOrEqual(t, time.Since(start), soon, "%+v", c)
	}
}

// resolverOf returns a resolver that knows one name, and uses no network.
func resolverOf(name string, addr netip.Addr) *net.Resolver {
	answer := func(c net.Conn) {
		defer c.Close()
		var size uint16
		if binary.Read(c, binary.BigEndian, &size) != nil {
			return
		}
		var m dnsmessage.Message
		query := make([]byte, size)
		if _, err := io.ReadFull(c, query); err != nil || m.Unpack(query) != nil {
			return
		}
		m.Response, m.RecursionAvailable = true, true
		switch q := m.Questions[0]; {
		case q.Name.String() != name:
			m.RCode = dnsmessage.RCodeNameError
		case q.Type == dnsmessage.TypeA:
			m.Answers = []dnsmessage.Resource{{
				Header: dnsmessage.ResourceHeader{Name: q.Name, Class: q.Class}, Body: &dnsmessage.AResource{A: addr.As4()},
			}}
		}
		if reply, err := m.Pack(); err == nil {
			_, _ = c.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(reply))), reply...))
		}
	}
	return &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		client, server := net.Pipe()
		go answer(server)
		return client, nil
	}}
}

func TestResolverFindsTheHostForEveryTransport(t *testing.T) {
	eachFixtureAndTCP(t, func(t *testing.T, fx *fixture, ln *Listener) {
		port := strconv.Itoa(ln.Addr().(*net.TCPAddr).Port)
		d := fx.dialer()
		d.Resolver = resolverOf("server.test.", netip.MustParseAddr(fx.host))
		c, err := d.Dial("tcp", "server.test.:"+port)
		assert.Equal(t, ln.Addr().String(), own(t, c, err, fx.want).RemoteAddr().String())

		_, err = d.Dial("tcp", "other.test.:"+port)
		var lookup *net.DNSError
		require.ErrorAs(t, err, &lookup)
		assert.True(t, lookup.IsNotFound, "%v", err)
	})
}

func TestControlContextGetsTheContextAndReplacesControl(t *testing.T) {
	type resultKey struct{}
	eachFixtureAndTCP(t, func(t *testing.T, fx *fixture, ln *Listener) {
		var asked []string
		d := fx.dialer()
		d.Control = func(string, string, syscall.RawConn) error { return syscall.ENOTTY }
		d.ControlContext = func(ctx context.Context, network, address string, _ syscall.RawConn) error {
			asked = append(asked, network+" "+address)
			result, _ := ctx.Value(resultKey{}).(error)
			return result
		}
		forbidden := context.WithValue(t.Context(), resultKey{}, syscall.EACCES)
		_, err := d.DialContext(forbidden, "tcp", ln.Addr().String())
		require.ErrorIs(t, err, syscall.EACCES)
		d.Control = nil
		_, err = d.DialContext(forbidden, "tcp", ln.Addr().String())
		require.ErrorIs(t, err, syscall.EACCES)
		requireNoArrival(t, ln)

		c, err := d.Dial("tcp", ln.Addr().String())
		own(t, c, err, fx.want)
		each := "tcp4 " + ln.Addr().String()
		assert.Equal(t, []string{each, each, each}, asked)
	})
}
