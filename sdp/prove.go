package sdp

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/sdp/internal/companion"
	"github.com/sdpnet/sdpnet/sdp/internal/peers"
	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// This file has the part of a dial that finds out whether TCP leads to the listener that a
// driver has found. docs/companion.md describes it.

// A dial waits for a step of the proof, or for the reset of an earlier release's listener,
// for this long plus loadFactor times what it has taken to find the listener. That time shows
// how busy the two hosts are.
const (
	proofPatience = time.Second
	resetPatience = 250 * time.Millisecond
	loadFactor    = 8
)

// pending is a listener that a driver has found, and that TCP must decide on.
type pending struct {
	key   peers.Key
	start time.Time // of the driver's dial

	claimer transport.Claimer // set if the listener can't do the proof

	// These are set if the listener can do the proof.
	claim    transport.Claim
	proof    *companion.Proof
	patience time.Duration
}

func (a *attempt) newPending(key peers.Key, start time.Time, claim transport.Claim) *pending {
	table, least := &a.peers, max(proofPatience+loadFactor*time.Since(start), min(a.wait, companion.MaxPatience))
	if !a.CanFallBack() {
		least = companion.MaxPatience
	}
	terms := companion.Terms{
		Patience: func() time.Duration {
			if table.ProvedLately(key) {
				return companion.MaxPatience // It is more likely to be busy than gone.
			}
			return least
		},
		Fallback: a.CanFallBack(),
		UseTCP:   a.CanFallBack() && a.Verify != settings.VerifyOff,
	}
	return &pending{key: key, start: start, claim: claim, proof: companion.NewProof(claim.Channel(), terms), patience: terms.Patience()}
}

// dialAndProve dials TCP, and settles on it or on the pending listener. It takes a copy of
// the attempt, so that one which needs none of this stays off the heap.
func (a attempt) dialAndProve(ctx context.Context) (net.Conn, error) {
	tcp, err := a.dialAnnounced(ctx)
	if p := a.pending; p != nil {
		var next step
		realtime.DoContext(ctx, func(ctx context.Context) {
			if p.proof != nil {
				next = a.finishProof(ctx, tcp, err)
			} else {
				next = a.settleWithoutProof(ctx, tcp, err)
			}
		})
		a.pending = nil
		tcp, err = a.take(ctx, next, tcp, err)
	}
	return a.result(ctx, tcp, err)
}

// dialAnnounced dials TCP from a port that the pending listener, if any, has been told of.
func (a *attempt) dialAnnounced(ctx context.Context) (net.Conn, error) {
	tcpCtx, giveUp := context.WithCancel(ctx)
	defer giveUp()
	dialer := a.plain
	var bindTo *net.TCPAddr
	if local, ok := dialer.LocalAddr.(*net.TCPAddr); ok && local != nil {
		bindTo = new(*local)
		dialer.LocalAddr = bindTo
	}
	var timer *time.Timer
	dialer.ControlContext = func(_ context.Context, network, address string, raw syscall.RawConn) error {
		err := a.control(ctx, network, address, raw)
		if err == nil && !a.chosen {
			err = a.choose(ctx)
		}
		p := a.pending
		if err != nil || p == nil || p.proof == nil {
			return err
		}
		realtime.DoContext(ctx, func(ctx context.Context) { err = p.proof.Announce(ctx, raw, a.local.Port(), bindTo) })
		trusting := a.Verify == settings.VerifyOff
		// Package net would connect before it looks at the context, and the program would accept that.
		if p.proof.Err() != nil && (trusting || !a.CanFallBack() || ctx.Err() != nil) {
			return errDriversDecided
		}
		if trusting && timer == nil { // TCP may be shut, and the dial does not depend on it.
			timer = time.AfterFunc(p.patience, giveUp)
		}
		return err
	}
	for {
		tcp, err := a.dialTCP(tcpCtx, &dialer)
		if a.pending == nil || a.pending.proof == nil || !a.pending.proof.PortTaken(err) {
			if op, ok := errors.AsType[*net.OpError](err); ok {
				op.Source = a.plain.LocalAddr
			}
			if timer != nil {
				timer.Stop()
			}
			return tcp, err
		}
		if bindTo != nil {
			bindTo.Port = 0
		}
	}
}

// control calls whichever of the program's two hooks package net would, if it has one.
func (d *dialCall) control(ctx context.Context, network, address string, raw syscall.RawConn) error {
	switch {
	case d.plain.ControlContext != nil:
		return d.plain.ControlContext(ctx, network, address, raw)
	case d.plain.Control != nil:
		return d.plain.Control(network, address, raw)
	}
	return nil
}

