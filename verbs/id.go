package verbs

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// These are the most bytes of private data that InfiniBand and RoCE carry.
const (
	maxConnectData = 56
	maxAcceptData  = 196
	maxRejectData  = 148
)

// We never read a peer's memory, but some iWARP NICs issue an RDMA read while they
// connect, so one is allowed in each direction.
var wantReads = readDepths{initiator: 1, responder: 1}

// An ID is a listener or one end of a connection.
type ID struct {
	reads readDepths
	// These are stored under manager.mu, and can be read during a slow call.
	device atomic.Pointer[Device]
	info   atomic.Pointer[idInfo]

	mu      sync.Mutex // held over each library call on the id
	manager *Manager
	handle  handle
	hasQP   bool
}

// update takes the library's description of the id. listener is nil except for a request.
func (id *ID) update(info idInfo, listener *ID) {
	if info.context != 0 && id.Device() == nil {
		id.device.Store(acquireDevice(info.context))
	}
	info.addZones(cmp.Or(listener, id).cachedInfo().zone(), id.Device())
	id.info.Store(&info)
}

// Device is nil until the id is bound to one, which a wildcard listener never
// is. Ids on one device give the same value; a device that was removed and came
// back gives a new one.
func (id *ID) Device() *Device { return id.device.Load() }

// LocalAddr is the zero value until the id is bound or its address is resolved.
func (id *ID) LocalAddr() netip.AddrPort { return id.cachedInfo().local }

// RemoteAddr is the zero value until the id has a peer.
func (id *ID) RemoteAddr() netip.AddrPort { return id.cachedInfo().remote }

func (id *ID) cachedInfo() idInfo { return *cmp.Or(id.info.Load(), &idInfo{}) }

// call runs f unless the id is closed.
func (id *ID) call(op string, f func() error) error {
	id.mu.Lock()
	defer id.mu.Unlock()
	if id.handle == 0 {
		return os.ErrClosed
	}
	return opError(op, f())
}

// callAndRefresh is call for an f that may give the id an address and a device.
func (id *ID) callAndRefresh(op string, f func() error) error {
	return id.call(op, func() error {
		contexts.closing.RLock()
		err := f()
		contexts.closing.RUnlock()

		id.manager.mu.Lock()
		id.update(sysID(id.handle), nil)
		id.manager.mu.Unlock()
		if errors.Is(err, syscall.ENODEV) {
			//nolint:errorlint // callers test for either
			return blameDescriptors(fmt.Errorf("%w has that address (%w): `rdma link` shows the interfaces that have one", ErrNoDevice, err))
		}
		return err
	})
}

// Bind gives the id a local address; port 0 picks a free port. Every port
// conflict is EADDRINUSE. A loopback address is refused, because the kernel
// would take it for a wildcard and let other hosts in.
func (id *ID) Bind(addr netip.AddrPort, v6only bool) error {
	return id.callAndRefresh("bind", func() error {
		ip := addr.Addr().Unmap()
		switch {
		case !ip.IsValid():
			return fmt.Errorf("no address: %w", syscall.EINVAL)
		case ip.IsLoopback():
			return notRoutable(ip)
		}
		err := sysBind(id.handle, addr, v6only)
		// The kernel gives EADDRNOTAVAIL for a conflict in which either side is a wildcard.
		if errors.Is(err, syscall.EADDRNOTAVAIL) && addr.Port() != 0 && (ip.IsUnspecified() || isLocal(ip)) {
			return syscall.EADDRINUSE
		}
		return blameLowPort(err, addr.Port())
	})
}

func notRoutable(ip netip.Addr) error {
	return fmt.Errorf("RDMA cannot use %v: give the address of an RDMA interface: %w", ip, syscall.EADDRNOTAVAIL)
}

func isLocal(ip netip.Addr) bool {
	addrs, _ := net.InterfaceAddrs()
	return slices.Contains(ipsOf(addrs), ip.WithZone(""))
}

// Listen starts to take requests. The backlog counts only those that
// [Manager.Next] has not yet fetched.
func (id *ID) Listen(backlog int) error {
	return id.callAndRefresh("listen", func() error { return sysListen(id.handle, min(max(backlog, 0), math.MaxInt32)) })
}

// ResolveAddr starts to find the device that reaches dst, and ends in
// EventAddrResolved or EventAddrError. If src is zero, the route chooses it. To reach
// this host, give an interface's address: loopback and wildcard addresses are refused.
func (id *ID) ResolveAddr(src, dst netip.AddrPort, timeout time.Duration) error {
	return id.callAndRefresh("resolve address", func() error {
		if ip := dst.Addr().Unmap(); !ip.IsValid() || ip.IsLoopback() || ip.IsUnspecified() {
			return notRoutable(ip)
		}
		return blameLowPort(sysResolveAddr(id.handle, src, dst, milliseconds(timeout)), src.Port())
	})
}

// ResolveRoute follows EventAddrResolved, and ends in EventRouteResolved or EventRouteError.
func (id *ID) ResolveRoute(timeout time.Duration) error {
	return id.call("resolve route", func() error {
		if id.Device() == nil {
			return fmt.Errorf("the address is not resolved: %w", syscall.EINVAL)
		}
		return sysResolveRoute(id.handle, milliseconds(timeout))
	})
}

