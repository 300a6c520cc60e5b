package cm

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
)

// RoCE takes a connection's path MTU from the dialler's interface, and the acceptor's
// kernel agrees to it even if its own port can't carry such packets. So the listener
// compares the two, and has the dialler try again with a smaller one.

// An MTULimiter is an acceptor's Conn that has a say in the path MTU.
type MTULimiter interface {
	// MaxMTU returns the largest path MTU to accept, where 0 leaves it to the port, and whether
	// the dialler has said that it can lower its own. If it can't, any is accepted.
	// MaxMTU is called before Open, and must not block.
	MaxMTU() (limit int, canLower bool)
}

// smallerMTU returns the path MTU to ask of a request's dialler, or 0 if the one that
// it has must do. conn may be nil.
func smallerMTU(request provider.ID, conn Conn) int {
	limiter, ok := conn.(MTULimiter)
	if !ok || request.PathMTU() == 0 {
		return 0
	}
	limit, canLower := limiter.MaxMTU()
	if !canLower {
		return 0
	}
	port, _ := request.PortMTU() // it fails if the device is going, which Open will report
	most := max(provider.FloorMTU(min(cmp.Or(limit, provider.MaxMTU), cmp.Or(port, provider.MaxMTU))), provider.MinMTU)
	if request.PathMTU() <= most {
		return 0
	}
	return most
}

// mtuReject encodes the private data of a reject that asks for a smaller path MTU.
func mtuReject(mtu int) []byte {
	return binary.BigEndian.AppendUint16(MTUTooLarge.Bytes(), uint16(mtu))
}

// parseMTUReject returns the path MTU that a reject asks for, or 0 if it names no valid one.
func parseMTUReject(data []byte) int {
	start := len(MTUTooLarge.Bytes())
	if reason, _ := ParseReject(data); reason != MTUTooLarge || len(data) < start+2 {
		return 0
	}
	if mtu := int(binary.BigEndian.Uint16(data[start:])); mtu == provider.FloorMTU(mtu) {
		return mtu
	}
	return 0
}

// lowerMTU reports whether err asks for a smaller path MTU than the route has, and if so
// takes it on. There are only five, so no listener can keep a dial going round.
func (r *Route) lowerMTU(err error) bool {
	reject, ok := errors.AsType[*RejectError](err)
	if !ok || reject.mtu == 0 || reject.mtu >= provider.FloorMTU(cmp.Or(r.MaxMTU, provider.MaxMTU)) {
		return false
	}
	r.MaxMTU = reject.mtu
	if r.OnLowerMTU != nil {
		r.OnLowerMTU(reject.mtu)
	}
	return true
}

// A rejected id is closed in the background, and holds its port until then. A dial that
// must have that port again tries for it at this interval, for about a second.
const (
	portRetryInterval = 10 * time.Millisecond
	portRetries       = 100
)

// redial dials a route on which an attempt has just been rejected.
func (m *Manager) redial(ctx context.Context, route Route, newConn func() Conn) (Conn, error) {
	for retries := 0; ; retries++ {
		conn, err := m.dialPastStale(ctx, route, newConn)
		if route.Local.Port() == 0 || !portTaken(err) || retries == portRetries {
			return conn, err
		}
		select {
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-time.After(portRetryInterval):
		}
	}
}

// resolveLimitedRoute gives the id, whose address is resolved, a route with a path MTU of
// at most MaxMTU. The kernel lets no route be changed, but takes a whole one from us. So
// a second id finds the route, with the hop limit and service level that only the kernel knows.
func (d *dialer) resolveLimitedRoute(ctx context.Context) error {
	id, err := d.m.newID()
	if err != nil {
		return err
	}
	d.m.setHandler(id, d.onEvent)
	// The second id takes the same steps as ours would without a limit, but from another port.
	ours, route := d.id, d.Route
	d.id, d.Local, d.MaxMTU = id, netip.AddrPortFrom(d.Local.Addr(), 0), 0
	err = d.resolve(ctx)
	if d.id, d.Route = ours, route; err != nil {
		go d.m.closeID(id) // which waits for a resolveRoute that is stuck
		return err
	}
	defer d.m.closeID(id)
	if err := d.id.CopyRoute(id, d.MaxMTU); err != nil {
		return fmt.Errorf("lowering the RDMA path MTU from %d to %d: %w", id.PathMTU(), d.MaxMTU, err)
	}
	return d.await(ctx)
}
