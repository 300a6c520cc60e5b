package faults

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/rpc"
	"os"
	"runtime/debug"
	"sync/atomic"
	"syscall"

	"github.com/sdpnet/sdpnet/sdp"
)

// ledgerFD is the file in which a flooding peer records how many bytes Write has
// accepted, for the test to read after its death.
const ledgerFD = 3

// None stands for the argument or result of a call that has none.
type None bool

// A Peer is the second process, which the test drives over its standard streams.
type Peer struct {
	endpoint Endpoint
	listener *sdp.Listener
	flow     *flow
	held     []*flow
	failure  atomic.Pointer[error] // of work in the background
}

type pipes struct {
	io.Reader
	io.WriteCloser
}

func runPeer() {
	server := rpc.NewServer()
	if err := server.Register(new(Peer)); err != nil {
		panic(err)
	}
	server.ServeConn(pipes{os.Stdin, os.Stdout})
	syscall.Exit(0)
}

func (p *Peer) Listen(e Endpoint, address *string) (err error) {
	p.endpoint = e
	if p.listener, err = e.listen(); err == nil {
		*address = p.listener.Addr().String()
	}
	return err
}

func (p *Peer) Accept(None, *None) error { return p.use(p.endpoint.accept(p.listener)) }

func (p *Peer) Dial(e Endpoint, _ *None) error { return p.use(e.dial(context.Background())) }

func (p *Peer) use(c net.Conn, err error) error {
	p.flow = newFlow(c)
	return err
}

// Echo and its kin serve the latest listener. Usage reports a failure of Accept.
func (p *Peer) Echo(None, *None) error     { return p.serve(echo) }
func (p *Peer) EchoLate(None, *None) error { return p.serve(echoLate) }

func (p *Peer) EchoThenHush(None, *None) error { return p.serve(echoThenHush) }

func (p *Peer) serve(handle func(net.Conn)) error {
	ln := p.listener
	go func() {
		for {
			c, err := ln.Accept()
			if err != nil {
				p.failure.Store(&err)
				return
			}
			go handle(c)
		}
	}()
	return nil
}

// A Crowd is a number of dials.
type Crowd struct {
	Endpoint Endpoint
	N        int
}

// StartDials starts dials whose connections stay open and silent.
func (p *Peer) StartDials(crowd Crowd, _ *None) error {
	for range crowd.N {
		go func() {
			if c, err := crowd.Endpoint.dial(context.Background()); err == nil {
				_, _ = io.Copy(io.Discard, c)
			}
		}()
	}
	return nil
}

func (p *Peer) Send(n int64, _ *None) error    { return p.flow.send(n) }
func (p *Peer) Receive(n int64, _ *None) error { return p.flow.receive(n) }

func (p *Peer) Exchange(n int64, _ *None) error { return p.flow.exchange(n) }

// Flood starts to write without end.
func (p *Peer) Flood(None, *None) error {
	f, ledger := p.flow, os.NewFile(ledgerFD, "ledger")
	go func() {
		for f.send(5000) == nil {
			if _, err := ledger.WriteAt(binary.NativeEndian.AppendUint64(nil, uint64(f.sent.Load())), 0); err != nil {
				panic(err)
			}
		}
	}()
	return nil
}

func (p *Peer) Fill(_ None, sent *int64) error {
	err := p.flow.fill()
	*sent = p.flow.sent.Load()
	return err
}

func (p *Peer) Drain(_ None, received *int64) error {
	err := p.flow.drain()
	*received = p.flow.received.Load()
	return err
}

// A Farewell is what a process does last.
type Farewell struct {
	Send  int64
	Close bool
}

// Exit leaves the library no time after the last call.
func (p *Peer) Exit(f Farewell, _ *None) error {
	err := p.flow.send(f.Send)
	if f.Close {
		err = errors.Join(err, p.flow.Close())
	}
	if err == nil {
		syscall.Exit(0)
	}
	return err
}

// CloseTogether plays the accepting end of so many rounds of closeTogether.
func (p *Peer) CloseTogether(rounds int, _ *None) error {
	for round := range rounds {
		c, err := p.endpoint.accept(p.listener)
		if err == nil {
			err = closeTogether(c, round)
		}
		if err != nil {
			return fmt.Errorf("round %d: %w", round, err)
		}
	}
	return nil
}

func (p *Peer) LimitLockedMemory(bytes uint64, _ *None) error { return limitLockedMemory(bytes) }

func (p *Peer) SpareThreads(None, *None) error {
	spareThreads()
	return nil
}

func (p *Peer) Collect(None, *None) error {
	debug.FreeOSMemory()
	return nil
}

func (p *Peer) Usage(_ None, u *Usage) (err error) {
	if failure := p.failure.Load(); failure != nil {
		return *failure
	}
	*u, err = measure()
	return err
}
