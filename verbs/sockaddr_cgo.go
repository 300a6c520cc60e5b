//go:build linux && cgo

package verbs

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"strconv"

	"golang.org/x/sys/unix"
)

const sockaddrSize = unix.SizeofSockaddrInet6

// encodeSockaddr gives nil for the zero address. The connection manager does not
// unwrap mapped IPv4 addresses, so this does.
func encodeSockaddr(addr netip.AddrPort) ([]byte, error) {
	ip := addr.Addr().Unmap()
	if !ip.IsValid() {
		return nil, nil
	}
	raw := make([]byte, sockaddrSize)
	binary.BigEndian.PutUint16(raw[2:], addr.Port())
	if ip.Is4() {
		binary.NativeEndian.PutUint16(raw, unix.AF_INET)
		copy(raw[4:], ip.AsSlice())
		return raw, nil
	}
	scope, err := scopeOf(ip)
	binary.NativeEndian.PutUint16(raw, unix.AF_INET6)
	copy(raw[8:], ip.AsSlice())
	binary.NativeEndian.PutUint32(raw[24:], scope)
	return raw, err
}

func scopeOf(ip netip.Addr) (uint32, error) {
	zone := ip.Zone()
	if zone == "" {
		if ip.IsLinkLocalUnicast() {
			return 0, fmt.Errorf("a link-local address needs a zone, as in %s%%eth0: %w", ip, unix.EINVAL)
		}
		return 0, nil
	}
	ifi, err := net.InterfaceByName(zone)
	if err == nil {
		return uint32(ifi.Index), nil
	}
	if index, err := strconv.ParseUint(zone, 10, 32); err == nil {
		return uint32(index), nil
	}
	return 0, fmt.Errorf("zone %q: %w", zone, err)
}

func decodeSockaddr(raw []byte) netip.AddrPort {
	port := binary.BigEndian.Uint16(raw[2:])
	switch binary.NativeEndian.Uint16(raw) {
	case unix.AF_INET:
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte(raw[4:])), port)
	case unix.AF_INET6:
		ip := netip.AddrFrom16([16]byte(raw[8:])).Unmap()
		if scope := int(binary.NativeEndian.Uint32(raw[24:])); scope != 0 && ip.IsLinkLocalUnicast() {
			ip = ip.WithZone(strconv.Itoa(scope))
			if ifi, err := net.InterfaceByIndex(scope); err == nil {
				ip = ip.WithZone(ifi.Name)
			}
		}
		return netip.AddrPortFrom(ip, port)
	}
	return netip.AddrPort{}
}
