package twohosts

import (
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/sdp"
)

// An Outcome is how a call on a connection ended.
type Outcome struct {
	Span
	Bytes     int64
	Err       string // empty after success
	Errno     syscall.Errno
	EOF       bool
	Timeout   bool
	LastWrite time.Time // when a Send began its last Write
}

func outcome(start time.Time, n int64, err error) Outcome {
	o := Outcome{Span: since(start), Bytes: n, EOF: err == io.EOF, Timeout: os.IsTimeout(err)}
	if err != nil {
		o.Err = err.Error()
		o.Errno, _ = errors.AsType[syscall.Errno](err)
	}
	return o
}

// An acceptor accepts all that comes, so that nothing goes unseen.
type acceptor struct {
	net.Listener
	conns chan net.Conn
	count atomic.Int64
	err   error // set before conns is closed
}

func (l *acceptor) run() {
	defer close(l.conns)
	for {
		c, err := l.Accept()
		if err != nil {
			l.err = err
			return
		}
		l.count.Add(1)
		l.conns <- c
	}
}

type ListenOrder struct {
	Network, Address string
	Plain            bool // use package net
	HTTP             bool // serve HTTP, in place of taking Accept orders
}

type Listening struct {
	ID   int
	Port uint16
}

func (a *Agent) Listen(order ListenOrder, reply *Listening) error {
	listen := sdp.Listen
	if order.Plain {
		listen = net.Listen
	}
	ln, err := listen(order.Network, order.Address)
	if err != nil {
		return err
	}
	l := &acceptor{Listener: ln, conns: make(chan net.Conn, 1024)}
	if order.HTTP {
		go serveHTTP(ln)
	} else {
		go l.run()
	}
	*reply = Listening{a.listeners.add(l), addrPort(ln.Addr()).Port()}
	return nil
}

func (a *Agent) CloseListener(id int, _ *struct{}) error { return a.listeners.get(id).Close() }

// Accepted returns how many connections a listener has had.
func (a *Agent) Accepted(id int, n *int64) error {
	*n = a.listeners.get(id).count.Load()
	return nil
}

// Accept returns a listener's next connection.
func (a *Agent) Accept(id int, end *End) error {
	l := a.listeners.get(id)
	c, ok := <-l.conns
	if !ok {
		return l.err
	}
	*end = a.adopt(c)
	return nil
}

// A stream is a connection that carries the pattern each way.
type stream struct {
	net.Conn
	in, out   pattern
	lastWrite time.Time
}

func (s *stream) Write(b []byte) (int, error) {
	s.lastWrite = time.Now()
	return s.Conn.Write(b)
}

// An End describes a stream.
type End struct {
	ID            int
	Transport     string
	Local, Remote netip.AddrPort
}

func (a *Agent) adopt(c net.Conn) End {
	return End{a.conns.add(&stream{Conn: c}), sdp.TransportOf(c).String(), addrPort(c.LocalAddr()), addrPort(c.RemoteAddr())}
}

func addrPort(a net.Addr) netip.AddrPort {
	p := a.(*net.TCPAddr).AddrPort()
	return netip.AddrPortFrom(p.Addr().Unmap(), p.Port())
}

type DialOrder struct {
	Address    string
	Transports []sdp.Transport
	Timeout    time.Duration
}

type Dialed struct {
	Outcome   Outcome
	End       End
	Fallbacks []string // the reasons that ReadStats counted meanwhile
}

func (a *Agent) Dial(order DialOrder, reply *Dialed) error {
	d := sdp.Dialer{Transports: order.Transports, Timeout: order.Timeout}
	before := sdp.ReadStats().Fallbacks
	start := time.Now()
	c, err := d.Dial("tcp", order.Address)
	reply.Outcome = outcome(start, 0, err)
	if err == nil {
		reply.End = a.adopt(c)
	}
	for reason, n := range sdp.ReadStats().Fallbacks {
		for range n - before[reason] {
			reply.Fallbacks = append(reply.Fallbacks, reason)
		}
	}
	return nil
}

// A Sequel is what follows a successful Send at once.
type Sequel int

const (
	stayOpen Sequel = iota
	closeWrite
	closeAndExit
)

type Transfer struct {
	ID    int
	Bytes int64
	Then  Sequel
}

// Send writes the next bytes of the pattern.
func (a *Agent) Send(order Transfer, reply *Outcome) error {
	s, start := a.conns.get(order.ID), time.Now()
	n, err := io.CopyN(s, &s.out, order.Bytes)
	switch {
	case err != nil:
	case order.Then == closeWrite:
		err = s.Conn.(interface{ CloseWrite() error }).CloseWrite()
	case order.Then == closeAndExit:
		if err = s.Close(); err == nil {
			os.Exit(0)
		}
	}
	*reply = outcome(start, n, err)
	reply.LastWrite = s.lastWrite
	return nil
}

// Receive reads the next bytes, and checks them against the pattern.
func (a *Agent) Receive(order Transfer, reply *Outcome) error {
	s, start := a.conns.get(order.ID), time.Now()
	n, err := io.CopyN(&s.in, s, order.Bytes)
	*reply = outcome(start, n, err)
	return nil
}

// Received returns how many bytes a stream has read so far.
func (a *Agent) Received(id int, n *int64) error {
	*n = a.conns.get(id).in.offset.Load()
	return nil
}

func (a *Agent) Close(id int, reply *Outcome) error {
	start := time.Now()
	*reply = outcome(start, 0, a.conns.get(id).Close())
	return nil
}

type KeepAliveOrder struct {
	ID     int
	Config net.KeepAliveConfig
}

func (a *Agent) SetKeepAlive(order KeepAliveOrder, reply *Span) error {
	start := time.Now()
	err := a.conns.get(order.ID).Conn.(*sdp.Conn).SetKeepAliveConfig(order.Config)
	*reply = since(start)
	return err
}

// RDMAStats returns the process's counters for the rdma transport.
func (*Agent) RDMAStats(_ struct{}, stats *sdp.TransportStats) error {
	*stats = sdp.ReadStats().Transports[sdp.RDMA]
	return nil
}
