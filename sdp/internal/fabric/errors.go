package fabric

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/sdpwire"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
	"github.com/sdpnet/sdpnet/verbs"
)

// Causes that a dialler tells apart.
var (
	ErrUnavailable = transport.NewError(transport.Unavailable, "RDMA is unavailable")
	ErrSilent      = transport.NewError(transport.NoAnswer, "no answer over RDMA; the peer may have no device")
	ErrWrongDevice = transport.NewError(transport.WrongDevice, "RDMA device not allowed")
	ErrLoopback    = fmt.Errorf("%w: %w", syscall.EADDRNOTAVAIL,
		transport.NewError(transport.NotApplicable, "RDMA can't use a loopback address; use the address of the RDMA interface"))
)

// errFlushed is all that is known when a queue pair stops for a reason not given.
var errFlushed error = syscall.ECONNRESET

// InfiniBand's reasons for a reject.
const (
	rejectTimeout    = 4
	rejectNoListener = 8
	rejectStale      = 10
	rejectBadGID     = 12
)

// A RejectError is the peer's refusal of a dial.
type RejectError struct {
	Reason sdpwire.Reason // set if the listener is one of ours
	// Foreign says that the listener may be another program's. iWARP doesn't
	// tell that from no listener.
	Foreign bool
	status  int
}

func (e *RejectError) Error() string {
	switch {
	case e.Reason != 0:
		return "connection refused by the RDMA listener: " + e.Reason.String()
	case e.status == rejectNoListener || e.status < 0:
		return "connection refused"
	}
	return fmt.Sprintf("connection refused by an RDMA listener that speaks another protocol (status %d)", e.status)
}

func (e *RejectError) Unwrap() error { return syscall.ECONNREFUSED }

// eventError returns the failure that an event stands for, if any.
func eventError(event provider.Event) error {
	errno := syscall.EHOSTUNREACH
	if event.Code < 0 {
		errno = syscall.Errno(-event.Code)
	}
	switch event.Type {
	case verbs.EventDisconnected:
		return syscall.ECONNRESET
	case verbs.EventRejected:
		reason, ours := sdpwire.ParseReject(event.PrivateData)
		switch event.Code {
		case rejectTimeout:
			return syscall.ECONNABORTED
		case rejectBadGID:
			return fmt.Errorf("%w: the peer has no RDMA device for that address", errno)
		}
		return &RejectError{Reason: reason, Foreign: !ours && event.Code != rejectNoListener, status: event.Code}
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

func completionError(status verbs.Status) error {
	switch status {
	case verbs.StatusFlushed:
		return errFlushed
	case verbs.StatusRetryExceeded:
		return syscall.ETIMEDOUT
	case verbs.StatusLocalLength:
		return fmt.Errorf("%w: the peer sent a message too long for its receive", syscall.EPROTO)
	case verbs.StatusRNRRetryExceeded:
		return fmt.Errorf("%w: the peer granted a credit without posting a receive", syscall.EPROTO)
	}
	return fmt.Errorf("%w: an RDMA request failed: %v", syscall.ECONNRESET, status)
}

// postError wraps the failure of a verb, whose errno would mislead by itself.
func (l *Link) postError(err error) error {
	switch {
	case errors.Is(err, syscall.EPROTO):
		return err
	case errors.Is(err, syscall.EIO), errors.Is(err, syscall.ENODEV):
		return removedError(l.dev.name) // ahead of the event that says so
	}
	return fmt.Errorf("%w: %s", syscall.ECONNABORTED, err.Error())
}
