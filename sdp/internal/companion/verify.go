package companion

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

const (
	// holdTimeout is how long a listener waits for the proof, and then for the confirmation.
	holdTimeout = 3 * maxWriteDelay

	// The last packet of TCP's handshake leaves before Connected does, but may take another
	// queue. A listener looks for it twice, this far apart. On a shared port most companions
	// go to other listeners, and their dials must not wait as long.
	lookInterval       = 50 * time.Millisecond
	sharedLookInterval = 2 * time.Millisecond
)

// A verifier is a listener's side of one proof.
type verifier struct {
	*Listener
	channel        transport.Channel
	expectation    *expectation // from when a port is announced until its connection is taken
	companion      *net.TCPConn // from then on
	ports          int
	number, secret random
	channelGone    bool
	abandoned      bool // the dialler has said that it has closed the TCP connection
}

// Verify is a [transport.VerifyFunc].
func (l *Listener) Verify(ctx context.Context, channel transport.Channel, path transport.Path) (transport.Stream, error) {
	l.countProof(1)
	defer l.countProof(-1)
	v := verifier{Listener: l, channel: channel, number: newRandom()}
	var state listenerState
	var e, reply event
	for state < verified {
		e = v.await(ctx, state)
		state, reply = state.step(e, channel.Vouched())
		send(channel, v.message(reply))
	}
	switch {
	case state == verified && path != nil:
		return newStream(path, v.companion, v.secret, false, l.config), nil
	case state != released || v.dropped(ctx):
		Reset(v.companion)
	case v.companion != nil:
		l.release(v.companion)
	}
	l.forget(v.expectation)
	if state == verified {
		return nil, nil
	}
	err := &ProofError{Failure: e.failure()}
	if _, remote := channel.Addrs(); ctx.Err() == nil {
		l.config.ProofFailed(remote, err)
	}
	return nil, err
}

func (v *verifier) message(kind event) message {
	switch kind {
	case msgExpecting:
		// A dialler that backs off from a listener without TCP is reset each time.
		return message{kind: kind, value: v.number, flag: v.shared || v.mayShare.Load() || v.config.NoTCP}
	case msgBusy:
		return message{kind: kind, flag: !v.deferred}
	case msgSecret:
		return message{kind: kind, value: v.secret}
	}
	return message{kind: kind}
}

// await waits for the next event that matters in the state.
func (v *verifier) await(ctx context.Context, state listenerState) event {
	switch state {
	case looking:
		return v.awaitConnection(ctx, true)
	case holding:
		return v.awaitProof(ctx)
	case answered:
		return v.awaitConfirmation(ctx)
	}
	m := message{kind: msgExpect, port: announcedPort(v.channel)}
	if m.port == 0 || v.ports > 0 {
		ctx, cancel := context.WithTimeout(ctx, MaxPatience)
		m = receive(ctx, v.channel)
		cancel()
	}
	if v.abandoned = m.kind == msgDecline && m.flag; m.kind != msgExpect {
		return m.kind
	}
	if v.ports++; v.ports > maxPorts {
		return garbled
	}
	v.forget(v.expectation)
	local, remote := v.channel.Addrs()
	if v.expectation = v.expect(newAddresses(local, netip.AddrPortFrom(remote.Addr(), m.port))); v.expectation == nil {
		return noRoom
	}
	return msgExpect
}

// awaitConnection gives up only when it has twice found that the kernel has nothing for
// us, so that a listener on a busy host does not blame the network for its own delay.
// unused is as for take.
func (v *verifier) awaitConnection(ctx context.Context, unused bool) event {
	interval := lookInterval
	if v.shared {
		interval = sharedLookInterval
	}
	absent := tcpAbsent
	for start, empty := time.Now(), 0; empty < 2 && time.Since(start) < MaxPatience; {
		select {
		case tcp := <-v.expectation.arrived:
			if v.take(ctx, tcp, unused) {
				return tcpArrived
			}
			continue
		case <-ctx.Done():
			return timedOut
		case <-time.After(interval):
		}
		if queued, taking := v.backlog(); !queued {
			empty++
		} else if !taking {
			absent = noRoom
			break
		}
	}
	v.awaitSorted(ctx)
	select {
	case tcp := <-v.expectation.arrived:
		if v.take(ctx, tcp, unused) {
			return tcpArrived
		}
	default:
	}
	return absent
}

