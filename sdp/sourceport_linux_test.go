package sdp

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/sdp/internal/companion"
	"github.com/sdpnet/sdpnet/sdp/internal/limits"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// The kernel's queue keeps a connection that has been reset, although its port is free again.
func TestAnEarlierConnectionFromThePortIsNoCompanion(t *testing.T) {
	fx := fakeSetup{device: ordinary}.twoHosts(t)
	ln, d := fx.listen(t), fx.dialer()
	d.LocalAddr = unusedAddr(t, clientAddr.String())
	ahead, err := net.Dial("tcp", ln.Addr().String()) // The listener takes one before Accept is called.
	own(t, ahead, err, TCP)
	earlier := must[net.Conn](t)((&net.Dialer{LocalAddr: d.LocalAddr}).Dial("tcp", ln.Addr().String()))
	must[int](t)(earlier.Write([]byte("earlier")))
	companion.Reset(earlier.(*net.TCPConn))

	c, err := d.Dial("tcp", ln.Addr().String())
	own(t, c, err, RDMA)
	must[int](t)(c.Write([]byte("hello")))
	closeAll(t, ahead, c)
	var all []string
	for range 3 {
		s := must[net.Conn](t)(ln.Accept())
		defer s.Close()
		got, _ := io.ReadAll(s) // One ends with a reset.
		all = append(all, string(got))
	}
	assert.ElementsMatch(t, []string{"", "earlier", "hello"}, all)
}

// A hookedChannel calls sending before each message that it sends.
type hookedChannel struct {
	transport.Channel
	sending func()
}

func (c hookedChannel) Send(p []byte) error {
	c.sending()
	return c.Channel.Send(p)
}

// Two processes can pick one port, and either may be the one that gets it.
func TestTheFirstOfTwoDialsThatAnnounceOnePortMayGetIt(t *testing.T) {
	fx, _ := shmAndTCP()
	firstExpected, secondExpected, firstDone := make(chan struct{}), make(chan struct{}), make(chan struct{})
	fx.server.gateProofs(0, func(_ context.Context, n int32, c transport.Channel) transport.Channel {
		expected, resume := firstExpected, secondExpected
		if n > 1 {
			expected, resume = secondExpected, firstDone
		}
		return hookedChannel{c, sync.OnceFunc(func() {
			close(expected)
			<-resume
		})}
	})
	ln, d := fx.listen(t), fx.dialer()
	d.Verify, d.LocalAddr = VerifyRequire, unusedAddr(t, "127.0.0.1")
	var second sync.WaitGroup
	defer second.Wait()
	defer close(firstDone)
	second.Go(func() {
		<-firstExpected
		if c, err := d.Dial("tcp", ln.Addr().String()); err == nil {
			_ = c.Close()
		}
	})
	connectBy(t, d, ln, SharedMemory)
}

func TestTheSourcePortKeepsToARangeThatControlHasSet(t *testing.T) {
	fx := fakeSetup{device: ordinary}.twoHosts(t)
	ln, d := fx.listen(t), fx.dialer()
	low, _ := limits.RecentEphemeralPorts()
	high := low + 200
	limit := func(fd int) error {
		return unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_LOCAL_PORT_RANGE, int(int32(uint32(high)<<16|uint32(low))))
	}
	fd := must[int](t)(unix.Socket(unix.AF_INET, unix.SOCK_STREAM, 0))
	defer unix.Close(fd)
	if err := limit(fd); err != nil {
		t.Skip("IP_LOCAL_PORT_RANGE came with Linux 6.3:", err)
	}
	d.Control = func(_, _ string, raw syscall.RawConn) (err error) {
		return errors.Join(raw.Control(func(fd uintptr) { err = limit(int(fd)) }), err)
	}
	for _, d.LocalAddr = range []net.Addr{nil, &net.TCPAddr{IP: clientAddr.AsSlice()}} {
		port := portOf(connectBy(t, d, ln, RDMA).LocalAddr())
		assert.True(t, int(low) <= port && port <= int(high), "port %d", port)
	}
}
