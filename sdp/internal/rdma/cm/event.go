package cm

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/endpoint"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
	"github.com/sdpnet/sdpnet/verbs"
)

// The causes of failure that a dialler tells apart.
var (
	ErrUnavailable = transport.NewError(transport.Unavailable, "RDMA is unavailable")
	ErrSilent      = transport.NewError(transport.NoAnswer, "no answer over RDMA; the peer may have no device, or UDP port 4791 may be blocked")
	ErrWrongDevice = transport.NewError(transport.WrongDevice, "RDMA device not allowed")
	ErrLoopback    = error(&transport.Error{
		Reason: transport.NotApplicable, Routine: true,
		Err: fmt.Errorf("%w: RDMA can't use a loopback address; use the address of the RDMA interface", syscall.EADDRNOTAVAIL),
	})
)

// deliver passes an event on to the endpoint of its id. accepted says that the
// listener has accepted the request, as far as this end knows.
func deliver(ep *endpoint.Endpoint, event provider.Event, accepted bool) {
	if event.Type == verbs.EventRejected && accepted {
		// A peer that closes before it hears the end of the handshake sends a reject.
		event.Type = verbs.EventDisconnected
	}
	switch err := eventError(event); {
	case err != nil:
		ep.Ended(err)
	case event.Type == verbs.EventAddrChange: // The queue pair stays on the old device, which may be dead.
		ep.Do(ep.Probe)
	case event.Type == verbs.EventEstablished:
		ep.Established(event.PrivateData)
	case event.Type == verbs.EventDeviceRemoval:
		ep.DeviceRemoved()
	}
}

// eventError returns the failure of a connection that an event stands for, if any.
func eventError(event provider.Event) error {
	if event.Err != nil {
		return fmt.Errorf("%w: %s", syscall.ECONNABORTED, event.Err.Error())
	}
	errno := syscall.EHOSTUNREACH
	if event.Code < 0 {
		errno = syscall.Errno(-event.Code)
	}
	switch event.Type {
	case verbs.EventDisconnected:
		return syscall.ECONNRESET
	case verbs.EventRejected:
		switch event.Code {
		case statusTimeout:
			return syscall.ECONNABORTED
		case statusBadGID:
			return fmt.Errorf("%w: the peer has no RDMA device for that address", errno)
		}
		reason, ours := ParseReject(event.PrivateData)
		return &RejectError{Reason: reason, Foreign: !ours && event.Code != statusNoListener, status: event.Code, mtu: parseMTUReject(event.PrivateData)}
	case verbs.EventAddrError, verbs.EventRouteError:
		return routeError(errno)
	case verbs.EventUnreachable:
		return fmt.Errorf("%w: %w", errno, ErrSilent)
	case verbs.EventConnectError:
		if errno == syscall.EINVAL {
			// The peer withdrew its reply, and the kernel refused our answer to it.
			errno = syscall.ECONNRESET
		}
		return fmt.Errorf("%w: the RDMA handshake failed", errno)
	}
	return nil
}

func routeError(err error) error {
	if errors.Is(err, syscall.ENODEV) && !errors.Is(err, verbs.ErrNoDevice) {
		return fmt.Errorf("%w: %w serves the route to the peer", err, verbs.ErrNoDevice)
	}
	return fmt.Errorf("finding an RDMA route: %w", err)
}

var errNoDeviceForAddr = fmt.Errorf("%w: %w serves the address", syscall.ENODEV, verbs.ErrNoDevice)

// checkDevice refuses the device that the kernel chose for an address, unless it is allowed.
func checkDevice(d provider.Device, allowed []string) error {
	if d == nil {
		return errNoDeviceForAddr
	}
	if allows(allowed, d.Name()) {
		return nil
	}
	return fmt.Errorf("%w: %w: the route gives %s, and SDP_DEVICE or Devices allows only %s",
		syscall.ENODEV, ErrWrongDevice, d.Name(), strings.Join(allowed, ", "))
}

func allows(allowed []string, device string) bool {
	return len(allowed) == 0 || slices.ContainsFunc(allowed, func(name string) bool { return strings.EqualFold(name, device) })
}
