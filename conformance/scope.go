package conformance

import (
	"context"
	"fmt"
	"io"
	"net"
	"path"
	"runtime"
	"runtime/pprof"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

// A scope owns one test's goroutines and connections.
//
// The test's own goroutine only supervises, so no call that is stuck can hang
// it. Any other goroutine may fail the test, which stops the rest as soon as they
// next use the scope. A test's body can therefore make plain blocking calls.
type scope struct {
	t        *testing.T
	network  Network
	timeouts timeouts

	ctx      context.Context // done when the test is over
	cancel   context.CancelFunc
	requests chan func() // run on the test's goroutine
	wg       sync.WaitGroup

	mu      sync.Mutex
	closers []io.Closer
}

func newScope(t *testing.T, n Network, limits timeouts) *scope {
	ctx, cancel := context.WithCancel(context.Background())
	return &scope{t: t, network: n, timeouts: limits, ctx: ctx, cancel: cancel, requests: make(chan func())}
}

// supervise runs body in a new goroutine and serves it until it returns.
func (s *scope) supervise(body func()) {
	c := s.spawn(body)
	limit := time.NewTimer(s.timeouts.test)
	defer limit.Stop()
	for {
		select {
		case <-c.done:
			return
		case f := <-s.requests:
			f()
		case <-limit.C:
			s.t.Fatalf("stuck: the test has not ended after %v\n%s", s.timeouts.test, goroutines())
		}
	}
}

// end closes what the test opened and waits for its goroutines.
func (s *scope) end() {
	s.cancel()
	s.mu.Lock()
	for _, c := range s.closers {
		s.wg.Go(func() { _ = c.Close() })
	}
	s.closers = nil
	s.mu.Unlock()

	done := make(chan struct{})
	go func() {
		s.wg.Wait()
		close(done)
	}()
	limit := s.timeouts.test
	if s.t.Failed() {
		limit /= 10
	}
	select {
	case <-done:
	case <-time.After(limit):
		s.t.Errorf("stuck: calls have not returned %v after everything was closed\n%s", limit, goroutines())
	}
}

func goroutines() string {
	var b strings.Builder
	_ = pprof.Lookup("goroutine").WriteTo(&b, 1) // a Builder cannot fail
	return b.String()
}

// own has c closed when the test ends.
func (s *scope) own(c io.Closer) {
	s.mu.Lock()
	over := s.ctx.Err() != nil
	if !over {
		s.closers = append(s.closers, c)
	}
	s.mu.Unlock()
	if over {
		_ = c.Close()
		runtime.Goexit()
	}
}

// await waits for ch, or ends the calling goroutine if the test ends first.
func await[T any](s *scope, ch <-chan T) T {
	var v T
	select {
	case v = <-ch:
	case <-s.ctx.Done():
		runtime.Goexit()
	}
	return v
}

// onTest runs f on the test's goroutine, where it may call Fatal or Skip.
func (s *scope) onTest(f func(*testing.T)) {
	done := make(chan struct{})
	select {
	case s.requests <- func() { f(s.t); close(done) }:
	case <-s.ctx.Done():
	}
	await(s, done)
}

func (s *scope) fatalf(format string, args ...any) {
	msg := fmt.Sprintf(format, args...) + callers()
	s.onTest(func(t *testing.T) { t.Fatal(msg) })
}

func (s *scope) skip(reason string) {
	s.onTest(func(t *testing.T) { t.Skip(reason) })
}

// callers lists the lines of the suite that led to a failure.
func callers() string {
	_, self, _, _ := runtime.Caller(0)
	var b strings.Builder
	for i := 1; ; i++ {
		_, file, line, ok := runtime.Caller(i)
		if !ok {
			return b.String()
		}
		if file != self && path.Dir(file) == path.Dir(self) {
			fmt.Fprintf(&b, "\n\tat %s:%d", path.Base(file), line)
		}
	}
}

// A call is an operation that runs in the background.
type call struct {
	s    *scope
	done chan struct{}
	n    int
	err  error
}

func (s *scope) start(f func() (int, error)) *call {
	c := &call{s: s, done: make(chan struct{})}
	s.wg.Go(func() {
		c.n, c.err = f()
		close(c.done)
	})
	return c
}

func (s *scope) spawn(f func()) *call {
	return s.start(func() (int, error) { f(); return 0, nil })
}

func (c *call) join() { await(c.s, c.done) }

func (c *call) result() (int, error) {
	c.join()
	return c.n, c.err
}

// pending fails the test if the call has returned.
func (c *call) pending(what string) {
	select {
	case <-c.done:
		c.s.fatalf("%s returned %d, %v; want it to block", what, c.n, c.err)
	default:
	}
}

// all runs the functions at once and waits for them.
func (s *scope) all(fs ...func()) {
	s.each(len(fs), func(i int) { fs[i]() })
}

// each runs f(0) to f(n-1) at once and waits for them.
func (s *scope) each(n int, f func(i int)) {
	calls := make([]*call, n)
	for i := range calls {
		calls[i] = s.spawn(func() { f(i) })
	}
	for _, c := range calls {
		c.join()
	}
}

func (s *scope) sleep(d time.Duration) { await(s, time.After(d)) }

// moment is usually long enough for a call to block or for bytes to arrive. If it
// is too short, a test may miss a fault, but it never fails for that reason.
func (s *scope) moment() time.Duration {
	if s.network.Slow {
		return 100 * time.Millisecond
	}
	return 15 * time.Millisecond
}

func (s *scope) settle() { s.sleep(s.moment()) }

// eventually polls f until it returns nil.
func (s *scope) eventually(f func() error) {
	if err := testkit.Poll(s.timeouts.settling, func() error {
		s.settle() // This also ends the goroutine if the test is over.
		return f()
	}); err != nil {
		s.fatalf("still after %v: %v", s.timeouts.settling, err)
	}
}

// count chooses between a full size and that for a slow or short run.
func (s *scope) count(full, small int) int {
	if s.network.Slow || testing.Short() {
		return small
	}
	return full
}

func (s *scope) listen() net.Listener {
	return s.listenOn(net.JoinHostPort(s.network.Host, "0"))
}

func (s *scope) listenOn(address string) net.Listener {
	ln, err := s.network.Listen("tcp", address)
	s.ok("Listen", err)
	s.own(ln)
	return ln
}

// adopt runs Network.Check on one end of a new connection, and has it closed when
// the test ends.
func (s *scope) adopt(c net.Conn) net.Conn {
	s.own(c)
	if s.network.Check != nil {
		s.onTest(func(t *testing.T) { s.network.Check(t, c) })
	}
	return c
}

func (s *scope) dial(ln net.Listener) net.Conn { return s.dialWith(s.ctx, "tcp", ln) }

func (s *scope) dialWith(ctx context.Context, network string, ln net.Listener) net.Conn {
	c, err := s.network.Dial(ctx, network, ln.Addr().String())
	s.ok("Dial", err)
	return s.adopt(c)
}

func (s *scope) accept(ln net.Listener) net.Conn {
	c, err := ln.Accept()
	s.ok("Accept", err)
	return s.adopt(c)
}

func (s *scope) connect(ln net.Listener) (client, server net.Conn) {
	return s.connectWith(s.ctx, "tcp", ln)
}

// connectWith accepts while it dials, so that a network whose Dial waits for Accept
// fails only the tests that are about that.
func (s *scope) connectWith(ctx context.Context, network string, ln net.Listener) (client, server net.Conn) {
	s.all(func() { client = s.dialWith(ctx, network, ln) }, func() { server = s.accept(ln) })
	return client, server
}

func (s *scope) pair() (client, server net.Conn) { return s.connect(s.listen()) }

// bothWays runs f on two connections, with a as the end that dialled and as the
// end that accepted.
func bothWays(f func(s *scope, a, b net.Conn)) func(*scope) {
	return func(s *scope) {
		client1, server1 := s.pair()
		client2, server2 := s.pair()
		s.all(func() { f(s, client1, server1) }, func() { f(s, server2, client2) })
	}
}

// The optional methods.
type (
	closeWriter interface{ CloseWrite() error }
	closeReader interface{ CloseRead() error }
	lingerer    interface{ SetLinger(sec int) error }
	deadliner   interface{ SetDeadline(t time.Time) error }
)

// need returns v's optional method, or skips the test.
func need[T any](s *scope, v io.Closer, method string) T {
	m, ok := v.(T)
	if !ok {
		s.skip(fmt.Sprintf("%T has no %s method", v, method))
	}
	return m
}

func (s *scope) closeWrite(c net.Conn) {
	s.ok("CloseWrite", need[closeWriter](s, c, "CloseWrite").CloseWrite())
}
