package cm

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/sdp/internal/spare"
	"github.com/sdpnet/sdpnet/verbs"
)

// This file keeps a listener's ids. It usually has one, on its own address. But the kernel has a
// wildcard's id listen on every device, including those that come later, and an iWARP device that
// listens takes the TCP port. So on a host that has had one, a wildcard gets an id for each address
// of the devices that it may use, and follows the changes to them.

// A notification comes before the device has its permissions, or the address its GID. So
// each is followed by several looks at the host, at pauses that grow fourfold.
const (
	firstLook = 5 * time.Millisecond
	lastLook  = 2 * time.Second
	// steadyLook is the pause while a look has failed, or where changes aren't announced.
	steadyLook = time.Second
)

// A binding is a listener's ids, and what keeps them current. Listener.idMu guards it.
type binding struct {
	ids     map[provider.Addr]provider.ID // nil once the listener has stopped
	port    uint16
	release []func() // each ends a watch, or frees a reserved port

	perAddr   bool
	unwatched bool // a change may come with no notification
	notified  bool // of a change, since the last look
	nextLook  *time.Timer
	lookErr   error           // of the last look
	reported  map[string]bool // the faults that have been, by their text
}

// bind starts to listen.
func (ln *Listener) bind() error {
	ln.idMu.Lock()
	defer ln.idMu.Unlock()
	defer func() { ln.CloseTCP = nil }() // Only a Listen that fails can still free the TCP port.
	addr := ln.Addr.Addr()
	if !addr.IsUnspecified() {
		// The watch comes first, so that no removal is missed.
		if err := ln.keepWatch(ln.m.host.WatchAddr(addr, func() {
			ln.lose(fmt.Errorf("the address of the listener on %v was removed from its interface", ln.Addr))
		})); err != nil {
			return err
		}
		return ln.listenOn(provider.Addr{IP: addr})
	}

	var err error
	if len(ln.m.host.IWARPDevices()) == 0 {
		err = ln.listenOn(provider.Addr{IP: addr})
	} else if err = ln.checkDevices(); err == nil {
		err = ln.listenPerAddr()
	}
	if err == nil {
		err = ln.keepWatch(ln.m.host.WatchDevices(ln.onChange))
	}
	if err == nil && (ln.perAddr || len(ln.m.host.IWARPDevices()) > 0) {
		ln.lookAfter(firstLook) // for what came before the watch
	}
	return err
}

// keepWatch takes the result of starting a watch. A sandbox may forbid one, and the
// listener then does without.
func (ln *Listener) keepWatch(stop func(), err error) error {
	switch {
	case spare.OutOfDescriptors(err):
		return err
	case err != nil:
		ln.unwatched = true
	default:
		ln.release = append(ln.release, stop)
	}
	return nil
}

// listenOn makes an id and listens on it.
func (ln *Listener) listenOn(addr provider.Addr) error {
	id, err := ln.m.newID()
	if err != nil {
		return err
	}
	handle := ln.onEvent
	if ln.perAddr {
		handle = func(event provider.Event) { ln.onAddrEvent(addr, id, event) }
	}
	ln.m.setHandler(id, handle)
	err = id.Bind(netip.AddrPortFrom(addr.IP, ln.port), ln.V6Only)
	if !addr.IP.IsUnspecified() {
		if err == nil {
			err = ln.checkDevice(id.Device())
		} else if errors.Is(err, syscall.ENODEV) {
			err = errNoDeviceForAddr
		}
	}
	if err == nil && ln.m.config.HasTOS {
		err = id.SetTOS(ln.m.config.TOS)
	}
	if err == nil {
		err = ln.explainIWARP(id.Device(), id.Listen(max(ln.Backlog, kernelBacklog)))
	}
	if err != nil {
		ln.m.closeID(id)
		return err
	}
	ln.ids[addr], ln.port = id, id.LocalAddr().Port()
	ln.m.addListener(id)
	return nil
}

