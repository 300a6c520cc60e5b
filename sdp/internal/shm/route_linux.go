package shm

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"strconv"

	"golang.org/x/sys/unix"
)

var (
	errNotLocal = errors.New("not an address of this host")

	loopback4         = netip.AddrFrom4([4]byte{127, 0, 0, 1})
	loopbackBroadcast = netip.AddrFrom4([4]byte{127, 255, 255, 255})
)

// localSource returns the source address that TCP would use to reach dst, or
// errNotLocal. Only the routing table knows both for sure: bind can be made to
// accept any address, and a local route needs no interface address.
func localSource(dst netip.Addr, zone uint32) (netip.Addr, error) {
	if dst.Is4() && dst.IsLoopback() && dst != loopbackBroadcast {
		return loopback4, nil
	}
	fd, err := netlinkSocket(unix.NETLINK_ROUTE, 0)
	if err != nil {
		return netip.Addr{}, fmt.Errorf("looking up the route to %v: %w", dst, err)
	}
	defer closeSocket(fd)
	return routeSource(fd, dst, zone)
}

// routeSource is localSource for a caller that has a netlink socket.
func routeSource(fd int, dst netip.Addr, zone uint32) (netip.Addr, error) {
	request := make([]byte, unix.SizeofRtMsg, 64)
	request[0], request[1] = family(dst), byte(dst.BitLen())
	request = appendAttr(request, unix.RTA_DST, dst.AsSlice())
	if needsZone(dst) {
		request = appendAttr(request, unix.RTA_OIF, binary.NativeEndian.AppendUint32(nil, zone))
	}
	var src netip.Addr
	err := queryOn(fd, unix.RTM_GETROUTE, 0, request, func(route []byte) {
		const typeOffset = 7
		if len(route) < unix.SizeofRtMsg || route[typeOffset] != unix.RTN_LOCAL {
			return
		}
		src = dst
		if preferred, ok := netip.AddrFromSlice(findAttr(route[unix.SizeofRtMsg:], unix.RTA_PREFSRC)); ok {
			src = preferred
		}
	})
	if err != nil && (isShortage(err) || !errors.As(err, new(refusedError))) {
		return src, fmt.Errorf("looking up the route to %v: %w", dst, err)
	}
	if !src.IsValid() {
		return src, errNotLocal
	}
	return src, nil
}

func family(a netip.Addr) byte {
	if a.Is4() {
		return unix.AF_INET
	}
	return unix.AF_INET6
}

// zoneIndex returns the index of the interface that a needs, or 0 if it needs
// none. Any socket will do for fd.
func zoneIndex(fd int, a netip.Addr) (uint32, error) {
	if !needsZone(a.Unmap()) {
		return 0, nil
	}
	if req, err := unix.NewIfreq(a.Zone()); err == nil && unix.IoctlIfreq(fd, unix.SIOCGIFINDEX, req) == nil {
		return req.Uint32(), nil
	}
	if index, err := strconv.ParseUint(a.Zone(), 10, 31); err == nil && index != 0 {
		return uint32(index), nil
	}
	return 0, fmt.Errorf("%v names no interface: %w", a, unix.ENODEV)
}

// withZone gives a its interface's name, if it needs one.
func withZone(fd int, a netip.AddrPort, zone uint32) netip.AddrPort {
	if !needsZone(a.Addr()) {
		return a
	}
	name := strconv.FormatUint(uint64(zone), 10)
	if req, err := unix.NewIfreq(""); err == nil {
		if req.SetUint32(zone); unix.IoctlIfreq(fd, unix.SIOCGIFNAME, req) == nil {
			name = req.Name()
		}
	}
	return netip.AddrPortFrom(a.Addr().WithZone(name), a.Port())
}