func milliseconds(d time.Duration) int { return int(min(max(d.Milliseconds(), 1), math.MaxInt32)) }

// SetTOS sets the traffic class (DSCP << 2), before ResolveRoute or Listen.
func (id *ID) SetTOS(tos uint8) error {
	return id.call("set traffic class", func() error { return sysSetTOS(id.handle, tos) })
}

// SetAckTimeout sets the retransmission time to 4.096 us x 2^exponent. If it is called
// before ResolveRoute, it applies to the peer too. On a kernel without the option it
// does nothing.
func (id *ID) SetAckTimeout(exponent uint8) error {
	return id.call("set acknowledgement timeout", func() error {
		if exponent > 31 {
			return fmt.Errorf("exponent %d is above 31: %w", exponent, syscall.EINVAL)
		}
		return ignoreErrno(sysSetAckTimeout(id.handle, exponent), syscall.ENOSYS)
	})
}

// Connect follows EventRouteResolved and NewQP, and ends in EventEstablished or a
// failure event. That can take minutes: to give up, close the id. On software
// iWARP the call itself blocks for a TCP handshake, holding up only this id.
func (id *ID) Connect(params ConnParams) error {
	return id.call("connect", func() error { return id.handshake(false, params, maxConnectData) })
}

// Accept answers an EventConnectRequest, after NewQP. Data, or even EventDisconnected,
// may come ahead of EventEstablished.
func (id *ID) Accept(params ConnParams) error {
	return id.call("accept", func() error { return id.handshake(true, params, maxAcceptData) })
}

func (id *ID) handshake(accept bool, params ConnParams, maxData int) error {
	if err := checkPrivateData(params.PrivateData, maxData); err != nil {
		return err
	}
	if !id.hasQP {
		return fmt.Errorf("the id has no queue pair: %w", syscall.EINVAL)
	}
	return sysHandshake(id.handle, accept, params, id.reads.within(id.Device().attr.reads))
}

// Reject refuses an EventConnectRequest, with at most 148 bytes of private data.
func (id *ID) Reject(privateData []byte) error {
	return id.call("reject", func() error {
		if err := checkPrivateData(privateData, maxRejectData); err != nil {
			return err
		}
		return sysReject(id.handle, privateData)
	})
}

func checkPrivateData(data []byte, most int) error {
	if len(data) > most {
		return fmt.Errorf("%d bytes of private data, where %d fit: %w", len(data), most, syscall.EINVAL)
	}
	return nil
}

// Notify tells the connection manager that data arrived before EventEstablished, as
// rdma_notify does.
func (id *ID) Notify() error {
	return id.call("notify", func() error { return ignoreErrno(sysNotify(id.handle), syscall.EISCONN) })
}

// Disconnect moves the queue pair to the error state, which flushes its requests,
// and tells the peer. It is also the answer to EventDisconnected.
func (id *ID) Disconnect() error {
	return id.call("disconnect", func() error {
		err := sysDisconnect(id.handle)
		if d := id.Device(); d != nil && d.IWARP() {
			return ignoreErrno(err, syscall.EINVAL) // the peer disconnected first
		}
		return err
	})
}

// Migrate has another Manager report the id's events, including any that have not been fetched.
// It waits for a fetch that is under way there. The id must not be listening.
func (id *ID) Migrate(to *Manager) error {
	return id.call("move to another manager", func() error {
		from := id.manager
		if to == from {
			return nil
		}
		if to == nil || to.events.closed.Load() || !to.refs.ref() {
			return os.ErrClosed
		}
		// The library's own part of an event goes to the old channel until the call has returned.
		to.mu.Lock()
		err := sysMigrateID(id.handle, to.handle)
		if err == nil {
			to.ids[id.handle], id.manager = id, to
		}
		to.mu.Unlock()
		if err != nil {
			to.unref()
			return err
		}
		to.events.recheck() // The kernel wakes nobody for the events that it has moved.

		from.mu.Lock()
		delete(from.ids, id.handle)
		from.mu.Unlock()
		from.unref()
		return nil
	})
}

func ignoreErrno(err error, harmless syscall.Errno) error {
	if errors.Is(err, harmless) {
		return nil
	}
	return err
}

// Close destroys the id, which cancels whatever it was doing. It gives EBUSY, and
// does nothing, while the queue pair is open.
func (id *ID) Close() error {
	return id.call("close connection id", func() error {
		if id.hasQP {
			return fmt.Errorf("its queue pair is open: %w", syscall.EBUSY)
		}
		m := id.manager
		m.mu.Lock()
		delete(m.ids, id.handle)
		m.mu.Unlock()

		// This waits for the acknowledgement of an event that is being fetched.
		contexts.closing.RLock()
		err := sysDestroyID(id.handle)
		contexts.closing.RUnlock()
		id.handle = 0
		if d := id.Device(); d != nil {
			d.release()
		}
		m.unref()
		return err
	})
}
