package sdp

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"runtime"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

// eachHandover runs a test on every transport with TCP allowed, under each Verify that a listener may have.
func eachHandover(t *testing.T, test func(t *testing.T, fx *fixture, lc *ListenConfig)) {
	run := func(verify Verify) func(*testing.T, *fixture) {
		return func(t *testing.T, fx *fixture) {
			fx.allowed = []Transport{fx.want, TCP}
			lc := fx.listenConfig()
			lc.Verify = verify
			test(t, fx, lc)
		}
	}
	eachFastTransport(t, run(0))
	t.Run("shm with a proof each", func(t *testing.T) { run(VerifyRequire)(t, localFixture(SharedMemory)) })
}

// succeed gives old's socket to a new listener.
func succeed(t *testing.T, old *Listener, lc *ListenConfig) *Listener {
	f := must[*os.File](t)(old.File())
	defer f.Close()
	ln := must[net.Listener](t)(lc.fileListener(f))
	t.Cleanup(func() { _ = ln.Close() })
	return ln.(*Listener)
}

// queue makes n connections that each write a byte, their number, and that nobody accepts.
func (fx *fixture) queue(t *testing.T, ln net.Listener, n int) (clients []net.Conn) {
	for i := range n {
		c, err := fx.dialer().Dial("tcp", ln.Addr().String())
		must[int](t)(own(t, c, err, fx.want).Write([]byte{byte(i)}))
		clients = append(clients, c)
	}
	return clients
}

// echoAll echoes on each connection of ln, until Accept reports that it has closed.
func echoAll(t *testing.T, ln net.Listener, handlers *sync.WaitGroup) (accepted int) {
	for ; ; accepted++ {
		c, err := ln.Accept()
		if err != nil {
			assert.ErrorIs(t, err, net.ErrClosed)
			return accepted
		}
		handlers.Go(func() {
			defer c.Close()
			_, _ = io.CopyN(c, struct{ io.Reader }{c}, 1) // The client finds any failure.
			_, _ = c.Read(make([]byte, 1))
		})
	}
}

func expectByte(c net.Conn, want byte) error {
	var got [1]byte
	if _, err := io.ReadFull(c, got[:]); err != nil || got[0] != want {
		return fmt.Errorf("over %v, read %d for %d: %w", TransportOf(c), got[0], want, err)
	}
	return nil
}

func TestAHandoverKeepsTheQueuedConnections(t *testing.T) {
	eachHandover(t, func(t *testing.T, fx *fixture, lc *ListenConfig) {
		old := fx.listenWith(t, lc)
		fx.connect(t, old, fx.want)
		clients := fx.queue(t, old, testkit.Size(100, 10))
		fast := len(clients)
		for range 5 {
			c, err := net.Dial("tcp", old.Addr().String())
			must[int](t)(own(t, c, err, TCP).Write([]byte{byte(len(clients))}))
			clients = append(clients, c)
		}
		successor := succeed(t, old, lc)
		require.Error(t, successor.TransportErr(fx.want))
		require.NoError(t, old.Close())

		// The successor gets the transport although the old program has yet to call Accept.
		awaitServing(t, successor, fx.want)
		var handlers sync.WaitGroup
		handlers.Go(func() { echoAll(t, successor, &handlers) })
		require.NoError(t, expectByte(fx.queue(t, successor, 1)[0], 0))

		assert.GreaterOrEqual(t, echoAll(t, old, &handlers), fast)
		for i, c := range clients {
			require.NoError(t, expectByte(c, byte(i)))
		}
		closeAll(t, successor)
	})
}

// A supervisor listens, passes the socket to a worker or an event loop, and never calls Accept.
func TestAListenerThatHasNotAcceptedLeavesClientsToTheSocket(t *testing.T) {
	eachHandover(t, func(t *testing.T, fx *fixture, lc *ListenConfig) {
		supervisor := fx.listenWith(t, lc)
		defer supervisor.Close() //nolint:errcheck // with the clean-up's, it resets what is left
		early := fx.queue(t, supervisor, 1)[0]
		f := must[*os.File](t)(supervisor.File())
		defer f.Close()
		plain := must[net.Listener](t)(net.FileListener(f))
		require.NoError(t, plain.(*net.TCPListener).SetDeadline(time.Now().Add(testkit.Timeout)))
		fx.connect(t, plain, TCP)
		require.NoError(t, plain.Close())

		worker := succeed(t, supervisor, lc)
		awaitServing(t, worker, fx.want)
		fx.connect(t, worker, fx.want)
		require.NoError(t, worker.Close())

		// It still has the client that came before, and Accept brings its transports back.
		c, err := supervisor.Accept()
		require.Equal(t, early.LocalAddr().String(), own(t, c, err, fx.want).RemoteAddr().String())
		testkit.Eventually(t, "a connection on the transport", func() bool {
			client := must[net.Conn](t)(fx.dialer().Dial("tcp", supervisor.Addr().String()))
			defer closeAll(t, client, must[net.Conn](t)(supervisor.Accept()))
			return TransportOf(client) == fx.want
		})
	})
}