// listenPerAddr gives the listener an id for each address that it may serve, and no other. It
// fails if that leaves it with none, or if it lacks one that another try may bring.
func (ln *Listener) listenPerAddr() error {
	if !ln.perAddr {
		ln.closeIDs(func(provider.Addr) bool { return true })
		if err := ln.keepWatch(ln.m.host.WatchAddrs(ln.onChange)); err != nil {
			return err
		}
		ln.perAddr = true
	}
	addrs, err := ln.m.host.Addrs()
	if err != nil {
		return fmt.Errorf("listing the host's addresses: %w", err)
	}
	ln.closeIDs(func(a provider.Addr) bool { return !slices.Contains(addrs, a) })

	var failure, refusal, conflict error
	seen := map[netip.Addr]bool{}
	for _, a := range addrs {
		repeated := seen[a.IP]
		if seen[a.IP] = true; repeated || ln.ids[a] != nil || !ln.hasFamilyOf(a.IP) || ln.m.host.IsLoopback(a.IP) {
			continue
		}
		switch err := ln.listenOn(a); {
		case errors.Is(err, ErrWrongDevice):
			refusal = err
		case errors.Is(err, errNeedsTCPPort) && ln.CloseTCP == nil:
			conflict = err
		case errors.Is(err, verbs.ErrNoDevice), errors.Is(err, syscall.EADDRNOTAVAIL):
		default:
			failure = cmp.Or(failure, err)
		}
	}
	if len(ln.ids) == 0 {
		return cmp.Or(failure, conflict, refusal, errNoDeviceForAddr)
	}
	if conflict != nil && !ln.anyPort {
		ln.reportOnce(conflict)
	}
	return failure
}

func (ln *Listener) closeIDs(which func(provider.Addr) bool) {
	maps.DeleteFunc(ln.ids, func(a provider.Addr, id provider.ID) bool {
		if !which(a) {
			return false
		}
		ln.m.closeID(id)
		return true
	})
}

// onAddrEvent is onEvent for one id of several, whose loss leaves the others listening.
func (ln *Listener) onAddrEvent(addr provider.Addr, id provider.ID, event provider.Event) {
	if event.Type != verbs.EventDeviceRemoval && event.Type != verbs.EventAddrChange {
		ln.onEvent(event)
		return
	}
	go func() {
		ln.idMu.Lock()
		defer ln.idMu.Unlock()
		ln.closeIDs(func(a provider.Addr) bool { return a == addr && ln.ids[a] == id })
		ln.lookAfter(firstLook)
	}()
}

// onChange takes a notification that the host's devices or addresses have changed. Those of a burst share one look.
func (ln *Listener) onChange() {
	ln.idMu.Lock()
	defer ln.idMu.Unlock()
	if !ln.notified {
		ln.notified = true
		ln.lookAfter(firstLook)
	}
}

// look brings the ids up to date, and has that done again after the pause.
func (ln *Listener) look(pause time.Duration) {
	if ln.notified = false; ln.ids == nil || !ln.perAddr && len(ln.m.host.IWARPDevices()) == 0 {
		return
	}
	err := ln.listenPerAddr()
	ln.lookErr = err
	switch {
	case pause <= lastLook:
		ln.lookAfter(pause)
	case err != nil || ln.unwatched:
		if err != nil {
			ln.reportOnce(fmt.Errorf("the listener on %v: %w", ln.Addr, err))
		}
		ln.scheduleLook(steadyLook, pause)
	}
}

func (ln *Listener) lookAfter(pause time.Duration) { ln.scheduleLook(pause, 4*pause) }

func (ln *Listener) scheduleLook(after, nextPause time.Duration) {
	if ln.nextLook != nil {
		ln.nextLook.Stop()
	}
	if ln.ids != nil {
		ln.nextLook = time.AfterFunc(after, func() {
			if ln.Changed != nil {
				defer ln.Changed() // once the lock is free
			}
			ln.idMu.Lock()
			defer ln.idMu.Unlock()
			ln.look(nextPause)
		})
	}
}

func (ln *Listener) reportOnce(err error) {
	if !ln.reported[err.Error()] {
		ln.reported[err.Error()] = true
		ln.m.config.Fault(netip.AddrPort{}, err)
	}
}

func (ln *Listener) unbind() {
	ln.idMu.Lock()
	defer ln.idMu.Unlock()
	if ln.nextLook != nil {
		ln.nextLook.Stop()
	}
	ln.closeIDs(func(provider.Addr) bool { return true })
	for _, release := range ln.release {
		release()
	}
	ln.ids, ln.release = nil, nil
}
