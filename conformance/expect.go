package conformance

import (
	"errors"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"syscall"
)

func (s *scope) ok(what string, err error) {
	if err != nil {
		s.fatalf("%s: %v", what, err)
	}
}

func (s *scope) wantCount(what string, got, want int) {
	if got != want {
		s.fatalf("%s: the count is %d; want %d", what, got, want)
	}
}

func (s *scope) wantIs(what string, err, cause error) {
	if !errors.Is(err, cause) {
		s.fatalf("%s: got %v; want an error that wraps %q", what, err, cause)
	}
}

// wantOp wants err itself to be a *net.OpError, as net/http does.
func (s *scope) wantOp(op string, err error) *net.OpError {
	oe, ok := err.(*net.OpError) //nolint:errorlint // a wrapped one is wrong
	if !ok || oe.Op != op {
		s.fatalf("got %T (%v); want a *net.OpError with Op %q", err, err, op)
	}
	return oe
}

// wantErrno wants one of the errnos, inside an *os.SyscallError.
func (s *scope) wantErrno(op string, err error, errnos ...syscall.Errno) {
	oe := s.wantOp(op, err)
	if !slices.ContainsFunc(errnos, func(e syscall.Errno) bool { return errors.Is(err, e) }) {
		s.fatalf("got %v; want one of %q", err, errnos)
	}
	if !errors.As(err, new(*os.SyscallError)) {
		s.fatalf("%v holds no *os.SyscallError", err)
	}
	if oe.Timeout() || oe.Temporary() {
		s.fatalf("%v claims to be a timeout or temporary", err)
	}
}

func (s *scope) wantTimeout(op string, err error) {
	oe := s.wantOp(op, err)
	s.wantIs(op, err, os.ErrDeadlineExceeded)
	if !oe.Timeout() || !oe.Temporary() || !strings.HasSuffix(err.Error(), "i/o timeout") {
		s.fatalf(`%v: want Timeout, Temporary and a text that ends "i/o timeout"`, err)
	}
}

func (s *scope) wantClosed(op string, err error) {
	oe := s.wantOp(op, err)
	s.wantIs(op, err, net.ErrClosed)
	if oe.Timeout() || !strings.HasSuffix(err.Error(), "use of closed network connection") {
		s.fatalf(`%v: want no Timeout, and a text that ends "use of closed network connection"`, err)
	}
}

func isEOF(err error) bool {
	return err == io.EOF // a wrapped one is wrong
}

// readErr makes a Read that must give no bytes, and returns its error.
func (s *scope) readErr(c net.Conn) error {
	n, err := c.Read(make([]byte, 64))
	s.wantCount("a Read that should give no bytes", n, 0)
	return err
}

// writeErr makes a Write that must take no bytes, and returns its error.
func (s *scope) writeErr(c net.Conn) error {
	n, err := c.Write([]byte("refused"))
	s.wantCount("a Write that should take no bytes", n, 0)
	return err
}

func (s *scope) wantEOF(c net.Conn) {
	if err := s.readErr(c); !isEOF(err) {
		s.fatalf("Read gave %T (%v); want a bare io.EOF", err, err)
	}
}

// acceptErr makes an Accept that must give no connection, and returns its error.
func (s *scope) acceptErr(ln net.Listener) error {
	c, err := ln.Accept()
	if c != nil {
		s.fatalf("Accept gave a %T and %v; want a nil interface", c, err)
	}
	return err
}
