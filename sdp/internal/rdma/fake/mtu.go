package fake

import (
	"sync/atomic"
	"syscall"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/verbs"
)

// SetMTU changes [Options.MTU]. Connections keep their path MTU, so if that is now too
// large they fare as with [Host.DropPacketsOver].
func (h *Host) SetMTU(bytes int) { h.setPacketLimit(&h.mtu, bytes) }

// DropPacketsOver loses the RoCE packets to and from the host that have more than that
// many bytes of payload, as a switch with a small MTU does. Handshakes and small sends
// pass. A larger send hangs, with those behind it, until it fails after [Timing.Send].
// No id can tell that there is such a limit. 0 ends the fault.
func (h *Host) DropPacketsOver(bytes int) { h.setPacketLimit(&h.dropOver, bytes) }

func (h *Host) setPacketLimit(limit *atomic.Int64, bytes int) {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	limit.Store(int64(bytes))
	h.retrySends()
}

func (h *Host) drops(payload int64) bool {
	over := h.dropOver.Load()
	return payload > h.mtu.Load() || over != 0 && payload > over
}

// tooLarge reports whether the first packet of r is lost for its size. connMu is held.
func (q *qp) tooLarge(r *verbs.SendRequest) bool {
	payload := int64(min(len(r.Data), q.pathMTU))
	return q.host.drops(payload) || q.peer.host.drops(payload)
}

func (i *id) PathMTU() int {
	i.host.net.mu.Lock()
	defer i.host.net.mu.Unlock()
	return i.pathMTU
}

func (i *id) PortMTU() (mtu int, err error) {
	i.host.command("PortMTU")
	err = i.do("PortMTU", func() error {
		if i.dev == nil {
			return i.host.violate(syscall.EINVAL, "PortMTU on an id without a device")
		}
		mtu = int(i.host.mtu.Load())
		return nil
	})
	return mtu, err
}

func (i *id) CopyRoute(from provider.ID, maxMTU int) error {
	return i.do("CopyRoute", func() error {
		other, _ := from.(*id)
		switch {
		case other == nil || other.pathMTU == 0:
			return i.host.violate(syscall.EINVAL, "CopyRoute from an id without a RoCE route")
		case other.dev != i.dev || other.local.Addr() != i.local.Addr() || other.remote.Addr() != i.remote.Addr():
			return failure("CopyRoute from another device or address", syscall.EINVAL)
		case maxMTU < provider.MinMTU:
			return failure("CopyRoute with too small an MTU", syscall.EINVAL)
		}
		// The traffic class is part of the route, and so is the timeout that the peer uses.
		i.state, i.params, i.pathMTU = routeResolved, other.params, provider.FloorMTU(min(maxMTU, other.pathMTU))
		i.report(verbs.EventRouteResolved, 0, nil)
		return nil
	}, addrResolved)
}
