package fake

import (
	"net/netip"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/verbs"
)

type idState string

const (
	idle             idState = "idle"
	bound            idState = "bound"
	listening        idState = "listening"
	addrResolved     idState = "resolved to an address"
	routeResolved    idState = "resolved to a route"
	connecting       idState = "connecting"
	replied          idState = "accepted by its peer" // Established is not yet fetched
	requested        idState = "a request"
	withdrawn        idState = "a withdrawn request"
	accepting        idState = "accepting"
	established      idState = "established"
	disconnecting    idState = "disconnecting" // our request has had no answer
	peerDisconnected idState = "disconnected by its peer"
	disconnected     idState = "disconnected"
	attemptFailed    idState = "left over from a failed attempt"
	removed          idState = "without its device"
	closed           idState = "closed"
)

// An id is guarded by net.mu.
type id struct {
	calling sync.Mutex // held, before net.mu, over a call that may block and that Close waits for

	host    *Host
	manager *manager
	state   idState
	dev     *device
	qp      *qp
	connMu  *sync.Mutex // a request shares its dialler's

	local, remote netip.AddrPort
	anyAddr       bool // it is bound to every address
	dualStack     bool // and to those of both families

	backlog   int
	unfetched set[*id] // a listener's requests that Next has not yet reported
	listener  *id      // the listener that got this request

	peer    *id
	dialled bool // the program has fetched a dialler's Established
	pathMTU int
	params  DialParams
	private []byte      // of the request or reply that we are sending
	timer   *time.Timer // retransmits that message
}

func newID(m *manager) *id {
	return &id{host: m.host, manager: m, state: idle, connMu: new(sync.Mutex)}
}

// do runs f under the lock, if the id is in one of the states that op needs.
func (i *id) do(op string, f func() error, states ...idState) error {
	i.host.net.mu.Lock()
	defer i.host.net.mu.Unlock()
	switch {
	case i.state == closed:
		return os.ErrClosed
	case i.state == removed:
		return failure(op, syscall.ENODEV)
	case len(states) > 0 && !slices.Contains(states, i.state):
		return i.host.violate(syscall.EINVAL, "%s on an id that is %s", op, i.state)
	}
	return f()
}

func (i *id) report(kind verbs.EventType, status int, data []byte) {
	i.manager.events.post(event{i, kind, status, data})
}

func (i *id) dropEvents() { i.manager.events.drop(func(e event) bool { return e.id == i }) }

func (i *id) withQP(f func(*qp)) {
	if i.qp != nil {
		i.connMu.Lock()
		defer i.connMu.Unlock()
		f(i.qp)
	}
}

func (i *id) Device() provider.Device {
	i.host.net.mu.Lock()
	defer i.host.net.mu.Unlock()
	if i.dev == nil {
		return nil
	}
	return i.dev
}

func (i *id) LocalAddr() netip.AddrPort {
	i.host.net.mu.Lock()
	defer i.host.net.mu.Unlock()
	return i.local
}

func (i *id) RemoteAddr() netip.AddrPort {
	i.host.net.mu.Lock()
	defer i.host.net.mu.Unlock()
	return i.remote
}

// SetTOS is refused once the route is resolved, when Linux would ignore it.
func (i *id) SetTOS(tos uint8) error {
	return i.do("SetTOS", func() error {
		if i.listener == nil && i.state != listening && i.state != idle && i.state != bound && i.state != addrResolved && i.state != attemptFailed {
			return i.host.violate(syscall.EINVAL, "SetTOS after ResolveRoute")
		}
		i.params.TOS, i.params.HasTOS = tos, true
		return nil
	})
}

func (i *id) SetAckTimeout(exponent uint8) error {
	return i.do("SetAckTimeout", func() error {
		if exponent > 31 {
			return i.host.violate(syscall.EINVAL, "ack timeout exponent %d has more than five bits", exponent)
		}
		i.params.AckTimeout = exponent
		return nil
	})
}

func (i *id) Close() error {
	i.calling.Lock()
	defer i.calling.Unlock()
	h := i.host
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	switch {
	case i.state == closed:
		return os.ErrClosed
	case i.qp != nil:
		return h.violate(syscall.EBUSY, "id closed before its QP")
	}
	i.destroy(closed)
	i.dropEvents()
	i.manager.ids--
	delete(h.ids, i)
	if d := i.dev; d != nil {
		if d.ids--; d.ids == 0 && d.objects > 0 {
			return h.violate(syscall.EBUSY, "the last id on %s closed before %d of its PDs, channels and watchers", d.name, d.objects)
		}
	}
	return nil
}

// destroy does what the kernel does when it destroys an id, and leaves i in state
// next.
func (i *id) destroy(next idState) {
	i.notifyPeerOfClose()
	i.enter(next)
	i.unbind()
	for r := range i.unfetched {
		r.discard()
	}
}

// discard destroys a request that was never fetched.
func (i *id) discard() {
	delete(i.listener.unfetched, i)
	i.destroy(closed)
	i.dropEvents()
}
