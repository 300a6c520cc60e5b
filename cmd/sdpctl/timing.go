package main

import (
	"errors"
	"fmt"
	"io"
	"math"
	"net/netip"
	"slices"
	"time"

	"github.com/sdpnet/sdpnet/bufpool"
	"github.com/sdpnet/sdpnet/verbs"
)

const (
	// slowCommand is a judgement, since no card has been timed. At that pace, a hundred
	// dials in a row take the second for which a dial waits for a new host.
	slowCommand = 10 * time.Millisecond
	timedRegion = 64 << 10
	timedTries  = 3
)

// commandTimes are how long a device takes to make and destroy what a connection needs.
type commandTimes struct{ queues, region time.Duration }

func (d *doctor) checkCommands() check {
	return checkEach(d.usable(), func(device verbs.DeviceInfo) check {
		addr, _ := d.ports[slices.IndexFunc(d.ports, func(p devicePort) bool { return p.device == device.Name })].address()
		times, err := d.timeCommands(addr)
		if err != nil {
			return warn(device.Name + " could not be timed: " + explain(err))
		}
		detail := fmt.Sprintf("%s takes %s for a queue pair and %s to register %s", device.Name, formatTime(times.queues), formatTime(times.region), formatSize(timedRegion))
		// A software device has no firmware, and is as slow as its host is busy.
		if !device.Software && max(times.queues, times.region) > slowCommand {
			return warn(detail+": its firmware is slow, so dials in a burst may get TCP",
				"export SDP_DIAL_WAIT=30s  # if all peers have RDMA", "# keep connections open, and look for newer firmware")
		}
		return pass(detail)
	})
}

// timeCommands times the device that has an address. It takes the best of a few tries,
// since the first sets the device up and any may be preempted.
func timeCommands(addr netip.Addr) (best commandTimes, err error) {
	closeAlso := func(c io.Closer) { err = errors.Join(err, c.Close()) }
	manager, err := verbs.Open()
	if err != nil {
		return best, err
	}
	defer closeAlso(manager)
	id, err := manager.NewID()
	if err != nil {
		return best, err
	}
	defer closeAlso(id)
	if err := id.Bind(netip.AddrPortFrom(addr, 0), false); err != nil {
		return best, err
	}
	if id.Device() == nil {
		return best, fmt.Errorf("no device has %v", addr)
	}
	pd, err := id.Device().NewPD()
	if err != nil {
		return best, err
	}
	defer closeAlso(pd)
	channel, err := id.Device().NewChannel()
	if err != nil {
		return best, err
	}
	defer closeAlso(channel)

	if best.queues, err = fastest(func() error { return cycleQueues(id, pd, channel) }); err == nil {
		best.region, err = fastest(func() error { return cycleRegion(pd) })
	}
	return best, err
}

func fastest(f func() error) (time.Duration, error) {
	best := time.Duration(math.MaxInt64)
	for range timedTries {
		start := time.Now()
		if err := f(); err != nil {
			return 0, err
		}
		best = min(best, time.Since(start))
	}
	return best, nil
}

func cycleQueues(id *verbs.ID, pd *verbs.PD, channel *verbs.Channel) error {
	const depth = 16
	cq, err := channel.NewCQ(2*depth, 0, 1)
	if err != nil {
		return err
	}
	qp, err := id.NewQP(pd, cq, verbs.QPConfig{SendDepth: depth, RecvDepth: depth})
	if err == nil {
		err = qp.Close()
	}
	return errors.Join(err, cq.Close())
}

func cycleRegion(pd *verbs.PD) error {
	register := func(mem []byte) (bufpool.Registration, error) { return pd.Register(mem, verbs.AccessLocal) }
	region, err := bufpool.NewRegion(bufpool.NewBudget(math.MaxInt64), register, timedRegion)
	if err != nil {
		return err
	}
	return region.Close()
}
