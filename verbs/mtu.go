package verbs

import (
	"fmt"
	"syscall"
)

// maxMTUCode is the last value of enum ibv_mtu, in which 1 stands for 256 bytes and
// each further value for twice as many.
const maxMTUCode = 5

// mtuBytes returns 0 for a code that stands for no MTU.
func mtuBytes(code int) int {
	if code < 1 || code > maxMTUCode {
		return 0
	}
	return 128 << code
}

// PathMTU is the most bytes of payload in one packet of the connection: 256, 512, 1024,
// 2048 or 4096. The dialler's route sets it for both ends, and on RoCE takes no account
// of the other end. It is 0 before EventRouteResolved or EventConnectRequest, and on iWARP.
func (id *ID) PathMTU() int { return sysPathMTU(id.cachedInfo().path) }

// PortMTU asks the device for the active MTU of the port that the id is bound to. The
// kernel accepts a request whose path MTU is larger, and its full packets are then lost.
func (id *ID) PortMTU() (mtu int, err error) {
	err = id.call("query the port", func() error {
		d := id.Device()
		if d == nil {
			return fmt.Errorf("the id is not bound to a device: %w", syscall.EINVAL)
		}
		if err := d.retain(); err != nil {
			return err
		}
		defer d.release()
		mtu, err = sysPortMTU(d.context, id.cachedInfo().port)
		return err
	})
	return mtu, err
}

// CopyRoute takes the place of ResolveRoute, and ends in EventRouteResolved. It gives
// the id the route that from has resolved between the same two addresses, with a path MTU
// of at most maxMTU. It takes two ids because the kernel lets no route be changed.
//
// The route includes the traffic class and the peer's acknowledgement timeout, so set
// those on from. It may have been closed since.
func (id *ID) CopyRoute(from *ID, maxMTU int) error {
	return id.call("copy route", func() error {
		if from == nil || from.PathMTU() == 0 {
			return fmt.Errorf("the other id has no InfiniBand or RoCE route: %w", syscall.EINVAL)
		}
		ours, theirs := id.cachedInfo(), from.cachedInfo()
		if id.Device() == nil || ours.context != theirs.context || ours.port != theirs.port ||
			ours.local.Addr() != theirs.local.Addr() || ours.remote.Addr() != theirs.remote.Addr() {
			return fmt.Errorf("the ids are not resolved to the same port and addresses: %w", syscall.EINVAL)
		}
		for code := uint8(maxMTUCode); code > 0; code-- {
			if mtuBytes(int(code)) <= min(maxMTU, from.PathMTU()) {
				return sysSetPath(id.handle, theirs.path, code)
			}
		}
		return fmt.Errorf("no path MTU is as small as %d: %w", maxMTU, syscall.EINVAL)
	})
}
