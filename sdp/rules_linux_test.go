package sdp

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func setRules(t *testing.T, format string, args ...any) {
	t.Setenv("SDP_RULES", fmt.Sprintf(format, args...))
}

func TestCodeBeatsARuleWhichBeatsTheVariable(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA).allowing()
	ln, other := fx.listen(t), fx.listen(t)
	t.Setenv("SDP_TRANSPORTS", "tcp")
	setRules(t, "listen * tcp; dial 10.0.0.0/8 shm; dial 127.77.0.0/16:%d rdma; dial *:%[1]d shm", portOf(ln.Addr()))
	fx.connect(t, ln, RDMA)
	fx.connect(t, other, TCP)
	fx.allowing(SharedMemory).connect(t, ln, SharedMemory)

	setRules(t, "dial *:%d default; dial * shm,tcp", portOf(ln.Addr()))
	fx.connect(t, ln, TCP)
	fx.connect(t, other, SharedMemory)
	assert.Empty(t, fx.client.stats().Fallbacks, "TCP by choice is no fallback")
	assert.EqualValues(t, 2, fx.client.stats().Transports[TCP].Dialed)
}

func TestADialUnderARuleWithoutTCPNamesIt(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA).allowing()
	plain := must[net.Listener](t)(net.Listen("tcp", fx.host+":0"))
	defer plain.Close()
	setRules(t, "dial * RDMA")
	_, err := fx.dialer().Dial("tcp", plain.Addr().String())
	require.ErrorIs(t, err, syscall.ECONNREFUSED)
	require.ErrorContains(t, err, "under SDP_RULES rule 1 (dial * rdma)")
}

func TestEachAddressOfANameHasItsOwnRule(t *testing.T) {
	ln := must[net.Listener](t)(Listen("tcp4", ":0"))
	defer ln.Close()
	setRules(t, "dial ::1 rdma; dial 127.0.0.1 tcp; dial * shm")
	for _, delay := range []time.Duration{time.Nanosecond, -1} {
		d := Dialer{FallbackDelay: delay, Resolver: resolverOf("server.test.", netip.MustParseAddr("127.0.0.2"))}
		// The unspecified IPv6 address stands for both loopback addresses.
		for host, want := range map[string]Transport{"[::]": TCP, "": TCP, "[::ffff:127.0.0.1]": TCP, "server.test.": SharedMemory} {
			c, err := d.Dial("tcp", fmt.Sprint(host, ":", portOf(ln.Addr())))
			own(t, c, err, want)
		}
	}
}

func TestControlRunsOnceUnderARule(t *testing.T) {
	ln := localFixture(SharedMemory).allowing().listen(t)
	for _, want := range []Transport{TCP, SharedMemory} {
		setRules(t, "dial * %v,tcp", want)
		calls := 0
		d := Dialer{Control: func(string, string, syscall.RawConn) error { calls++; return nil }}
		c, err := d.Dial("tcp", ln.Addr().String())
		own(t, c, err, want)
		assert.Equal(t, 1, calls)
	}
}

func TestAListenerFollowsTheRuleForItsOwnAddress(t *testing.T) {
	fx := localFixture(SharedMemory).allowing()
	t.Setenv("SDP_TRANSPORTS", "tcp")
	for _, c := range []struct {
		rules, host string
		anyPort     bool
		want        Transport
	}{
		{"listen 127.0.0.0/8:%d shm,tcp", "127.0.0.1", false, SharedMemory},
		{"listen 127.0.0.0/8:%d shm,tcp", "localhost", false, SharedMemory},
		{"listen 127.0.0.0/8:%d shm,tcp", "", false, TCP},
		{"any *:%d shm", "", false, SharedMemory},
		{"dial *:%d shm", "", false, TCP},
		{"listen *:%d tcp; listen * all", "127.0.0.1", false, TCP},
		{"listen *:1-65535 tcp; listen 127.0.0.1 shm,tcp # not %d", "localhost", true, SharedMemory},
	} {
		port := unusedAddr(t, "").Port
		if setRules(t, c.rules, port); c.anyPort {
			port = 0
		}
		ln := must[net.Listener](t)(Listen("tcp4", fmt.Sprint(c.host, ":", port)))
		assert.Equal(t, c.want == SharedMemory, ln.(*Listener).TransportErr(SharedMemory) == nil, "%+v", c)
		client, err := fx.allowing(SharedMemory, TCP).dialer().Dial("tcp", fmt.Sprint("127.0.0.1:", portOf(ln.Addr())))
		own(t, client, err, c.want)
		require.NoError(t, ln.Close())
	}

	setRules(t, "listen * tcp")
	require.EqualError(t, fx.listen(t).TransportErr(SharedMemory), "not allowed, under SDP_RULES rule 1 (listen * tcp)")
	require.NoError(t, fx.allowing(SharedMemory).listen(t).TransportErr(SharedMemory))
	setRules(t, "listen * rdma")
	_, err := Listen("tcp", "127.0.0.1:0")
	require.ErrorContains(t, err, "under SDP_RULES rule 1 (listen * rdma)")
}

func TestFileListenerFollowsTheRules(t *testing.T) {
	plain := must[net.Listener](t)(net.Listen("tcp", "127.0.0.1:0"))
	defer plain.Close()
	f := must[*os.File](t)(plain.(*net.TCPListener).File())
	defer f.Close()
	for _, want := range []Transport{TCP, SharedMemory} {
		setRules(t, "listen 127.0.0.1:%d %v,tcp", portOf(plain.Addr()), want)
		ln := must[net.Listener](t)(FileListener(f))
		localFixture(want).allowing().connect(t, ln, want)
		ln.(*Listener).l.close()
	}
}

func TestTheLogSaysWhichRuleMatched(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA).allowing()
	var server, client lockedBuffer
	fx.server.log.out, fx.client.log.out = &server, &client
	t.Setenv("SDP_LOG", "info")
	setRules(t, "listen * shm,tcp; dial * shm")
	ln := fx.listen(t)
	fx.connect(t, ln, SharedMemory)
	assert.Contains(t, server.String(), `msg="sdp: rule matched" address=`+fx.host+`:0 rule="rule 1 (listen * shm,tcp)"`)
	assert.Contains(t, client.String(), `msg="sdp: rule matched" peer=`+ln.Addr().String()+` rule="rule 2 (dial * shm)"`)
}

func TestAPipeForRulesFailsDialAndListenAtOnce(t *testing.T) {
	pipe := filepath.Join(t.TempDir(), "rules")
	require.NoError(t, syscall.Mkfifo(pipe, 0o600))
	setRules(t, "@%s", pipe)
	_, err := DialContext(context.Background(), "tcp", "127.0.0.1:1")
	require.ErrorContains(t, err, "expected a regular file")
	_, err = Listen("tcp", "127.0.0.1:0")
	require.ErrorContains(t, err, "expected a regular file")
}
