package conformance

import (
	"errors"
	"net"
	"sync/atomic"
	"syscall"
)

func closingTests() []test {
	return []test{
		{name: "WriteThenClose", body: writeThenClose},
		{name: "CloseWithFullBuffers", body: bothWays(closeWithFullBuffers)},
		{name: "CloseUnderExpiredDeadline", body: closeUnderExpiredDeadline},
		{name: "EndOfStream", body: bothWays(endOfStream)},
		{name: "CloseDuringCall", body: closeDuringCall},
		{name: "CallAfterClose", body: bothWays(callAfterClose)},
		{name: "SeveralCloses", body: bothWays(severalCloses)},
		{name: "CloseWrite", body: bothWays(halfClose)},
		{name: "WriteAfterCloseWrite", body: bothWays(writeAfterCloseWrite)},
		{name: "WriteDuringCloseWrite", body: writeDuringCloseWrite},
		{name: "CloseRead", body: bothWays(closeRead)},
		{name: "WriteToClosedPeer", body: bothWays(writeToClosedPeer)},
		{name: "PeerClosesDuringWrite", body: peerClosesDuringWrite},
		{name: "CloseWithUnreadData", body: bothWays(closeWithUnreadData)},
		{name: "CloseWithoutLinger", body: bothWays(closeWithoutLinger)},
	}
}

func writeThenClose(s *scope) {
	for _, size := range []int{0, 1, 1000, 40000, s.count(2<<20, 300000)} {
		bothWays(func(s *scope, a, b net.Conn) {
			s.all(func() {
				s.send(a, 0, size)
				s.ok("Close", a.Close())
			}, func() {
				s.receive(b, 0, size)
				s.wantEOF(b)
			})
		})(s)
	}
}

// The peer reads nothing until Close has returned.
func closeWithFullBuffers(s *scope, a, b net.Conn) {
	n := s.fill(a)
	s.ok("Close", a.Close())
	s.settle()
	s.receive(b, 0, n)
	s.wantEOF(b)
}

func closeUnderExpiredDeadline(s *scope) {
	a, b := s.pair()
	n := s.fill(a)
	s.ok("SetDeadline", a.SetDeadline(past()))
	s.ok("Close", a.Close())
	s.receive(b, 0, n)
	s.wantEOF(b)
}

func endOfStream(s *scope, a, b net.Conn) {
	s.send(a, 0, 10)
	s.ok("Close", a.Close())
	s.settle()
	s.receive(b, 0, 10)
	for range 3 {
		s.wantEOF(b)
	}
	s.settle()
	s.wantEOF(b)
	s.ok("Close", b.Close())
}

func closeDuringCall(s *scope) {
	a, _ := s.pair()
	reads := []*call{s.startRead(a), s.startRead(a)}
	writes := []*flood{s.blockedWrite(a), s.startFlood(a)}
	s.settle()
	s.ok("Close", a.Close())
	for _, r := range reads {
		_, err := r.result()
		s.wantClosed("read", err)
	}
	for _, w := range writes {
		_, err := w.result()
		s.wantClosed("write", err)
	}
}

func callAfterClose(s *scope, a, b net.Conn) {
	s.send(b, 0, 100)
	s.receive(a, 0, 1)
	s.ok("SetDeadline", a.SetDeadline(past()))
	s.ok("Close", a.Close())

	s.wantClosed("read", s.readErr(a))
	s.wantClosed("write", s.writeErr(a))
	_, err := a.Read(nil)
	s.wantClosed("read", err)
	_, err = a.Write(nil)
	s.wantClosed("write", err)
	s.wantClosed("set", a.SetDeadline(distant()))
	s.wantClosed("set", a.SetReadDeadline(distant()))
	s.wantClosed("set", a.SetWriteDeadline(distant()))
	if c, ok := a.(closeWriter); ok {
		s.wantClosed("close", c.CloseWrite())
	}
	if c, ok := a.(closeReader); ok {
		s.wantClosed("close", c.CloseRead())
	}
	if c, ok := a.(lingerer); ok {
		s.wantClosed("set", c.SetLinger(0))
	}
}

func severalCloses(s *scope, a, b net.Conn) {
	var succeeded atomic.Int32
	s.each(8, func(int) {
		if err := a.Close(); err != nil {
			s.wantClosed("close", err)
		} else {
			succeeded.Add(1)
		}
	})
	s.wantCount("Closes that returned nil", int(succeeded.Load()), 1)
	s.wantClosed("close", a.Close())
	s.wantEOF(b)
}

func halfClose(s *scope, a, b net.Conn) {
	n := s.fill(a)
	s.closeWrite(a)
	s.receive(b, 0, n)
	s.wantEOF(b)
	s.transfer(b, a, n+s.count(1<<20, chunk)) // more than the buffers hold
	s.wantEOF(b)
	s.ok("Close", b.Close())
	s.wantEOF(a)
}

func writeAfterCloseWrite(s *scope, a, b net.Conn) {
	s.closeWrite(a)
	for range 2 {
		s.wantErrno("write", s.writeErr(a), syscall.EPIPE)
	}
	s.wantEOF(b)
	s.transfer(b, a, 100)
}

func writeDuringCloseWrite(s *scope) {
	a, b := s.pair()
	f := s.blockedWrite(a)
	s.closeWrite(a)
	n, err := f.result()
	s.wantErrno("write", err, syscall.EPIPE)
	s.receive(b, 0, n)
	s.wantEOF(b)
}

func closeRead(s *scope, a, b net.Conn) {
	c := need[closeReader](s, a, "CloseRead")
	blocked := s.spawn(func() { s.wantEOF(a) })
	s.settle()
	s.ok("CloseRead", c.CloseRead())
	blocked.join()
	s.wantEOF(a)
	s.transfer(a, b, s.count(1<<20, 300000))
}

func writeToClosedPeer(s *scope, a, b net.Conn) {
	s.ok("Close", b.Close())
	s.wantEOF(a)
	var err error
	s.eventually(func() error {
		if _, err = a.Write([]byte{0}); err == nil {
			return errors.New("Write to a closed peer succeeds")
		}
		return nil
	})
	s.wantErrno("write", err, syscall.EPIPE, syscall.ECONNRESET)
	s.wantErrno("write", s.writeErr(a), syscall.EPIPE, syscall.ECONNRESET)
}

func peerClosesDuringWrite(s *scope) {
	a, b := s.pair()
	f := s.blockedWrite(a)
	s.ok("Close", b.Close())
	_, err := f.result()
	s.wantErrno("write", err, syscall.EPIPE, syscall.ECONNRESET)
}

func (s *scope) wantReset(c net.Conn) {
	s.wantErrno("read", s.readErr(c), syscall.ECONNRESET)
	s.wantErrno("write", s.writeErr(c), syscall.EPIPE)
}

// closeUnread closes a with bytes from b that have arrived and were not read.
func (s *scope) closeUnread(a, b net.Conn) {
	s.send(b, 0, 100)
	s.receive(a, 0, 1)
	s.ok("Close", a.Close())
}

func closeWithUnreadData(s *scope, a, b net.Conn) {
	s.closeUnread(a, b)
	s.wantReset(b)
}

func closeWithoutLinger(s *scope, a, b net.Conn) {
	s.ok("SetLinger", need[lingerer](s, a, "SetLinger").SetLinger(0))
	blocked := s.spawn(func() { s.wantReset(b) })
	s.settle()
	s.ok("Close", a.Close())
	blocked.join()
}