// take makes a connection the companion. If that must be unused, it passes over one that has bytes
// or has ended. That may be an earlier one from the same port, which the kernel's queue has kept,
// and to answer Held for it would send the proof to the program.
func (v *verifier) take(ctx context.Context, tcp *net.TCPConn, unused bool) bool {
	if unused && readable(tcp) {
		// This does not wait. A short timeout could pass before it had looked.
		if errors.Is(awaitFirstByte(ctx, tcp, holdTimeout), syscall.ECONNRESET) {
			Reset(tcp) // Its dialler has given up, and it has nothing for the program.
		} else {
			v.release(tcp)
		}
		return false
	}
	v.forget(v.expectation)
	v.expectation, v.companion = nil, tcp
	return true
}

// dropped reports whether the connection is one that its dialler gave up and closed, which no
// program need see. We check that it has ended, since a liar could name another's.
func (v *verifier) dropped(ctx context.Context) bool {
	if v.abandoned && v.expectation != nil {
		v.awaitConnection(ctx, false)
	}
	if !v.abandoned || v.companion == nil {
		return false
	}
	err := awaitFirstByte(ctx, v.companion, lookInterval)
	return errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET)
}

// awaitProof watches TCP and the channel at once. It has stopped reading the channel when
// it returns, since the stream's own bytes may follow there.
func (v *verifier) awaitProof(ctx context.Context) event {
	ctx, cancel := context.WithTimeout(ctx, holdTimeout)
	defer cancel()
	heard := make(chan event, 1)
	if v.channelGone {
		heard <- timedOut
	} else {
		go func() {
			m := receive(ctx, v.channel)
			v.abandoned = m.kind == msgDecline && m.flag
			if m.kind != msgDecline && m.kind != timedOut {
				m.kind = channelBroke // A liar may have named another's connection, which must not be reset.
			}
			heard <- m.kind
			cancel()
		}()
	}

	var b [proofLen]byte
	var judged event
	n, err := peek(ctx, v.companion, b[:], func(n int) bool {
		judged, v.secret = parseProof(b[:n], v.number)
		return judged != 0
	})
	interrupted := ctx.Err() != nil
	cancel()
	switch said := <-heard; {
	case judged != 0:
		return judged
	case errors.Is(err, syscall.ECONNRESET) && n == 0:
		return tcpReset
	case said == channelBroke && interrupted:
		v.channelGone = true
		return said
	case said == msgDecline:
		return said
	case n > 0:
		return garbled // a proof that was never finished
	case interrupted:
		return timedOut
	}
	return otherBytes
}

func (v *verifier) awaitConfirmation(ctx context.Context) event {
	ctx, cancel := context.WithTimeout(ctx, holdTimeout)
	defer cancel()
	defer interruptReads(ctx, v.companion)()
	var b [proofLen + frameLen]byte // The proof has only been peeked at.
	switch _, err := io.ReadFull(v.companion, b[:]); {
	case ctx.Err() != nil:
		return timedOut
	case err != nil:
		return tcpReset
	}
	if f, err := parseFrame([frameLen]byte(b[proofLen:])); err != nil || f != (frame{kind: frameMove}) {
		return garbled
	}
	return confirmed
}

// interruptReads makes reads fail when the context ends, until stop is called.
func interruptReads(ctx context.Context, tcp *net.TCPConn) (stop func()) {
	done := make(chan struct{})
	cancel := context.AfterFunc(ctx, func() {
		_ = tcp.SetReadDeadline(time.Unix(1, 0))
		close(done)
	})
	return func() {
		if !cancel() {
			<-done
			_ = tcp.SetReadDeadline(time.Time{})
		}
	}
}
