package provider

import (
	"bytes"
	"context"
	"errors"
	"net/netip"
	"os"
	"slices"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// This file sleeps on the kernel's netlink notifications, for the changes of which the
// connection manager says nothing.

const (
	kernelUevents = 1 // The next group has udev's.
	// initialUserNamespace is the inode number that Linux gives it (PROC_USER_INIT_INO).
	initialUserNamespace = 0xEFFFFFFD
)

func (h systemHost) AwaitDevice(ctx context.Context) bool {
	if h.HasDevice() || !getsUevents() {
		return false
	}
	uevents, err := subscribe(unix.NETLINK_KOBJECT_UEVENT, kernelUevents)
	if err != nil {
		return false
	}
	defer uevents.Close()
	defer context.AfterFunc(ctx, func() { _ = uevents.Close() })()
	// A device may have come just before we subscribed.
	return h.HasDevice() || await(uevents, isRDMAUevent) || ctx.Err() != nil
}

func isRDMAUevent(message []byte) bool {
	return bytes.Contains(message, []byte("\x00SUBSYSTEM=infiniband"))
}

// getsUevents reports whether the initial user namespace owns our network namespace. Any
// other can subscribe, but does not get them all.
func getsUevents() bool {
	network, err := unix.Open("/proc/thread-self/ns/net", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(network) //nolint:errcheck // nothing to flush
	owner, err := unix.IoctlRetInt(network, unix.NS_GET_USERNS)
	if err != nil {
		return false
	}
	defer unix.Close(owner) //nolint:errcheck // nothing to flush
	var st unix.Stat_t
	return unix.Fstat(owner, &st) == nil && st.Ino == initialUserNamespace
}

func (systemHost) WatchAddr(a netip.Addr, removed func()) (stop func(), err error) {
	a = a.Unmap()
	var group uint32 = unix.RTMGRP_IPV6_IFADDR
	if a.Is4() {
		group = unix.RTMGRP_IPV4_IFADDR
	}
	return watch(unix.NETLINK_ROUTE, group, func(message []byte) bool { return removes(message, a) }, sync.OnceFunc(removed))
}

func (systemHost) WatchDevices(changed func()) (stop func(), err error) {
	if !getsUevents() {
		return nil, errors.ErrUnsupported
	}
	return watch(unix.NETLINK_KOBJECT_UEVENT, kernelUevents, isRDMAUevent, changed)
}

func (systemHost) WatchAddrs(changed func()) (stop func(), err error) {
	return watch(unix.NETLINK_ROUTE, unix.RTMGRP_IPV4_IFADDR|unix.RTMGRP_IPV6_IFADDR, func([]byte) bool { return true }, changed)
}

// watch calls changed after each notification that matches.
func watch(protocol int, groups uint32, match func(message []byte) bool, changed func()) (stop func(), err error) {
	socket, err := subscribe(protocol, groups)
	if err != nil {
		return nil, err
	}
	go func() {
		for await(socket, match) {
			changed()
		}
	}()
	return func() { _ = socket.Close() }, nil
}

// removes reports whether a notification says that a has left an interface.
func removes(notification []byte, a netip.Addr) bool {
	messages, _ := syscall.ParseNetlinkMessage(notification)
	return slices.ContainsFunc(messages, func(m syscall.NetlinkMessage) bool {
		if m.Header.Type != unix.RTM_DELADDR {
			return false
		}
		attrs, _ := syscall.ParseNetlinkRouteAttr(&m)
		return slices.ContainsFunc(attrs, func(attr syscall.NetlinkRouteAttr) bool {
			return (attr.Attr.Type == unix.IFA_LOCAL || attr.Attr.Type == unix.IFA_ADDRESS) && bytes.Equal(attr.Value, a.AsSlice())
		})
	})
}

func subscribe(protocol int, groups uint32) (*os.File, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, protocol)
	if err != nil {
		return nil, os.NewSyscallError("netlink socket", err)
	}
	if err := unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: groups}); err != nil {
		_ = unix.Close(fd)
		return nil, os.NewSyscallError("netlink bind", err)
	}
	return os.NewFile(uintptr(fd), "netlink"), nil
}

// await reports true at the first message that matches, or if the kernel has dropped some, any
// of which might have. It reports false if the socket closes or fails.
func await(socket *os.File, match func(message []byte) bool) bool {
	buf := make([]byte, 4<<10) // Neither a uevent nor an address's notification is longer.
	for {
		n, err := socket.Read(buf)
		if err != nil {
			return errors.Is(err, unix.ENOBUFS)
		}
		if match(buf[:n]) {
			return true
		}
	}
}
