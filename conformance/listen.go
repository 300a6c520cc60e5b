package conformance

import (
	"context"
	"errors"
	"io"
	"net"
	"syscall"
	"time"
)

func listenTests() []test {
	return []test{
		{name: "Addresses", body: addresses},
		{name: "ListenerAddr", body: listenerAddr},
		{name: "DialBeforeAccept", body: dialBeforeAccept},
		{name: "ServerSpeaksFirst", body: serverSpeaksFirst},
		{name: "ClientStallsOrAborts", body: clientStallsOrAborts},
		{name: "NobodyListening", body: nobodyListening, alone: true},
		{name: "DialContext", body: dialContext},
		{name: "PortTaken", body: portTaken},
		{name: "ListenerClose", body: listenerClose},
		{name: "ListenerCloseResetsQueue", body: listenerCloseResetsQueue},
		{name: "ListenAgain", body: listenAgain, alone: true},
		{name: "MalformedArguments", body: malformedArguments},
	}
}

// tcpAddr wants a *net.TCPAddr with a real port, and returns it.
func (s *scope) tcpAddr(what string, a net.Addr) *net.TCPAddr {
	ta, ok := a.(*net.TCPAddr)
	if !ok || ta == nil || ta.Port == 0 || ta.IP == nil || ta.IP.IsUnspecified() {
		s.fatalf("%s is %T (%v); want a *net.TCPAddr with an IP address and a port", what, a, a)
	}
	return ta
}

func (s *scope) wantAddr(what string, got net.Addr, want string) {
	if s.tcpAddr(what, got).String() != want {
		s.fatalf("%s is %v; want %s", what, got, want)
	}
}

func addresses(s *scope) {
	ln := s.listen()
	listening := ln.Addr().String()
	clients := make(map[string][2]net.Conn)
	for range 8 {
		a, b := s.connect(ln)
		from := s.tcpAddr("the client's LocalAddr", a.LocalAddr()).String()
		if _, taken := clients[from]; taken || from == listening {
			s.fatalf("two ends have the address %s", from)
		}
		clients[from] = [2]net.Conn{a, b}
	}
	for from, ends := range clients {
		a, b := ends[0], ends[1]
		mirrored := func() {
			s.wantAddr("the client's LocalAddr", a.LocalAddr(), from)
			s.wantAddr("the server's RemoteAddr", b.RemoteAddr(), from)
			s.wantAddr("the client's RemoteAddr", a.RemoteAddr(), listening)
			s.wantAddr("the server's LocalAddr", b.LocalAddr(), listening)
		}
		mirrored()
		s.closeUnread(a, b)
		_ = s.readErr(b) // waits for the reset, which has its own test
		mirrored()
		s.ok("Close", b.Close())
		mirrored()
	}
}

func listenerAddr(s *scope) {
	ln := s.listen()
	addr := s.tcpAddr("the listener's Addr", ln.Addr())
	if !addr.IP.Equal(net.ParseIP(s.network.Host)) {
		s.fatalf("the listener's Addr is %v; want the host %s", addr, s.network.Host)
	}
	address := addr.String()
	s.exchange(s.connectWith(s.ctx, addr.Network(), ln))
	family := "tcp6"
	if addr.IP.To4() != nil {
		family = "tcp4"
	}
	s.exchange(s.connectWith(s.ctx, family, ln))
	s.ok("Close", ln.Close())
	s.wantAddr("a closed listener's Addr", ln.Addr(), address)
}

func dialBeforeAccept(s *scope) {
	const size = 16 << 10
	ln := s.listen()
	a := s.dial(ln)
	s.send(a, 0, size)
	s.ok("Close", a.Close())
	s.settle()
	b := s.accept(ln)
	s.receive(b, 0, size)
	s.wantEOF(b)
}

func serverSpeaksFirst(s *scope) {
	client, server := s.pair()
	s.exchange(server, client)
}

func clientStallsOrAborts(s *scope) {
	ln := s.listen()
	troublemakers := func() {
		s.each(s.count(12, 3), func(i int) {
			switch i % 3 {
			case 0:
				s.dial(ln)
			case 1:
				c := s.dial(ln)
				if l, ok := c.(lingerer); ok {
					s.ok("SetLinger", l.SetLinger(0))
				}
				s.ok("Close", c.Close())
			default:
				ctx, cancel := context.WithTimeout(s.ctx, time.Duration(i)*50*time.Microsecond)
				defer cancel()
				if c, err := s.network.Dial(ctx, "tcp", ln.Addr().String()); err == nil {
					s.ok("Close", s.adopt(c).Close())
				}
			}
		})
	}
	troublemakers() // these are queued before the first Accept
	server := s.start(func() (int, error) {
		for {
			c, err := ln.Accept()
			if err != nil {
				return 0, err
			}
			s.adopt(c)
			s.start(func() (int, error) { return echoOnce(c) })
		}
	})
	s.all(troublemakers, func() {
		for i := range 3 {
			c := s.dial(ln)
			s.send(c, i, 1)
			echoed := s.spawn(func() { s.receive(c, i, 1) })
			select {
			case <-echoed.done:
			case <-server.done:
			case <-s.ctx.Done():
			}
			server.pending("Accept")
		}
	})
	s.settle()
	server.pending("Accept")
}

