package sdp

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"time"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/sdp/internal/companion"
	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
	"github.com/sdpnet/sdpnet/sdp/internal/spare"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// errDriversDecided stands for a TCP dial that was not made, because a driver has connected
// or because its failure is final.
var errDriversDecided = errors.New("the dial ended without TCP")

// leastShare is how much of a dial's time the drivers may take even if that leaves none for TCP,
// which would not get far in less.
const leastShare = time.Millisecond

// An attempt is the dial of one address. This file has it choose a driver, and prove.go
// has what it does with TCP when that driver's listener must first prove itself.
type attempt struct {
	// This is a copy, which keeps the call off the heap. Its other addresses may also match other
	// rules, and be dialled meanwhile.
	dialCall
	remote netip.AddrPort
	text   string // spells remote

	// Trying the drivers gives a connection, a listener that needs TCP to be settled, or an error.
	chosen  bool
	fast    *Conn
	pending *pending
	why     error

	// These are for learn.go.
	refusal, failedProof setback
	waited               time.Duration // for answers that never came
}

// dialAddr connects to one address, which text spells. It tries the drivers in their
// order, and then TCP.
func (d *dialCall) dialAddr(ctx context.Context, remote netip.AddrPort, text string) (net.Conn, error) {
	a := attempt{dialCall: *d, remote: remote, text: text}
	if len(a.rules) > 0 {
		a.applyRules(settings.Dial, remote)
	}
	if a.onlyTCP() {
		tcp, err := a.dialTCP(ctx, &a.plain)
		if err == nil {
			a.dialedTCP(tcp, a.whyOnlyTCP())
		}
		return tcp, err
	}
	var tcp net.Conn
	var err error
	// Programs use Control to forbid addresses, so it must run first, and only once. If
	// there is one, the drivers are therefore tried from inside the TCP dial.
	if !a.hooked() {
		err = a.choose(ctx)
	}
	switch {
	case err != nil:
	case a.hooked() || a.pending != nil:
		return a.dialAndProve(ctx)
	default:
		tcp, err = a.dialTCP(ctx, &a.plain)
	}
	return a.result(ctx, tcp, err)
}

func (d *dialCall) hooked() bool { return d.plain.Control != nil || d.plain.ControlContext != nil }

func (a *attempt) dialTCP(ctx context.Context, dialer *net.Dialer) (tcp net.Conn, err error) {
	if a.hooked() { // A retry would call the hook again.
		return a.connect(ctx, dialer)
	}
	err = spare.Retry(func() (err error) {
		tcp, err = a.connect(ctx, dialer)
		return err
	})
	return tcp, err
}

func (a *attempt) connect(ctx context.Context, dialer *net.Dialer) (net.Conn, error) {
	if a.tcp != nil {
		return a.tcp(ctx, *dialer)
	}
	return dialer.DialContext(ctx, a.network, a.text)
}

// result returns what the attempt has come to, given the outcome of its TCP dial.
func (a *attempt) result(ctx context.Context, tcp net.Conn, err error) (net.Conn, error) {
	switch a.learn(err); {
	case err == nil:
		a.recordFallback(tcp)
		return tcp, nil
	case !errors.Is(err, errDriversDecided):
		return nil, err
	case a.fast != nil:
		return a.fast, nil
	}
	return nil, &net.OpError{
		Op: "dial", Net: a.network, Source: a.plain.LocalAddr, Addr: net.TCPAddrFromAddrPort(a.remote),
		Err: dialError(ctx, a.why, a.ruleNote()),
	}
}

// choose tries the drivers. It returns errDriversDecided unless TCP is to be dialled next.
func (a *attempt) choose(ctx context.Context) error {
	a.chosen = true
	return a.tryDrivers(ctx, a.dialConfig(), a.Verify == settings.VerifyRequire || a.CanFallBack())
}

func (a *attempt) dialConfig() transport.DialConfig {
	config := transport.DialConfig{Config: a.Config, Local: a.local, Remote: a.remote, Wait: a.wait, Hooked: a.hooked()}
	if !config.Hooked && a.local.Port() == 0 {
		config.PickPort = companion.PickPort
	}
	return config
}

func (a *attempt) tryDrivers(ctx context.Context, config transport.DialConfig, wantProof bool) error {
	if realtime.InBubble() {
		*a = a.tryOutsideBubble(ctx, config, wantProof)
	} else {
		_ = spare.Retry(func() error {
			a.why = a.dialDrivers(ctx, config, wantProof)
			return transport.Notable(a.why)
		})
	}
	return a.decided(ctx)
}

