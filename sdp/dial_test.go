package sdp

import (
	"context"
	"fmt"
	"net"
	"path/filepath"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func localTransport() Transport {
	if runtime.GOOS == "linux" {
		return SharedMemory
	}
	return TCP
}

func TestErrorsArePackageNets(t *testing.T) {
	same := func(want, got error) {
		t.Helper()
		require.Error(t, want)
		require.EqualError(t, got, want.Error())
		require.IsType(t, want, got)                                       //nolint:testifylint // the very type matters
		require.IsType(t, want.(*net.OpError).Err, got.(*net.OpError).Err) //nolint:errorlint,testifylint // likewise
	}
	for _, c := range [][2]string{
		{"tcp", ""}, {"tcp", "127.0.0.1"}, {"tcp", "127.0.0.1:99999"}, {"tcp", "127.0.0.1:-1"}, {"tcp", "::1:80"},
		{"tcp", "[::1"}, {"tcp", "127.0.0.1:no-such-service"}, {"tcp4", "[::1]:1"}, {"tcp6", "127.0.0.1:1"},
		{"tcp6", "[::ffff:127.0.0.1]:1"}, {"tcp5", "127.0.0.1:1"}, {"", "127.0.0.1:1"}, {"tcp", "127.0.0.1:1"},
		{"tcp", "127.0.0.1:0"}, {"tcp", "127.0.0.1:"}, {"tcp4", "localhost:1"}, {"tcp", "a..b:1"},
	} {
		_, want := net.Dial(c[0], c[1])
		conn, got := Dial(c[0], c[1])
		assert.True(t, conn == nil) //nolint:testifylint // Nil would pass a nil pointer in an interface
		same(want, got)
	}

	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	_, want := new(net.Dialer).DialContext(ctx, "tcp", "127.0.0.1:1")
	_, got := DialContext(ctx, "tcp", "127.0.0.1:1")
	require.EqualError(t, got, want.Error())
	_, want = net.DialTimeout("tcp", "127.0.0.1:1", -time.Second)
	_, got = DialTimeout("tcp", "127.0.0.1:1", -time.Second)
	require.EqualError(t, got, want.Error())
}

func TestEverySpellingOfThisHost(t *testing.T) {
	ln, err := Listen("tcp", ":0")
	require.NoError(t, err)
	defer ln.Close()
	for _, host := range []string{"", "localhost", "127.0.0.1", "0.0.0.0", "[::]", "[::ffff:127.0.0.1]"} {
		c, err := Dial("tcp", fmt.Sprint(host, ":", ln.Addr().(*net.TCPAddr).Port))
		require.NoError(t, err)
		s, err := ln.Accept()
		require.NoError(t, err)
		assert.Equal(t, localTransport(), TransportOf(c), host)
		assert.Equal(t, c.LocalAddr().String(), s.RemoteAddr().String())
		assert.Equal(t, s.LocalAddr().String(), c.RemoteAddr().String())
		_, _ = c.Close(), s.Close()
	}
}

func TestTheOtherFamilyIsTriedToo(t *testing.T) {
	ln, err := Listen("tcp4", ":0")
	require.NoError(t, err)
	defer ln.Close()
	for _, delay := range []time.Duration{0, -1, time.Hour} {
		d := Dialer{FallbackDelay: delay}
		c, err := d.Dial("tcp", fmt.Sprint("[::]:", ln.Addr().(*net.TCPAddr).Port))
		require.NoError(t, err)
		assert.Equal(t, localTransport(), TransportOf(c))
		assert.Equal(t, "127.0.0.1", c.RemoteAddr().(*net.TCPAddr).IP.String())
		require.NoError(t, c.Close())
	}
}

func TestOtherNetworksGoToPackageNet(t *testing.T) {
	t.Setenv("SDP_TRANSPORTS", "nonsense")
	ln, err := Listen("unix", filepath.Join(t.TempDir(), "s"))
	require.NoError(t, err)
	defer ln.Close()
	assert.IsType(t, &net.UnixListener{}, ln)
	c, err := Dial("unix", ln.Addr().String())
	require.NoError(t, err)
	defer c.Close()
	assert.IsType(t, &net.UnixConn{}, c)
	assert.Equal(t, "unknown", TransportOf(c).String())
}

func TestTheEnvironmentDecidesUnlessCodeDoes(t *testing.T) {
	ln, err := Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer ln.Close()
	t.Setenv("SDP_TRANSPORTS", " TCP ")
	for want, d := range map[Transport]Dialer{TCP: {}, localTransport(): {Transports: []Transport{TCP, SharedMemory}}} {
		c, err := d.Dial("tcp", ln.Addr().String())
		require.NoError(t, err)
		assert.Equal(t, want, TransportOf(c))
		require.NoError(t, c.Close())
	}

	d := Dialer{Transports: []Transport{9}}
	_, err = d.Dial("tcp", ln.Addr().String())
	require.ErrorContains(t, err, "unknown transport 9")

	t.Setenv("SDP_SPIN", "fast")
	_, err = Dial("tcp", ln.Addr().String())
	require.ErrorContains(t, err, `SDP_SPIN="fast" is not valid: it takes`)
	_, err = Listen("tcp", "127.0.0.1:0")
	require.ErrorContains(t, err, `SDP_SPIN="fast" is not valid: it takes`)
}

func TestZeroValuesFailAsPackageNetsDo(t *testing.T) {
	_, want := new(net.TCPConn).Read(nil)
	for _, c := range []*Conn{nil, {}} {
		_, err := c.Read(nil)
		assert.Equal(t, want, err)
		assert.Equal(t, want, c.SetDeadline(time.Time{}))
		assert.Equal(t, want, c.Close())
		assert.Zero(t, TransportOf(c))
	}
	_, err := new(Listener).Accept()
	assert.Equal(t, want, err)
}