// gRPC's server reads the socket's options, and then accepts.
func TestSyscallConnKeepsTheTransportsForAccept(t *testing.T) {
	eachHandover(t, func(t *testing.T, fx *fixture, lc *ListenConfig) {
		ln := fx.listenWith(t, lc)
		defer ln.Close() //nolint:errcheck // with the clean-up's, it resets what is left
		must[syscall.RawConn](t)(ln.SyscallConn())
		require.NoError(t, ln.TransportErr(fx.want))
		var dialler sync.WaitGroup
		defer dialler.Wait()
		dialler.Go(func() {
			if c, err := fx.dialer().Dial("tcp", ln.Addr().String()); assert.NoError(t, err) {
				assert.Equal(t, fx.want, TransportOf(c))
				t.Cleanup(func() { _ = c.Close() })
			}
		})
		c, err := ln.Accept()
		own(t, c, err, fx.want)
	})
}

func TestAnEventLoopGetsTheClientsOfAListener(t *testing.T) {
	eachHandover(t, func(t *testing.T, fx *fixture, lc *ListenConfig) {
		ln := fx.listenWith(t, lc)
		defer ln.Close() //nolint:errcheck // with the clean-up's, it resets what is left
		var taken int
		require.NoError(t, must[syscall.RawConn](t)(ln.SyscallConn()).Control(func(fd uintptr) {
			taken = must[int](t)(syscall.Dup(int(fd)))
		}))
		f := os.NewFile(uintptr(taken), "listener")
		loop := must[net.Listener](t)(net.FileListener(f)).(*net.TCPListener)
		defer closeAll(t, f, loop)
		require.NoError(t, loop.SetDeadline(time.Now().Add(testkit.Timeout)))
		client, server := fx.connect(t, loop, TCP)
		transfer(t, client, server, 10)
	})
}

func TestDialsThatRaceWithAHandoverAreServed(t *testing.T) {
	eachHandover(t, func(t *testing.T, fx *fixture, lc *ListenConfig) {
		ln := fx.listenWith(t, lc)
		address := ln.Addr().String()
		var servers, clients sync.WaitGroup
		serve := func(ln net.Listener) { servers.Go(func() { echoAll(t, ln, &servers) }) }
		serve(ln)
		ctx, stop := context.WithCancel(t.Context())
		defer servers.Wait()
		defer func() { _ = ln.Close() }()
		defer clients.Wait()
		defer stop()
		fast := make(chan struct{})
		for range 4 {
			clients.Go(func() {
				for ctx.Err() == nil {
					c, err := fx.dialer().Dial("tcp", address)
					if !assert.NoError(t, err) {
						return
					}
					_, err = c.Write([]byte{7})
					assert.NoError(t, errors.Join(err, c.SetDeadline(time.Now().Add(testkit.Timeout)), expectByte(c, 7), c.Close()))
					if TransportOf(c) != fx.want {
						time.Sleep(time.Millisecond) // Each leaves a port in TIME_WAIT.
						continue
					}
					select {
					case fast <- struct{}{}:
					default:
					}
				}
			})
		}
		for range testkit.Size(10, 3) {
			select {
			case <-fast:
			case <-time.After(testkit.Timeout):
				require.FailNow(t, "the clients did not come back", "%+v", fx.client.stats())
			}
			old := ln
			ln = succeed(t, old, lc)
			serve(ln)
			require.NoError(t, old.Close())
			awaitServing(t, ln, fx.want)
		}
	})
}

// passAcceptDue has the time pass for which connections wait for Accept.
func passAcceptDue(t *testing.T, ln *Listener) {
	due := &ln.l.acceptDue
	due.mu.Lock()
	when := due.when
	due.mu.Unlock()
	require.False(t, when.IsZero(), "they would wait for ever")
	due.set(time.Now())
}

