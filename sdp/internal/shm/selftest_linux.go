package shm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// A dial waits for no answer, so by the time that a handshake fails it is too late
// for TCP. Sandboxes such as gVisor and seccomp filters make it fail, or break the
// connection later. So a process first makes one connection to itself.

// selfTestTimeout bounds the test's dial, in case a sandbox makes it wait for ever. The dial
// normally doesn't wait at all.
const selfTestTimeout = 5 * time.Second

var kernel struct {
	mu      sync.Mutex
	checked bool
	err     error
}

// checkKernel returns why shared memory can't work here. A shortage is reported
// but not remembered.
func checkKernel() error {
	kernel.mu.Lock()
	defer kernel.mu.Unlock()
	if !kernel.checked {
		if kernel.err = selfTest(); kernel.err != nil {
			kernel.err = fmt.Errorf("shared memory failed its self-test on this kernel or sandbox: %w", kernel.err)
		}
		kernel.checked = !mayPass(kernel.err)
	}
	return kernel.err
}

// mayPass reports whether a self-test that failed with err could succeed later.
func mayPass(err error) bool {
	return isShortage(err) || errors.Is(err, unix.ETOOMANYREFS) || errors.Is(err, unix.EADDRINUSE)
}

func selfTest() error {
	// No real listener has port 0, and the address keeps us apart from other self-tests.
	random := rand.Uint32()
	addr := netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, byte(random >> 16), byte(random >> 8), byte(random) &^ 1}), 0)
	l, err := newListener(transport.ListenConfig{Addr: addr})
	if err != nil {
		return err
	}
	defer l.Close() //nolint:errcheck // only a second Close fails

	ctx, cancel := context.WithTimeout(context.Background(), selfTestTimeout)
	defer cancel()
	d := dial{remote: addr, toSelf: true}
	if err := d.findAdvert(); err != nil {
		return err
	}
	if err := d.chooseSource(); err != nil {
		return err
	}
	if err := d.openSocket(ctx); err != nil {
		return err
	}
	s, err := d.finish(ctx)
	if err != nil {
		return err
	}
	defer s.Close()
	accepted, err := l.tryAccept()
	if accepted == nil {
		return cmp.Or(err, l.lastFailure, errors.New("the listener never saw the hello"))
	}
	defer accepted.Close()
	dialled := s.(*conn)
	return cmp.Or(testMemory(dialled, accepted), testSocket(dialled.fd, accepted.fd))
}

// testMemory checks that the overflow is shared, and that its memory can be freed.
func testMemory(a, b *conn) error {
	if err := cmp.Or(a.out.overflow.mapIn(), b.in.overflow.mapIn()); err != nil {
		return err
	}
	// Whatever the size of a page, the middle of this lies in a whole one.
	const size = 128 << 10
	written, read := a.out.overflow.blocks()[:size], b.in.overflow.blocks()[size/2:][:1]
	if err := populate(written[size/2:][:1]); err != nil {
		return err
	}
	if written[size/2] = 1; read[0] != 1 {
		return errors.New("mremap does not share the memory")
	}
	return punch(written)
}

// testSocket checks that wake-ups arrive and can be read, and that a peer's death shows.
func testSocket(a, b int) error {
	switch {
	case !nothingUnread(b) || sendDoorbell(a) != 0 || nothingUnread(b) || !discardDoorbells(b) || !nothingUnread(b):
		return errors.New("wake-ups do not cross a Unix socket")
	case hungUp(b):
		return errors.New("ppoll reports the end of a Unix socket that is open")
	}
	if shutdown(a); !hungUp(b) {
		return errors.New("ppoll does not report the end of a Unix socket")
	}
	return nil
}
