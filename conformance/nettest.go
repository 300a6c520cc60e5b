package conformance

import (
	"net"
	"testing"
	"time"

	"golang.org/x/net/nettest"
)

func runNettest(t *testing.T, n Network, limits timeouts) {
	nettest.TestConn(t, func() (c1, c2 net.Conn, stop func(), err error) {
		s := newScope(t, n, limits)
		t.Cleanup(s.end) // for a failure before nettest has stop
		s.supervise(func() { c1, c2 = s.pair() })
		abandoned := make(chan struct{})
		stop = func() {
			s.end()
			close(abandoned)
		}
		return abandonable{c1, abandoned}, abandonable{c2, abandoned}, stop, nil
	})
}

// abandonable lets nettest end, and fail, when even Close does not free a call.
type abandonable struct {
	net.Conn
	abandoned <-chan struct{}
}

func (c abandonable) Read(p []byte) (int, error)  { return c.do(c.Conn.Read, p) }
func (c abandonable) Write(p []byte) (int, error) { return c.do(c.Conn.Write, p) }

func (c abandonable) Close() error {
	_, err := c.do(func([]byte) (int, error) { return 0, c.Conn.Close() }, nil)
	return err
}

func (c abandonable) do(f func([]byte) (int, error), p []byte) (int, error) {
	var n int
	done := make(chan error, 1)
	go func() {
		var err error
		n, err = f(p)
		done <- err
	}()
	select {
	case err := <-done:
		return n, err
	case <-c.abandoned:
	}
	// A call that Close has freed may be on its way out.
	select {
	case err := <-done:
		return n, err
	case <-time.After(30 * time.Second):
		return 0, net.ErrClosed
	}
}
