package sdp

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
	"github.com/sdpnet/sdpnet/sdp/internal/spare"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// errDriversDecided stands for a TCP dial that was not made, because a driver has connected
// or because its failure is final.
var errDriversDecided = errors.New("the dial ended without TCP")

// dialAddr connects to one address, which text spells. It tries the drivers in their
// order, and then TCP.
func (d *dialCall) dialAddr(ctx context.Context, remote netip.AddrPort, text string) (net.Conn, error) {
	var fast *Conn
	var fastErr error
	tryDrivers := func() error {
		realtime.DoContext(ctx, func(ctx context.Context) {
			fastErr = spare.Retry(func() (err error) {
				fast, err = d.dialDrivers(ctx, remote)
				return err
			})
		})
		// A lack of descriptors is no reason to settle for TCP, since it may soon pass.
		if fastErr == nil || !d.CanFallBack() || spare.OutOfDescriptors(fastErr) || ctx.Err() != nil {
			return errDriversDecided
		}
		return nil
	}

	var tcp net.Conn
	var err error
	if plain := d.plain; plain.Control != nil || plain.ControlContext != nil {
		// Programs use Control to forbid addresses, so it must run first, and only once.
		// The drivers are therefore tried from inside the TCP dial, before it connects.
		plain.ControlContext = func(ctx context.Context, network, address string, raw syscall.RawConn) error {
			if err := d.control(ctx, network, address, raw); err != nil {
				return err
			}
			return tryDrivers()
		}
		tcp, err = plain.DialContext(ctx, d.network, text)
	} else if err = tryDrivers(); err == nil {
		err = spare.Retry(func() (err error) {
			tcp, err = plain.DialContext(ctx, d.network, text)
			return err
		})
	}

	switch {
	case err == nil:
		d.recordFallback(remote, fastErr)
		return tcp, nil
	case !errors.Is(err, errDriversDecided):
		return nil, err
	case fastErr == nil:
		return fast, nil
	}
	return nil, &net.OpError{
		Op: "dial", Net: d.network, Source: d.plain.LocalAddr, Addr: net.TCPAddrFromAddrPort(remote),
		Err: dialError(ctx, fastErr),
	}
}

// control calls whichever of the program's two hooks package net would.
func (d *dialCall) control(ctx context.Context, network, address string, raw syscall.RawConn) error {
	if d.plain.ControlContext != nil {
		return d.plain.ControlContext(ctx, network, address, raw)
	}
	return d.plain.Control(network, address, raw)
}

// dialDrivers returns a connection from the first allowed driver that makes one, or
// else the error of the last that applies to the address. It must be called outside
// any synctest bubble.
func (d *dialCall) dialDrivers(ctx context.Context, remote netip.AddrPort) (_ *Conn, failure error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if deadline, ok := ctx.Deadline(); ok && d.CanFallBack() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, time.Until(deadline)/2) // the other half is kept for TCP
		defer cancel()
	}
	for _, driver := range d.drivers {
		if d.Allowed&driver.Transports() == 0 {
			continue
		}
		s, err := driver.Dial(ctx, transport.DialConfig{Config: d.Config, Local: d.local, Remote: remote})
		if err == nil {
			d.counters.dialed[s.Transport()].Add(1)
			if d.log.enabled(slog.LevelDebug) {
				d.log.log(slog.LevelDebug, "sdp: connected", slog.String("peer", remote.String()), slog.String("transport", s.Transport().String()))
			}
			return d.newConn(s, d.network, newOptions(d.plain.KeepAlive, d.plain.KeepAliveConfig), addrsOf(s), nil), nil
		}
		if failure == nil || transport.ReasonOf(err) != transport.NotApplicable {
			failure = err
		}
		if spare.OutOfDescriptors(err) || ctx.Err() != nil {
			break
		}
	}
	return nil, failure
}

func (d *dialCall) recordFallback(remote netip.AddrPort, why error) {
	reason := transport.ReasonOf(why)
	d.counters.dialed[TCP].Add(1)
	d.counters.fallbacks[reason].Add(1)
	if d.log.enabled(slog.LevelInfo) {
		d.log.log(slog.LevelInfo, "sdp: fell back to TCP",
			slog.String("peer", remote.String()), slog.String("reason", reason.String()), slog.Any("error", why))
	}
}
