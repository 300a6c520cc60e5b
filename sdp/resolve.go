package sdp

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"time"
)

// This file looks a name up and goes through its addresses, as package net does.

// Both values are package net's.
const (
	defaultFallbackDelay = 300 * time.Millisecond
	minAttempt           = 2 * time.Second
)

// matchesFamily reports whether a is of the network's family, and the local address's.
func (d *dialCall) matchesFamily(a netip.Addr) bool {
	if from := d.local.Addr(); from.IsValid() && !from.IsUnspecified() && !a.IsUnspecified() && from.Is4() != a.Is4() {
		return false
	} else if from.Is6() && d.network == "tcp4" {
		return false
	}
	return d.inNetwork(a)
}

func (d *dialCall) inNetwork(a netip.Addr) bool {
	return d.network == "tcp" || a.Unmap().Is4() == (d.network == "tcp4")
}

func (d *dialCall) resolve(ctx context.Context, address string) ([]netip.AddrPort, error) {
	host, service, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	port, err := d.plain.Resolver.LookupPort(ctx, d.network, service)
	if err != nil {
		return nil, err
	}
	var ips []netip.Addr
	switch ip, notLiteral := netip.ParseAddr(host); {
	case host == "" && d.network == "tcp6":
		ips = []netip.Addr{netip.IPv6Unspecified()}
	case host == "":
		ips = []netip.Addr{netip.IPv4Unspecified()}
	case ip == netip.IPv6Unspecified():
		ips = []netip.Addr{netip.IPv6Loopback(), netip.IPv4Unspecified()} // the host may have no IPv6
	case notLiteral == nil:
		ips = []netip.Addr{ip}
	default:
		if ips, err = d.plain.Resolver.LookupNetIP(ctx, "ip"+d.network[len("tcp"):], host); err != nil {
			return nil, err
		}
	}
	var addrs []netip.AddrPort
	for _, ip := range ips {
		if d.matchesFamily(ip.Unmap()) {
			addrs = append(addrs, netip.AddrPortFrom(ip.Unmap(), uint16(port)))
		}
	}
	if len(addrs) == 0 {
		if slices.ContainsFunc(ips, d.inNetwork) {
			host = d.plain.LocalAddr.String() // which is what ruled them out
		}
		return nil, &net.AddrError{Err: "no suitable address found", Addr: host}
	}
	return addrs, nil
}

// dialParallel races the first address's family against the other, which starts
// late (RFC 6555).
func (d *dialCall) dialParallel(ctx context.Context, addrs []netip.AddrPort) (net.Conn, error) {
	is4 := addrs[0].Addr().Is4()
	first := slices.DeleteFunc(slices.Clone(addrs), func(a netip.AddrPort) bool { return a.Addr().Is4() != is4 })
	second := slices.DeleteFunc(slices.Clone(addrs), func(a netip.AddrPort) bool { return a.Addr().Is4() == is4 })
	delay := d.plain.FallbackDelay
	if len(second) == 0 || delay < 0 {
		return d.dialSerial(ctx, addrs)
	}
	if delay == 0 {
		delay = defaultFallbackDelay
	}

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	firstCtx, secondWon := context.WithCancel(ctx)
	defer secondWon()
	firstFailed, secondConn := make(chan struct{}), make(chan net.Conn, 1)
	go func(d dialCall) { // A copy keeps other calls off the heap.
		defer close(secondConn)
		select {
		case <-ctx.Done():
			return
		case <-firstFailed:
		case <-time.After(delay):
		}
		if c, err := d.dialSerial(ctx, second); err == nil {
			secondConn <- c
			secondWon()
		}
	}(*d)

	c, err := d.dialSerial(firstCtx, first)
	if err != nil {
		close(firstFailed)
		if other := <-secondConn; other != nil {
			return other, nil
		}
		return nil, err
	}
	cancel()
	if other := <-secondConn; other != nil {
		_ = other.Close()
	}
	return c, nil
}

// dialSerial gives each address a share of the time, and returns the first error.
func (d *dialCall) dialSerial(ctx context.Context, addrs []netip.AddrPort) (net.Conn, error) {
	var firstErr error
	for i, a := range addrs {
		attempt, cancel := ctx, context.CancelFunc(func() {})
		if deadline, ok := ctx.Deadline(); ok && i < len(addrs)-1 {
			attempt, cancel = context.WithTimeout(ctx, max(time.Until(deadline)/time.Duration(len(addrs)-i), minAttempt))
		}
		c, err := d.dialAddr(attempt, a, a.String())
		cancel()
		if err == nil || ctx.Err() != nil {
			return c, err
		}
		if firstErr == nil {
			firstErr = err
		}
	}
	return nil, firstErr
}