// tryOutsideBubble works on a copy of the attempt, so that other dials keep theirs off the heap.
func (a attempt) tryOutsideBubble(ctx context.Context, config transport.DialConfig, wantProof bool) attempt {
	realtime.DoContext(ctx, func(ctx context.Context) { _ = a.tryDrivers(ctx, config, wantProof) })
	return a
}

// decided returns errDriversDecided unless TCP is the next thing to try.
func (a *attempt) decided(ctx context.Context) error {
	// A lack of descriptors is no reason to settle for TCP, since it may soon pass.
	if a.pending == nil && (a.fast != nil || !a.CanFallBack() || spare.OutOfDescriptors(transport.Notable(a.why)) || ctx.Err() != nil) {
		return errDriversDecided
	}
	return nil
}

// dialDrivers stops at the first allowed driver that finds a listener. If none does, it returns
// the error of the last that applies to the address. It must be called outside any synctest bubble.
func (a *attempt) dialDrivers(ctx context.Context, config transport.DialConfig, wantProof bool) (failure error) {
	if err := ctx.Err(); err != nil {
		return err
	}
	if deadline, ok := ctx.Deadline(); ok && a.CanFallBack() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, max(time.Until(deadline)/2, leastShare)) // the other half is kept for TCP
		defer cancel()
	}
	for _, driver := range a.drivers {
		if a.Allowed&driver.Transports() == 0 {
			continue
		}
		err := a.dialDriver(ctx, driver, config, wantProof)
		if err == nil || a.pending != nil {
			return err
		}
		// A listener that could not prove itself says more than a driver that found none.
		if reason := transport.ReasonOf(err); failure == nil || reason != transport.NotApplicable && transport.ReasonOf(failure) != transport.Unproven {
			failure = err
		}
		if spare.OutOfDescriptors(transport.Notable(err)) {
			return err
		} else if ctx.Err() != nil {
			break
		}
	}
	return failure
}

func (a *attempt) dialDriver(ctx context.Context, driver transport.Driver, config transport.DialConfig, wantProof bool) (err error) {
	claimer, canProve := driver.(transport.Claimer)
	key, start := a.listenerKey(driver), time.Now()
	if wantProof = wantProof && canProve; canProve && a.CanFallBack() {
		switch err := a.peers.Failure(key, 0); {
		case err == nil:
		case transport.ReasonOf(err) == transport.NoListener, wantProof && a.Verify != settings.VerifyOff:
			return err
		default:
			wantProof = false
		}
	}
	defer func() { a.noteFailure(key, start, transport.Notable(err)) }()
	if !wantProof {
		s, err := driver.Dial(ctx, config)
		if !canProve || !errors.Is(err, transport.ErrProofRequired) || config.Again {
			return a.connected(s, err)
		}
		config.Again = true
	}

	claim, err := claimer.Claim(ctx, config)
	if err != nil && transport.Notable(err) == nil {
		return err
	}
	switch unable := errors.Is(err, transport.ErrOldListener) || errors.Is(err, transport.ErrForeignListener); {
	case unable && a.Verify == settings.VerifyOff:
		config.Again = true
		return a.connected(driver.Dial(ctx, config))
	case unable && a.Verify == settings.VerifyAuto && a.CanFallBack():
		a.pending = &pending{key: key, start: start, claimer: claimer}
	case unable:
		a.proofFailed(a.remote, &companion.ProofError{Failure: companion.Unsupported})
	case err != nil:
	case claim.Channel() == nil:
		return a.connected(claim.Connect(ctx))
	default:
		a.pending = a.newPending(key, start, claim)
	}
	return err
}

// connected makes a Conn of a driver's stream, unless there is an error.
func (a *attempt) connected(s transport.Stream, err error) error {
	if err != nil {
		return err
	}
	t := s.Transport()
	a.counters.dialed[t].Add(1)
	a.fast = a.newConn(s, a.network, newOptions(a.plain.KeepAlive, a.plain.KeepAliveConfig), addrsOf(s), nil)
	if a.log.enabled(slog.LevelDebug) {
		a.log.log(slog.LevelDebug, "sdp: connected", slog.String("peer", a.remote.String()), slog.String("transport", t.String()))
	}
	return nil
}

func (a *attempt) recordFallback(tcp net.Conn) {
	reason := transport.ReasonOf(a.why)
	a.counters.fallbacks[reason].Add(1)
	a.dialedTCP(tcp, reason.String())
	if a.log.enabled(slog.LevelInfo) {
		a.log.log(slog.LevelInfo, "sdp: fell back to TCP",
			slog.String("peer", a.remote.String()), slog.String("reason", reason.String()), slog.Any("error", a.why))
	}
}
