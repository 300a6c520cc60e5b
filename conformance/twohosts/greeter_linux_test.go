package twohosts

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
	"github.com/sdpnet/sdpnet/sdp"
)

// These commands are a server that tells each client how long ago its Listen returned, and a client
// that keeps dialling it. The client can so tell which dials began after that, with no common clock.

// A Greeter says how to listen.
type Greeter struct {
	Address   string
	ReusePort bool
}

var greeter atomic.Pointer[sdp.Listener]

var greet = agent.DefineAction("Greet", func(g Greeter) error {
	var config sdp.ListenConfig
	if g.ReusePort {
		config.Control = func(_, _ string, raw syscall.RawConn) (err error) {
			return errors.Join(raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEPORT, 1) }), err)
		}
	}
	ln, err := config.Listen(context.Background(), "tcp", g.Address)
	if err != nil {
		return err
	}
	since := time.Now()
	greeter.Store(ln.(*sdp.Listener))
	agent.Serve(ln, func(c net.Conn) {
		defer c.Close()
		_ = binary.Write(c, binary.BigEndian, time.Since(since)) // The client checks.
		_, _ = io.Copy(io.Discard, c)
	})
	return nil
})

// lacks returns the error of the greeter's TransportErr.
var lacks = agent.DefineAction("Lacks", func(t sdp.Transport) error { return greeter.Load().TransportErr(t) })

// awaitServing returns when the greeter has the transport.
var awaitServing = agent.DefineAction("AwaitServing", func(t sdp.Transport) error {
	return testkit.Poll(testkit.Timeout, func() error { return greeter.Load().TransportErr(t) })
})

// A Tally counts connections by their transport.
type Tally struct {
	All         map[sdp.Transport]int
	AfterListen map[sdp.Transport]int // those whose dials are certain to have begun after Listen returned
}

var dialling struct {
	sync.Mutex
	Tally
	stop context.CancelFunc
	done sync.WaitGroup
}

// keepDialling dials every 20 ms, or as soon after as the last dial is over.
var keepDialling = agent.DefineAction("KeepDialling", func(address string) error {
	var ctx context.Context
	ctx, dialling.stop = context.WithCancel(context.Background())
	dialling.Tally = Tally{map[sdp.Transport]int{}, map[sdp.Transport]int{}}
	dialling.done.Go(func() {
		for tick := time.Tick(20 * time.Millisecond); ctx.Err() == nil; <-tick {
			start := time.Now()
			c, err := sdp.Dial("tcp", address)
			if err != nil {
				continue
			}
			transport := sdp.TransportOf(c)
			var age time.Duration
			err = binary.Read(c, binary.BigEndian, &age)
			dialling.Lock()
			if dialling.All[transport]++; err == nil && time.Since(start) < age {
				dialling.AfterListen[transport]++
			}
			dialling.Unlock()
			c.Close()
		}
	})
	return nil
})

// awaitGreetings waits until n more dials have been made after Listen returned.
var awaitGreetings = agent.DefineAction("AwaitGreetings", func(n int) error {
	count := func() (total int) {
		dialling.Lock()
		defer dialling.Unlock()
		for _, n := range dialling.AfterListen {
			total += n
		}
		return total
	}
	goal := count() + n
	return testkit.Poll(testkit.Timeout, func() error {
		if count() < goal {
			return errors.New("too few greetings")
		}
		return nil
	})
})

var stopDialling = agent.Define("StopDialling", func(agent.None) (Tally, error) {
	dialling.stop()
	dialling.done.Wait()
	return dialling.Tally, nil
})