// A step is what a dial does once TCP has been settled.
type step uint8

const (
	useTCP     step = iota // return the TCP dial's connection or error
	redialTCP              // that connection has been used up, so dial another if nothing better has come of it
	trustAny               // dial the drivers again, without the proof
	trustOurs              // likewise, but only if the listener is one of ours
	trustOrTCP             // likewise, and else dial TCP again
)

func (a *attempt) take(ctx context.Context, next step, tcp net.Conn, err error) (net.Conn, error) {
	if next == useTCP {
		return tcp, err
	}
	if next != redialTCP {
		config := a.dialConfig()
		config.Again, config.OursOnly = true, next == trustOurs
		if _ = a.tryDrivers(ctx, config, false); next == trustAny && a.fast == nil {
			return nil, err
		}
	}
	if err := a.decided(ctx); err != nil {
		return nil, err
	}
	return a.dialTCP(ctx, &a.plain)
}

// finishProof takes the result of the TCP dial. It must be called outside any synctest bubble.
func (a *attempt) finishProof(ctx context.Context, conn net.Conn, err error) step {
	p, trusting := a.pending, a.Verify == settings.VerifyOff
	var usable bool
	if tcp, _ := conn.(*net.TCPConn); err == nil {
		if usable = p.proof.Finish(ctx, tcp); p.proof.Err() == nil {
			a.peers.Answered(p.key)
			a.why = a.connected(p.proof.Connect(ctx, p.claim, tcp, a.companionConfig()))
			return redialTCP
		}
	}
	p.proof.Abandon()
	p.claim.Cancel()
	// Where the TCP dial has failed by itself, that is the answer.
	if err != nil && !errors.Is(err, errDriversDecided) && !trusting {
		return useTCP
	}
	failure := p.proof.Err()
	if failure.Failure == companion.NoAnswer && a.CanFallBack() {
		a.waited += time.Since(p.start)
	}
	if a.why = failure; ctx.Err() == nil {
		a.backOff(failure)
	}
	switch {
	case usable:
		return useTCP
	case trusting:
		return trustOrTCP
	}
	return redialTCP
}

// settleWithoutProof decides on a listener that can't do the proof. One of ours holds its TCP
// port even if it may not use it, and resets what comes there. Another program's may have
// none. It must be called outside any synctest bubble.
func (a *attempt) settleWithoutProof(ctx context.Context, conn net.Conn, err error) step {
	patience := min(resetPatience+loadFactor*time.Since(a.pending.start), companion.MaxPatience)
	switch {
	case errors.Is(err, syscall.ECONNREFUSED) && errors.Is(a.why, transport.ErrForeignListener):
		return trustAny
	case errors.Is(err, syscall.ECONNRESET):
		return trustOurs
	case err != nil, errors.Is(a.why, transport.ErrForeignListener) && a.listenerHasGone(ctx, patience):
		return useTCP
	}
	tcp, _ := conn.(*net.TCPConn)
	reset, hurried := companion.AwaitReset(ctx, tcp, patience)
	if reset {
		_ = tcp.Close()
		return trustOurs
	}
	a.backOff(&companion.ProofError{Failure: companion.Unsupported, Passing: hurried})
	return useTCP
}

// listenerHasGone asks again, because the kernel rejects a request that was waiting for a listener
// which has closed just as another program's listener would. A successor may have the port by now.
func (a *attempt) listenerHasGone(ctx context.Context, patience time.Duration) bool {
	if deadline, ok := ctx.Deadline(); ok {
		patience = min(patience, time.Until(deadline)/4) // The wait for a reset may have to follow.
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	config := a.dialConfig()
	config.Local, config.PickPort = netip.AddrPortFrom(config.Local.Addr(), 0), nil
	claim, err := a.pending.claimer.Claim(ctx, config)
	switch {
	case err == nil:
		claim.Cancel()
	case transport.ReasonOf(err) == transport.NoListener:
		a.why = err
	default:
		return false
	}
	return true
}

// backOff records a failed proof, and has later dials kept from repeating it for a while, unless TCP fails too.
func (a *attempt) backOff(failure *companion.ProofError) {
	a.proofFailed(a.remote, failure)
	if !failure.Passing {
		a.failedProof = setback{a.pending.key, a.pending.start, failure}
	}
}
