package companion

import (
	"context"
	"errors"
	"net"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/limits"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

const (
	// MaxPatience is the longest that a dialler may wait for an answer.
	MaxPatience = 5 * time.Second
	// maxWriteDelay is how long after Connected a dialler may still write the proof, if its
	// process was held up. The listener holds the connection for much longer.
	maxWriteDelay = 2 * MaxPatience
	// leastWait is how long a dialler waits for an answer even if that leaves no time for TCP. It
	// is several times what a proof takes on one host, so that no dial ends up on TCP by a hair.
	leastWait = 10 * time.Millisecond
	// leastSilence is the shortest wait without an answer that counts against a listener.
	leastSilence = 250 * time.Millisecond
	// maxPorts is how many source ports a dial may announce.
	maxPorts = 16
)

// A Proof is a dialler's side of one proof. Its methods must be called outside any
// synctest bubble.
type Proof struct {
	terms   Terms
	channel transport.Channel
	state   diallerState
	ports   int  // how many have been announced
	picked  bool // the last of them was our choice, and not the program's

	number, secret random
	passing        bool // the listener has said that a failure may not recur, or has gone
	hurried        bool // the dial had too little time to wait for an answer
	failure        Failure
}

// Terms say how long a dial waits for the proof, and what it does if that fails.
type Terms struct {
	// Patience returns how long to wait for an answer, up to MaxPatience. It is asked again when that
	// time has passed, since the listener may meanwhile have shown that it is only busy.
	Patience func() time.Duration
	// Fallback says that something follows a failed proof, for which half of the dial's time is kept.
	Fallback bool
	// UseTCP says that the dial then uses its TCP connection.
	UseTCP bool
}

// NewProof returns a proof that has not begun.
func NewProof(channel transport.Channel, terms Terms) *Proof {
	return &Proof{channel: channel, terms: terms}
}

func (p *Proof) step(e event, port uint16) {
	if p.state >= proved {
		return
	}
	var reply event
	p.state, reply = p.state.step(e, p.channel.Vouched())
	p.failure = e.failure()
	// This is how a listener looks that has just been killed, and its successor deserves a try.
	p.passing = p.passing || e == channelBroke || e == serverSpoke
	send(p.channel, message{kind: reply, port: port, flag: reply == msgDecline && !p.terms.UseTCP})
}

// await waits for the listener's next message.
func (p *Proof) await(ctx context.Context) message {
	limit, patience := MaxPatience, p.terms.Patience()
	if deadline, ok := ctx.Deadline(); ok && p.terms.Fallback {
		limit = min(limit, max(time.Until(deadline)/2, leastWait))
	}
	wait, giveUp := context.WithTimeout(ctx, limit)
	defer giveUp()
	askAgain := p.terms.Patience
	defer time.AfterFunc(patience, func() {
		if askAgain() <= patience {
			giveUp()
		}
	}).Stop()
	m := receive(wait, p.channel)
	if m.kind == timedOut {
		p.passing, p.hurried = false, limit < leastSilence
		p.terms.UseTCP = p.terms.UseTCP && ctx.Err() == nil
	}
	return m
}

// Err returns why the proof has failed, or nil if it has not so far.
func (p *Proof) Err() *ProofError {
	if p.state <= proved {
		return nil
	}
	// A listener that draws out a proof is not believed, or it could have each dial send one to another server.
	return &ProofError{Failure: p.failure, Passing: p.hurried || p.passing && p.state != spoiled && p.failure != BadMessage}
}

// Announce tells the listener which source port a TCP socket will have, and arranges for
// the socket to have it. It is for a dial's Control hook. port is the one that the program
// chose, or 0.
//
// If package net is going to bind the socket, bindTo is the address, in which Announce may set the
// port. If the proof fails here, the socket is left to connect as it would have.
func (p *Proof) Announce(ctx context.Context, raw syscall.RawConn, port uint16, bindTo *net.TCPAddr) error {
	if p.ports == maxPorts {
		p.passing = true
		p.step(noRoom, 0)
	}
	if p.picked = false; p.Err() != nil {
		return nil
	}
	if port == 0 {
		port = boundPort(raw)
	}
	picked := port == 0
	if early := announcedPort(p.channel); early != 0 && p.ports == 0 {
		port = early
		p.state, _ = p.state.step(portChosen, false)
	} else {
		if picked {
			low, high := portRange(raw)
			port = nextPort(low, high, p.ports > 0)
		}
		p.step(portChosen, port)
	}
	p.ports++
	answer := p.await(ctx)
	p.number, p.passing = answer.value, p.passing || answer.flag
	p.step(answer.kind, 0)
	if p.picked = picked && p.Err() == nil; !p.picked {
		return nil
	}
	return requestPort(raw, port, bindTo)
}

// PortTaken reports whether a TCP dial has failed because of the port that Announce
// picked. It should then be made again.
func (p *Proof) PortTaken(err error) bool {
	return p.picked && (errors.Is(err, syscall.EADDRNOTAVAIL) || errors.Is(err, syscall.EADDRINUSE))
}

// Abandon tells the listener that no proof will come, since the TCP dial has failed.
func (p *Proof) Abandon() {
	p.terms.UseTCP = false
	p.step(timedOut, 0)
}

// Finish does the rest of the proof, once tcp has connected. If that fails, Err says
// why, and Finish resets tcp unless it reports that the dial should use it.
func (p *Proof) Finish(ctx context.Context, tcp *net.TCPConn) (useTCP bool) {
	start := time.Now()
	if p.step(tcpConnected, 0); p.state == connected {
		answer := p.await(ctx)
		e := answer.kind
		p.passing = p.passing || e == msgBusy && answer.flag
		if e == msgHeld && readable(tcp) {
			e = serverSpoke
		} else if time.Since(start) > maxWriteDelay {
			e = timedOut
		}
		p.step(e, 0)
	}
	if p.state == writing {
		p.secret = newRandom()
		answer := message{kind: channelBroke}
		if _, err := tcp.Write(proofBytes(p.number, p.secret)); err == nil {
			answer = p.await(ctx)
		}
		if answer.kind == msgSecret && answer.value != p.secret {
			answer.kind = garbled
		}
		p.step(answer.kind, 0)
	}
	if useTCP = p.state == declined && p.terms.UseTCP; !useTCP && p.state != proved {
		Reset(tcp)
	}
	return useTCP
}

// Connect finishes the dial of a claim that Finish has proved, and takes tcp over.
func (p *Proof) Connect(ctx context.Context, claim transport.Claim, tcp *net.TCPConn, config *Config) (transport.Stream, error) {
	if p.channel.Vouched() {
		Reset(tcp)
		return claim.Connect(ctx)
	}
	// If this fails the listener has closed, which the stream will find as TCP would.
	_, _ = tcp.Write(frame{kind: frameMove}.append(nil))
	s, err := claim.Connect(ctx)
	if path, ok := s.(transport.Path); ok {
		return newStream(path, tcp, p.secret, true, config), nil
	}
	_ = tcp.Close() // A reset could overtake a confirmation that has to be sent again.
	return s, err
}

// Reset closes a TCP connection with a reset, which leaves nothing of it in either kernel.
func Reset(tcp *net.TCPConn) {
	_ = tcp.SetLinger(0)
	_ = tcp.Close()
}

// AwaitReset reports whether the peer resets a new connection within the timeout, having
// sent nothing. It takes nothing from a connection that is not reset. hurried says that the
// dial had too little time to find out.
func AwaitReset(ctx context.Context, tcp *net.TCPConn, timeout time.Duration) (reset, hurried bool) {
	if deadline, ok := ctx.Deadline(); ok {
		timeout = min(timeout, time.Until(deadline)/2)
	}
	err := awaitFirstByte(ctx, tcp, timeout)
	return errors.Is(err, syscall.ECONNRESET), errors.Is(err, os.ErrDeadlineExceeded) && (ctx.Err() != nil || timeout < leastWait)
}

// awaitFirstByte returns nil if the stream has one, which it leaves there.
func awaitFirstByte(ctx context.Context, tcp *net.TCPConn, timeout time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	_, err := peek(ctx, tcp, make([]byte, 1), func(int) bool { return true })
	return err
}

var lastPort atomic.Uint32

// PickPort is a transport.DialConfig's, for a dial whose program has no say in its socket.
func PickPort() uint16 {
	low, high := limits.RecentEphemeralPorts()
	return nextPort(low, high, false)
}

func announcedPort(channel transport.Channel) uint16 {
	if early, ok := channel.(transport.EarlyChannel); ok {
		return early.AnnouncedPort()
	}
	return 0
}

// nextPort returns a port of the range. Taking them in turn keeps a process's
// dials from clashing with each other. After a clash it moves on at random, since another
// process has then probably taken the next ones too.
func nextPort(low, high uint16, clashed bool) uint16 {
	if clashed || lastPort.Load() == 0 {
		r := newRandom()
		lastPort.Store(1 + uint32(r[0])<<8 + uint32(r[1]))
	}
	return low + uint16(lastPort.Add(1)%(uint32(high-low)+1))
}