// An event loop may take the socket long after Listen.
func TestClientsThatCameBeforeAnEventLoopAreReset(t *testing.T) {
	eachHandover(t, func(t *testing.T, fx *fixture, lc *ListenConfig) {
		lc.MaxConns = 3
		ln := fx.listenWith(t, lc)
		defer ln.Close() //nolint:errcheck // with the clean-up's, it resets what is left
		clients := fx.queue(t, ln, lc.MaxConns)
		closeAll(t, must[*os.File](t)(ln.File()))
		passAcceptDue(t, ln)
		for _, c := range clients {
			_, err := c.Read(make([]byte, 1))
			require.ErrorIs(t, err, syscall.ECONNRESET)
		}

		// A late Accept still brings the transports back, and the clients that were reset don't count.
		testkit.Eventually(t, "a connection on the transport", func() bool {
			client := must[net.Conn](t)(fx.dialer().Dial("tcp", ln.Addr().String()))
			defer closeAll(t, client, must[net.Conn](t)(ln.Accept()))
			return TransportOf(client) == fx.want
		})
	})
}

func TestAHandoverThatIsCutShortResetsWhatIsLeft(t *testing.T) {
	for name, end := range map[string]func(*testing.T, *Listener){
		"closed twice": func(t *testing.T, ln *Listener) { require.ErrorIs(t, ln.Close(), net.ErrClosed) },
		"dropped":      func(*testing.T, *Listener) {},
		"Accept is not called": func(t *testing.T, ln *Listener) {
			t.Cleanup(func() { runtime.KeepAlive(ln) })
			passAcceptDue(t, ln)
		},
	} {
		t.Run(name, func(t *testing.T) {
			eachHandover(t, func(t *testing.T, fx *fixture, lc *ListenConfig) {
				old := must[net.Listener](t)(lc.Listen(t.Context(), "tcp", net.JoinHostPort(fx.host, "0"))).(*Listener)
				clients, done := fx.queue(t, old, 5), old.l.done
				closeAll(t, must[*os.File](t)(old.File()), old)
				end(t, old)
				testkit.Eventually(t, "the listener to end", func() bool {
					runtime.GC()
					return isDone(done)
				})
				for _, c := range clients {
					_, err := c.Read(make([]byte, 1))
					require.Error(t, err)
					require.NotErrorIs(t, err, os.ErrDeadlineExceeded)
				}
			})
		})
	}
}

func TestASuccessorWithoutTCPKeepsTheSocket(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA)
	lc, ln := fx.listenConfig(), fx.listen(t)
	for range 2 {
		old := ln
		ln = succeed(t, old, lc)
		require.NoError(t, old.Close())
		awaitServing(t, ln, RDMA)
		fx.allowing(RDMA, TCP).connect(t, ln, RDMA)
	}
}

// The listener takes such a client from the kernel on its way to a later one's companion.
func TestATCPClientThatCameBeforeAnEventLoopIsReset(t *testing.T) {
	fx := localFixture(SharedMemory)
	fx.allowed = []Transport{fx.want, TCP}
	lc := fx.listenConfig()
	lc.Verify = VerifyRequire
	ln := fx.listenWith(t, lc)
	defer ln.Close() //nolint:errcheck // with the clean-up's, it resets what is left
	plain, err := net.Dial("tcp", ln.Addr().String())
	own(t, plain, err, TCP)
	fx.queue(t, ln, 1)
	closeAll(t, must[*os.File](t)(ln.File()))
	passAcceptDue(t, ln)
	_, err = plain.Read(make([]byte, 1))
	require.ErrorIs(t, err, syscall.ECONNRESET)
}

// A predecessor that called accept on a blocking socket could not be closed until a client came.
func TestFileListenerNeverMakesTheSocketBlocking(t *testing.T) {
	ln := must[net.Listener](t)(net.Listen("tcp", "127.0.0.1:0")).(*net.TCPListener)
	defer ln.Close()
	var successors sync.WaitGroup
	defer successors.Wait()
	done, lc := make(chan struct{}), ListenConfig{Transports: []Transport{TCP}}
	successors.Go(func() {
		defer close(done)
		for range 100 {
			f, err := ln.File()
			if !assert.NoError(t, err) {
				return
			}
			if next, err := lc.fileListener(f); assert.NoError(t, err) {
				assert.NoError(t, next.Close())
			}
			assert.NoError(t, f.Close())
		}
	})
	var blocking int
	require.NoError(t, must[syscall.RawConn](t)(ln.SyscallConn()).Control(func(fd uintptr) {
		for !isDone(done) {
			if must[int](t)(unix.FcntlInt(fd, unix.F_GETFL, 0))&unix.O_NONBLOCK == 0 {
				blocking++
			}
		}
	}))
	assert.Zero(t, blocking)
}
