package shm

import (
	"fmt"
	"net/netip"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/sdp/internal/limits"
)

const (
	// portAttempts is how many ports a dial tries. They are spread at random, so it gives up
	// only when nearly all are taken.
	portAttempts = 128
	// minPorts is the fewest ports to pick from. If the ephemeral range leaves fewer, it is
	// used too. The number is the size of IANA's range of dynamic ports.
	minPorts = 16 << 10
)

// sourcePorts has the unprivileged ports outside the kernel's ephemeral range.
var sourcePorts = sync.OnceValue(func() *limits.PortPicker {
	first, last := limits.EphemeralPorts()
	low := max(int(first), firstUnprivilegedPort)
	size := int(last) - low + 1
	if size < 0 || 1<<16-firstUnprivilegedPort-size < minPorts {
		size = 0
	}
	return limits.NewPortPicker(firstUnprivilegedPort, low, size)
})

// reservePair binds fd to the name of h's addresses, choosing a source port if
// there is none.
func reservePair(fd int, h *hello) error {
	if h.src.Port() != 0 {
		if err := checkPortFree(h.src, h.zone); err != nil {
			return err
		}
	}
	return bindPair(fd, h)
}

func bindPair(fd int, h *hello) error {
	var name [maxName]byte
	chosen := h.src.Port() != 0
	for attempt := 1; ; attempt++ {
		if !chosen {
			h.src = netip.AddrPortFrom(h.src.Addr(), sourcePorts().Pick())
		}
		errno := bind(fd, h.appendDialName(name[:0]))
		if errno == 0 {
			return nil
		}
		if errno != unix.EADDRINUSE || chosen || attempt == portAttempts {
			return fmt.Errorf("reserving a source port: %w", os.NewSyscallError("bind", errno))
		}
		sourcePorts().Skip()
	}
}

// checkPortFree fails if TCP could not dial from src.
func checkPortFree(src netip.AddrPort, zone uint32) error {
	if src.Port() < firstUnprivilegedPort {
		return fmt.Errorf("shared memory can't vouch for the privileged source port %d", src.Port())
	}
	fd, err := unix.Socket(int(family(src.Addr())), unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("socket", err)
	}
	defer closeSocket(fd)
	var sa unix.Sockaddr = &unix.SockaddrInet6{Addr: src.Addr().As16(), Port: int(src.Port()), ZoneId: zone}
	if src.Addr().Is4() {
		sa = &unix.SockaddrInet4{Addr: src.Addr().As4(), Port: int(src.Port())}
	}
	return os.NewSyscallError("bind", unix.Bind(fd, sa))
}
