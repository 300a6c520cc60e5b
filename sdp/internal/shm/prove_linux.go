package shm

import (
	"context"
	"crypto/rand"
	"errors"
	"net/netip"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/sdp/internal/spare"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

const (
	// maxProofs bounds the goroutines and descriptors that diallers can hold. Further ones wait
	// in the kernel's backlog.
	maxProofs = 256
	// A proof, with any wait for room in the queue, may take proofTimeouts times as long as a hello.
	proofTimeouts = 6
)

// A prover serves a listener's proof sockets. It has goroutines of its own, since TCP too
// answers a dial whether or not the program is in Accept.
type prover struct {
	listener *listener
	verify   transport.VerifyFunc
	greeting greeting
	backlog  int

	sockets            []proofSocket
	slots              chan struct{}   // has a value for each proof under way
	ctx                context.Context // of the proofs
	cancel             context.CancelFunc
	accepting, running sync.WaitGroup // of the goroutines of the sockets, and of the proofs
	stopping           chan struct{}  // closed when no more proofs are to be taken
	stopOnce           sync.Once
}

type proofSocket struct {
	fd   int
	file *os.File // owns fd
	raw  syscall.RawConn
}

func newProver(l *listener, config transport.ListenConfig, backlog int) *prover {
	p := &prover{listener: l, verify: config.Prove, backlog: backlog, slots: make(chan struct{}, maxProofs), stopping: make(chan struct{})}
	p.ctx, p.cancel = context.WithCancel(context.Background())
	if config.Verify == settings.VerifyRequire {
		p.greeting.flags |= proofRequired
	}
	if config.SharedPort {
		p.greeting.flags |= portShared
	}
	_, _ = rand.Read(p.greeting.instance[:]) // It never fails.
	return p
}

// required reports whether each connection needs a proof of its own. p may be nil.
func (p *prover) required() bool { return p != nil && p.greeting.flags&proofRequired != 0 }

// open listens on the proof socket that goes with a version 2 name.
func (p *prover) open(listenName []byte) error {
	fd, err := newSocket()
	if err != nil {
		return err
	}
	s := namedSocket{fd, proofName(slices.Clone(listenName))}
	if err = s.bind(); err == nil {
		err = s.listen(maxBacklog)
	}
	if err != nil {
		closeSocket(fd)
		return err
	}
	file, raw, err := register(fd)
	if err == nil {
		p.sockets = append(p.sockets, proofSocket{fd, file, raw})
	}
	return err
}

// start must be called once the listener has all its sockets.
func (p *prover) start() {
	for _, s := range p.sockets {
		p.accepting.Go(func() { p.acceptAll(s) })
	}
}

func (p *prover) stopAccepting() {
	p.stopOnce.Do(func() { close(p.stopping) })
	for _, s := range p.sockets {
		_ = s.file.SetReadDeadline(time.Unix(1, 0))
	}
	p.accepting.Wait()
}

// stop ends the proofs, and waits for their goroutines. p may be nil.
func (p *prover) stop() {
	if p == nil {
		return
	}
	p.cancel()
	p.stopAccepting()
	p.running.Wait()
}

// drain refuses new diallers, and gives those that have come a little longer. One whose proof
// is cut short would keep away from the successor for a while too. p may be nil.
func (p *prover) drain() {
	if p == nil {
		return
	}
	p.stopAccepting()
	for _, s := range p.sockets {
		shutdown(s.fd)
		for len(p.slots) < maxProofs {
			fd, _, err := unix.Accept4(s.fd, unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC)
			if err != nil {
				break
			}
			p.begin(fd)
		}
	}
	time.AfterFunc(drainTimeout, p.cancel)
}

// wait waits for the proofs that drain has left. p may be nil.
func (p *prover) wait() {
	if p != nil {
		p.running.Wait()
	}
}

// close frees the names, after stop or drain. p may be nil.
func (p *prover) close() {
	if p == nil {
		return
	}
	for _, s := range p.sockets {
		if resetBacklog(s.fd) {
			_ = s.file.Close()
		} else {
			closer.add(s.file.Close)
		}
	}
	p.sockets = nil
}

func (p *prover) acceptAll(s proofSocket) {
	for {
		var fd int
		var err error
		if s.raw.Read(func(uintptr) bool {
			err = spare.Retry(func() (err error) {
				fd, _, err = unix.Accept4(s.fd, unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC)
				return err
			})
			return !errors.Is(err, unix.EAGAIN)
		}) != nil {
			return
		}
		if err != nil {
			sleep(p.ctx, shortageRetry) // No event announces the end of a shortage.
			continue
		}
		p.begin(fd)
	}
}

// begin starts a proof once there is a slot for it, and takes the socket over.
func (p *prover) begin(fd int) {
	select {
	case p.slots <- struct{}{}:
	default:
		select {
		case p.slots <- struct{}{}:
		case <-p.stopping:
			closeSafely(fd, nil)
			return
		}
	}
	p.running.Go(func() {
		defer func() { <-p.slots }()
		p.serve(p.ctx, fd)
	})
}

// serve does one proof, and takes the socket over.
func (p *prover) serve(ctx context.Context, fd int) {
	ch, err := newChannel(fd)
	if err != nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, proofTimeouts*p.listener.timeout)
	defer cancel()
	request, err := p.greet(ctx, ch)
	if err == nil {
		_, err = p.verify(ctx, ch, nil)
	}
	if err != nil || !p.required() {
		ch.close()
		return
	}
	// The connection goes on over this very socket, so no other can use its proof.
	if fd, err = ch.detach(); err != nil {
		return
	}
	for delay := firstRetry; !p.listener.admit(fd, request, min(p.backlog, maxPending)); delay = min(2*delay, longestRetry) {
		if sleep(ctx, delay); ctx.Err() != nil || hungUp(fd) {
			closeSafely(fd, nil)
			return
		}
	}
}

// greet checks the dialler's request, and answers it.
func (p *prover) greet(ctx context.Context, ch *channel) (hello, error) {
	ctx, cancel := context.WithTimeout(ctx, p.listener.timeout)
	defer cancel()
	var b [helloSize]byte
	if err := ch.Receive(ctx, b[:]); err != nil {
		return hello{}, err
	}
	h, err := parseHello(b[:])
	if err == nil {
		err = spare.Retry(func() error { return p.listener.checkAddresses(h) })
	}
	if err != nil {
		return hello{}, err
	}
	ch.local, ch.remote = withZone(ch.fd, h.dst, h.zone), withZone(ch.fd, netip.AddrPortFrom(h.src.Addr(), 0), h.zone)
	ch.required = p.required()
	answer := p.greeting.encode()
	return h, ch.Send(answer[:])
}

// admit makes a client that has done the proof for request pending, and tells it to send its
// hello. It reports false if there is no room, and otherwise takes the socket over.
func (l *listener) admit(fd int, request hello, room int) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.draining {
		closeSafely(fd, nil) // The dialler falls back.
		return true
	}
	// Nothing else drops a stalled client while the program is not in Accept.
	for i, now := 0, time.Now(); i < len(l.pending) && now.After(l.pending[i].expires); i++ {
		if !l.pending[i].spoke && l.dropIfSilent(i) {
			break
		}
		l.pending[i].spoke = true
	}
	if l.closed.Load() || len(l.pending) >= room || l.addToEpoll(fd) != nil {
		return false
	}
	if sendDoorbell(fd) != 0 {
		shutdown(fd) // Accept drops it, and the dialler falls back.
	}
	l.pending = append(l.pending, client{fd: fd, expires: time.Now().Add(l.timeout), proved: &request})
	l.prepareToWait()
	return true
}
