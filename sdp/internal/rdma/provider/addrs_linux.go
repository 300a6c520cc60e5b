package provider

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"os"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

// Addrs makes one request. Package net makes one for each interface, and hides the addresses' flags.
func (systemHost) Addrs() ([]Addr, error) {
	dump, err := syscall.NetlinkRIB(unix.RTM_GETADDR, unix.AF_UNSPEC)
	if err != nil {
		return nil, os.NewSyscallError("netlink", err)
	}
	messages, err := syscall.ParseNetlinkMessage(dump)
	var addrs []Addr
	for _, m := range messages {
		if a, ok := usableAddr(m); ok {
			addrs = append(addrs, a)
		}
	}
	return addrs, os.NewSyscallError("netlink", err)
}

func usableAddr(m syscall.NetlinkMessage) (a Addr, ok bool) {
	var header unix.IfAddrmsg
	if _, err := binary.Decode(m.Data, binary.NativeEndian, &header); err != nil || m.Header.Type != unix.RTM_NEWADDR {
		return a, false
	}
	attrs, _ := syscall.ParseNetlinkRouteAttr(&m)
	for _, attr := range attrs {
		// Where there are both, IFA_ADDRESS is the far end of a point-to-point link.
		if attr.Attr.Type == unix.IFA_LOCAL || attr.Attr.Type == unix.IFA_ADDRESS && !a.IP.IsValid() {
			a.IP, _ = netip.AddrFromSlice(attr.Value)
		}
	}
	if a.Interface = int(header.Index); a.IP.IsLinkLocalUnicast() {
		a.IP = a.IP.WithZone(strconv.Itoa(a.Interface))
	}
	return a, a.IP.IsValid() && header.Flags&unix.IFA_F_TENTATIVE == 0
}

// ReserveTCPPort binds a socket that never listens, so a TCP client is refused.
func (systemHost) ReserveTCPPort(wildcard netip.Addr) (port uint16, release func(), err error) {
	family, addr := unix.AF_INET6, unix.Sockaddr(&unix.SockaddrInet6{})
	if wildcard.Is4() {
		family, addr = unix.AF_INET, &unix.SockaddrInet4{}
	}
	fd, err := unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, nil, os.NewSyscallError("socket", err)
	}
	if family == unix.AF_INET6 {
		err = unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, 0)
	}
	if err = errors.Join(err, unix.Bind(fd, addr)); err == nil {
		addr, err = unix.Getsockname(fd)
	}
	if err != nil {
		_ = unix.Close(fd)
		return 0, nil, os.NewSyscallError("bind", err)
	}
	switch addr := addr.(type) {
	case *unix.SockaddrInet4:
		port = uint16(addr.Port)
	case *unix.SockaddrInet6:
		port = uint16(addr.Port)
	}
	return port, func() { _ = unix.Close(fd) }, nil
}