func echoOnce(c net.Conn) (int, error) {
	buf := make([]byte, 1)
	if _, err := io.ReadFull(c, buf); err != nil {
		return 0, err
	}
	return c.Write(buf)
}

// dialErr makes a Dial that must give no connection, and returns its error.
func (s *scope) dialErr(ctx context.Context, network, address string) error {
	c, err := s.network.Dial(ctx, network, address)
	if err == nil {
		s.own(c)
	}
	if c != nil {
		s.fatalf("Dial(%q, %q) gave a %T and %v; want a nil interface", network, address, c, err)
	}
	return err
}

// listenErr is dialErr for Listen.
func (s *scope) listenErr(network, address string) error {
	ln, err := s.network.Listen(network, address)
	if err == nil {
		s.own(ln)
	}
	if ln != nil {
		s.fatalf("Listen(%q, %q) gave a %T and %v; want a nil interface", network, address, ln, err)
	}
	return err
}

func nobodyListening(s *scope) {
	ln := s.listen()
	s.connect(ln) // on TCP, this keeps the port from being given to anyone else
	s.ok("Close", ln.Close())
	s.wantErrno("dial", s.dialErr(s.ctx, "tcp", ln.Addr().String()), syscall.ECONNREFUSED)
}

func dialContext(s *scope) {
	ln := s.listen()
	ctx, cancel := context.WithCancel(s.ctx)
	defer cancel()
	a, b := s.connectWith(ctx, "tcp", ln)
	cancel()
	s.settle()
	s.exchange(a, b)

	err := s.dialErr(ctx, "tcp", ln.Addr().String())
	s.wantIs("Dial", s.wantOp("dial", err), context.Canceled)

	expired, stop := context.WithDeadline(s.ctx, past())
	defer stop()
	oe := s.wantOp("dial", s.dialErr(expired, "tcp", ln.Addr().String()))
	s.wantIs("Dial", oe, context.DeadlineExceeded)
	if !oe.Timeout() {
		s.fatalf("%v: want Timeout", oe)
	}

	// A dial's deadline does not become the connection's.
	for lead := 2 * s.moment(); !outlivesDialDeadline(s, lead); {
		lead *= 2
	}
}

// outlivesDialDeadline returns false if the dial itself needed more time.
func outlivesDialDeadline(s *scope, lead time.Duration) bool {
	ln := s.listen()
	deadline := time.Now().Add(lead)
	ctx, cancel := context.WithDeadline(s.ctx, deadline)
	defer cancel()
	a, err := s.network.Dial(ctx, "tcp", ln.Addr().String())
	if err != nil && !time.Now().Before(deadline) {
		return false
	}
	s.ok("Dial", err)
	s.adopt(a)
	b := s.accept(ln)
	s.sleep(time.Until(deadline) + s.moment())
	s.exchange(a, b)
	return true
}

func portTaken(s *scope) {
	ln := s.listen()
	s.wantErrno("listen", s.listenErr("tcp", ln.Addr().String()), syscall.EADDRINUSE)
	s.exchange(s.connect(ln))
}

func listenerClose(s *scope) {
	ln := s.listen()
	a, b := s.connect(ln)
	accepts := []*call{s.startAccept(ln), s.startAccept(ln)}
	s.settle()
	s.ok("Close", ln.Close())
	for _, c := range accepts {
		_, err := c.result()
		s.wantClosed("accept", err)
	}
	s.wantClosed("accept", s.acceptErr(ln))
	s.wantClosed("close", ln.Close())
	s.settle()
	s.exchange(a, b)
	s.transfer(b, a, s.count(1<<20, 300000))
}

func listenerCloseResetsQueue(s *scope) {
	ln := s.listen()
	queued := []net.Conn{s.dial(ln), s.dial(ln)}
	s.settle()
	s.ok("Close", ln.Close())
	s.wantClosed("accept", s.acceptErr(ln))
	for _, c := range queued {
		s.wantErrno("read", s.readErr(c), syscall.ECONNRESET)
	}
}

func listenAgain(s *scope) {
	ln := s.listen()
	for range 3 {
		a, b := s.connect(ln)
		s.ok("Close", ln.Close())
		ln = s.listenOn(ln.Addr().String())
		s.exchange(a, b)
	}
	s.exchange(s.connect(ln))
}

func malformedArguments(s *scope) {
	host := s.network.Host
	both := func(network, address string) []*net.OpError {
		return []*net.OpError{
			s.wantOp("listen", s.listenErr(network, address)),
			s.wantOp("dial", s.dialErr(s.ctx, network, address)),
		}
	}
	for _, address := range []string{host, net.JoinHostPort(host, "65536"), net.JoinHostPort(host, "-1"), "[" + host + ":0"} {
		for _, err := range both("tcp", address) {
			if !errors.As(err, new(*net.AddrError)) {
				s.fatalf("address %q: got %v; want a *net.AddrError inside", address, err)
			}
		}
	}
	for _, network := range []string{"", "tcp5"} {
		for _, err := range both(network, net.JoinHostPort(host, "0")) {
			if !errors.As(err, new(net.UnknownNetworkError)) {
				s.fatalf("network %q: got %v; want a net.UnknownNetworkError inside", network, err)
			}
		}
	}
}
