package hooks

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"os"
	"os/exec"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp"
)

func rawOf(t *testing.T, c syscall.Conn) syscall.RawConn {
	t.Helper()
	raw, err := c.SyscallConn()
	require.NoError(t, err)
	return raw
}

type readCall func(fd int, p []byte) (int, error)

func peek(fd int, p []byte) (int, error) {
	n, _, err := syscall.Recvfrom(fd, p, syscall.MSG_PEEK)
	return n, err
}

// pollThenRead asks the descriptor two questions whose answers must agree.
func pollThenRead(fd int, p []byte) (int, error) {
	if ready, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0); ready == 0 || err == unix.EINTR {
		return -1, syscall.EAGAIN
	}
	return syscall.Read(fd, p)
}

// These take bytes off the stream. Package unix goes to the kernel without package syscall's Read.
var readCalls = map[string]readCall{"syscall.Read": syscall.Read, "unix.Read": unix.Read, "poll and read": pollThenRead}

// checkIdle is what go-redis and the MySQL driver do before they use a pooled connection.
func checkIdle(t *testing.T, c syscall.Conn, call readCall) (answer string) {
	t.Helper()
	require.NoError(t, rawOf(t, c).Read(func(fd uintptr) bool {
		var b [1]byte
		switch n, err := call(int(fd), b[:]); {
		case err != nil:
			answer = unix.ErrnoName(err.(syscall.Errno)) //nolint:errorlint // it must be bare
		case n == 0:
			answer = "EOF"
		default:
			answer = string(b[:])
		}
		return true
	}))
	return answer
}

// nextAnswer returns the first answer that shows more than an open and empty connection.
func nextAnswer(t *testing.T, c syscall.Conn, call readCall) (answer string) {
	t.Helper()
	testkit.Eventually(t, "the check to see something", func() bool {
		answer = checkIdle(t, c, call)
		return answer != "EAGAIN"
	})
	return answer
}

func eachCheck(t *testing.T, test func(t *testing.T, w way, call readCall, takes bool)) {
	eachWay(t, func(t *testing.T, w way) {
		t.Run("peek", func(t *testing.T) { test(t, w, peek, false) })
		for name, call := range readCalls {
			t.Run(name, func(t *testing.T) { test(t, w, call, true) })
		}
	})
}

// expectIdle checks several times, since a callback is treated differently once it is known.
func expectIdle(t *testing.T, c syscall.Conn, call readCall) {
	t.Helper()
	for range 3 {
		require.Equal(t, "EAGAIN", checkIdle(t, c, call))
	}
}

func TestIdleCheck(t *testing.T) {
	eachCheck(t, func(t *testing.T, w way, call readCall, takes bool) {
		client, server := w.pair(t)
		expectIdle(t, client, call)
		_, err := server.Write([]byte("abc"))
		require.NoError(t, err)
		require.Equal(t, "a", nextAnswer(t, client, call))
		want := "abc"
		if takes {
			want = "bc"
		}
		got := make([]byte, len(want))
		_, err = io.ReadFull(client, got)
		require.NoError(t, err)
		require.Equal(t, want, string(got))
		expectIdle(t, client, call)
		require.NoError(t, server.Close())
		require.Equal(t, "EOF", nextAnswer(t, client, call))

		client, server = w.pair(t)
		expectIdle(t, client, call)
		require.NoError(t, errors.Join(server.SetLinger(0), server.Close()))
		require.Equal(t, "ECONNRESET", nextAnswer(t, client, call))

		client, _ = w.pair(t)
		expectIdle(t, client, call)
		require.NoError(t, client.CloseRead())
		require.Equal(t, "EOF", checkIdle(t, client, call))
	})
}

// TestHelperDialsAndWaits is the peer process of TestIdleCheckSeesAKilledPeer.
func TestHelperDialsAndWaits(t *testing.T) {
	address := os.Getenv("SDP_TEST_DIAL")
	if address == "" {
		t.Skip("it runs only as a child")
	}
	w := byHand()
	if os.Getenv("SDP_TEST_WANT") == "tcp" {
		w = plainTCP()
	}
	c, err := w.dial(context.Background(), "tcp", address)
	_, _ = io.Copy(io.Discard, w.own(t, c, err))
}

func TestIdleCheckSeesAKilledPeer(t *testing.T) {
	eachWay(t, func(t *testing.T, w way) {
		for _, call := range []readCall{peek, syscall.Read} {
			ln := w.listener(t)
			child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^TestHelperDialsAndWaits$")
			child.Env = append(os.Environ(), "SDP_TEST_DIAL="+ln.Addr().String(), "SDP_TEST_WANT="+w.want.String())
			require.NoError(t, child.Start())
			c := w.accept(t, ln)
			expectIdle(t, c, call)
			require.NoError(t, child.Process.Kill())
			require.Error(t, child.Wait())
			if w.want == sdp.RDMA {
				require.Equal(t, "ECONNRESET", nextAnswer(t, c, call))
			} else {
				require.Equal(t, "EOF", nextAnswer(t, c, call))
			}
		}
	})
}

// Between fork and exec a child has a copy of every descriptor, and so keeps it from closing.
func TestAResetShowsWhileChildrenStart(t *testing.T) {
	client, server := byHand().pair(t)
	require.NoError(t, errors.Join(server.SetLinger(0), server.Close()))
	require.Equal(t, "ECONNRESET", nextAnswer(t, client, peek))
	var started atomic.Bool
	defer background(t, func() (err error) {
		defer started.Store(true)
		for range testkit.Size(100, 5) {
			err = errors.Join(err, exec.CommandContext(t.Context(), "true").Run())
		}
		return err
	})()
	for !started.Load() {
		require.Equal(t, "ECONNRESET", checkIdle(t, client, peek))
	}
}

// A rawReader reads as gRPC does, and notes what kind of socket its latest bytes came from.
type rawReader struct {
	raw        syscall.RawConn
	call       readCall
	socketType int
}

func (r *rawReader) Read(p []byte) (n int, err error) {
	if waitErr := r.raw.Read(func(fd uintptr) bool {
		if n, err = r.call(int(fd), p); n > 0 {
			r.socketType, _ = unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_TYPE)
		}
		return err != syscall.EAGAIN
	}); waitErr != nil {
		return 0, waitErr
	}
	if n == 0 && err == nil {
		err = io.EOF
	}
	return max(n, 0), err
}

func TestRawReadGivesEachByteOnce(t *testing.T) {
	eachWay(t, func(t *testing.T, w way) {
		for name, call := range readCalls {
			t.Run(name, func(t *testing.T) {
				size := testkit.Size(3_000_001, 500_001)
				client, server := w.pair(t)
				defer sendPattern(t, server, size)()
				raw := &rawReader{raw: rawOf(t, client), call: call}
				var got testkit.Stream
				// Every way of reading must find the bytes that a raw read has left.
				for round := int64(1); got.Offset() < int64(size); round++ {
					_, err := io.CopyN(&got, raw, round*1009)
					if err == nil {
						_, err = io.CopyN(&got, struct{ io.Reader }{client}, round*13)
					}
					if err != io.EOF {
						require.NoError(t, err)
					}
				}
				_, err := raw.Read(make([]byte, 1))
				require.Equal(t, io.EOF, err)
			})
		}
	})
}

func TestRawBytesAreCounted(t *testing.T) {
	eachCheck(t, func(t *testing.T, w way, call readCall, takes bool) {
		client, server := w.pair(t)
		expectIdle(t, server, call)
		want := sdp.ReadStats().Transports[w.want].ConnStats
		require.NoError(t, rawWrite(rawOf(t, client), []byte("abc")))
		require.Equal(t, "a", nextAnswer(t, server, call))
		if w.want != sdp.TCP { // whose bytes the library doesn't see
			if want.BytesWritten += 3; takes {
				want.BytesRead++
			}
		}
		got := sdp.ReadStats().Transports[w.want]
		assert.Equal(t, [2]uint64{want.BytesWritten, want.BytesRead}, [2]uint64{got.BytesWritten, got.BytesRead})
	})
}

func TestReadingAsGRPCDoesCrossesNoSocketPair(t *testing.T) {
	if !hooked {
		t.Skip("only sdpctl go hooks syscall.Read")
	}
	client, server := throughNet().pair(t)
	raw := &rawReader{raw: rawOf(t, client), call: syscall.Read}
	require.NoError(t, client.SetReadDeadline(time.Now().Add(time.Hour)))
	b := make([]byte, 1)
	// It is seen to call syscall.Read once it has had to wait.
	testkit.Eventually(t, "a byte that has crossed no socket pair", func() bool {
		defer background(t, func() error {
			time.Sleep(time.Millisecond)
			_, err := server.Write([]byte{1})
			return err
		})()
		_, err := raw.Read(b)
		require.NoError(t, err)
		return raw.socketType == unix.SOCK_DGRAM
	})
	defer sendPattern(t, server, 500_001)()
	var got testkit.Stream
	for got.Offset() < 500_001 {
		_, err := io.CopyN(&got, raw, min(1000, 500_001-got.Offset()))
		require.NoError(t, err)
		require.Equal(t, unix.SOCK_DGRAM, raw.socketType, "no byte can come through that socket")
	}
}

func TestPeekWaitsForAWholeHeader(t *testing.T) {
	eachWay(t, func(t *testing.T, w way) {
		client, server := w.pair(t)
		const header = "hello"
		sent := 0
		require.NoError(t, rawOf(t, server).Read(func(fd uintptr) bool {
			n, _ := peek(int(fd), make([]byte, len(header)))
			if max(n, 0) == sent && sent < len(header) {
				_, err := client.Write([]byte{header[sent]})
				assert.NoError(t, err)
				sent++
			}
			return n == len(header)
		}))
		require.NoError(t, client.Close())
		var got bytes.Buffer
		_, err := io.Copy(&got, server)
		require.NoError(t, err)
		require.Equal(t, header, got.String())
	})
}

func TestClosingWithPeekedBytesResets(t *testing.T) {
	eachWay(t, func(t *testing.T, w way) {
		client, server := w.pair(t)
		_, err := client.Write([]byte("a"))
		require.NoError(t, err)
		require.Equal(t, "a", nextAnswer(t, server, peek))
		require.NoError(t, server.Close())
		_, err = client.Read(make([]byte, 1))
		require.ErrorIs(t, err, syscall.ECONNRESET)
	})
}

func TestRawCallsEndAtADeadlineOrClose(t *testing.T) {
	eachWay(t, func(t *testing.T, w way) {
		for name, prepare := range map[string]func(peer tcpLike) error{
			"empty": func(tcpLike) error { return nil },
			"a byte": func(peer tcpLike) error {
				_, err := peer.Write([]byte{1})
				return err
			},
			"ended": tcpLike.CloseWrite,
		} {
			t.Run(name, func(t *testing.T) {
				c, peer := w.pair(t)
				require.NoError(t, prepare(peer))
				raw := rawOf(t, c)
				for op, call := range map[string]func(func(uintptr) bool) error{"raw-read": raw.Read, "raw-write": raw.Write} {
					calls := 0
					require.NoError(t, c.SetDeadline(time.Now().Add(20*time.Millisecond)))
					err := call(func(uintptr) bool { calls++; return false })
					require.ErrorIs(t, err, os.ErrDeadlineExceeded)
					assert.Equal(t, op, err.(*net.OpError).Op) //nolint:errorlint // it must be outermost
					assert.Less(t, calls, 10, "it must wait, and not spin")
				}

				require.NoError(t, c.SetDeadline(time.Time{}))
				var closed func()
				require.ErrorIs(t, raw.Read(func(uintptr) bool {
					if closed == nil {
						closed = background(t, c.Close)
					}
					return false
				}), net.ErrClosed)
				closed()
				require.ErrorIs(t, raw.Control(func(uintptr) { t.Error("called after Close") }), net.ErrClosed)
			})
		}
	})
}

func rawWrite(raw syscall.RawConn, p []byte) (err error) {
	waitErr := raw.Write(func(fd uintptr) bool {
		for len(p) > 0 && err == nil {
			n, writeErr := unix.Writev(int(fd), [][]byte{p[:len(p)/3], p[len(p)/3:]})
			if writeErr == syscall.EAGAIN {
				return false
			}
			p, err = p[max(n, 0):], writeErr
		}
		return true
	})
	return errors.Join(waitErr, err)
}

func TestRawWrite(t *testing.T) {
	eachWay(t, func(t *testing.T, w way) {
		const size = 1_000_001
		client, server := w.pair(t)
		defer expectPattern(t, server, size)()
		require.NoError(t, rawWrite(rawOf(t, client), testkit.PatternAt(0, size)))
		require.NoError(t, client.CloseWrite())
	})
}

func TestRawWriteCanEndTheStream(t *testing.T) {
	eachWay(t, func(t *testing.T, w way) {
		for name, end := range map[string]func(c tcpLike, fd int) error{
			"shutdown":   func(_ tcpLike, fd int) error { return unix.Shutdown(fd, unix.SHUT_WR) },
			"CloseWrite": func(c tcpLike, _ int) error { return c.CloseWrite() },
		} {
			t.Run(name, func(t *testing.T) {
				client, server := w.pair(t)
				require.NoError(t, rawOf(t, client).Write(func(fd uintptr) bool {
					_, err := unix.Write(int(fd), testkit.PatternAt(0, 100))
					assert.NoError(t, errors.Join(err, end(client, int(fd))))
					_, err = unix.SendmsgN(int(fd), []byte("late"), nil, nil, unix.MSG_NOSIGNAL)
					assert.Equal(t, unix.EPIPE, err)
					return true
				}))
				expectPattern(t, server, 100)()
				_, err := client.Write([]byte("late"))
				require.ErrorIs(t, err, syscall.EPIPE)
				exchange(t, server, client)
			})
		}
	})
}

func TestRawWriteThatLosesBytesResets(t *testing.T) {
	client, server := byHand().pair(t)
	require.ErrorIs(t, rawOf(t, client).Write(func(fd uintptr) bool {
		_, err := unix.Write(int(fd), []byte("lost"))
		assert.NoError(t, errors.Join(err, client.SetWriteDeadline(time.Unix(1, 0))))
		return true
	}), os.ErrDeadlineExceeded)
	require.NoError(t, client.SetWriteDeadline(time.Time{}))
	_, err := client.Write([]byte("after the gap"))
	require.ErrorIs(t, err, syscall.EPIPE)
	require.ErrorIs(t, client.CloseWrite(), syscall.ENOTCONN)
	require.NoError(t, client.Close())
	_, err = server.Read(make([]byte, 1))
	require.ErrorIs(t, err, syscall.ECONNRESET)
}

func TestSocketOptions(t *testing.T) {
	eachWay(t, func(t *testing.T, w way) {
		c, _ := w.pair(t)
		get := func(level, option int) (value int) {
			require.NoError(t, rawOf(t, c).Control(func(fd uintptr) {
				var err error
				value, err = unix.GetsockoptInt(int(fd), level, option)
				assert.NoError(t, err)
			}))
			return value
		}
		require.NoError(t, rawOf(t, c).Control(func(fd uintptr) {
			assert.NoError(t, unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, 20_000))
			assert.NoError(t, unix.SetsockoptInt(int(fd), unix.IPPROTO_IP, unix.IP_TOS, 0x10))
		}))
		require.NoError(t, c.(interface{ SetKeepAlivePeriod(time.Duration) error }).SetKeepAlivePeriod(time.Minute))
		assert.Equal(t, 20_000, get(unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT))
		assert.Equal(t, 60, get(unix.IPPROTO_TCP, unix.TCP_KEEPIDLE))
		assert.Equal(t, 1, get(unix.SOL_SOCKET, unix.SO_KEEPALIVE))
		assert.Equal(t, 1, get(unix.IPPROTO_TCP, unix.TCP_NODELAY))
	})
}

// An event loop copies the descriptor, and reads it when epoll says so.
func TestATakenDescriptorIsNeverSilent(t *testing.T) {
	eachWay(t, func(t *testing.T, w way) {
		for name, take := range map[string]func(syscall.RawConn, func(uintptr)) error{
			"Control": syscall.RawConn.Control,
			"Read": func(raw syscall.RawConn, f func(uintptr)) error {
				return raw.Read(func(fd uintptr) bool { f(fd); return true })
			},
			"Write": func(raw syscall.RawConn, f func(uintptr)) error {
				return raw.Write(func(fd uintptr) bool { f(fd); return true })
			},
		} {
			t.Run(name, func(t *testing.T) {
				client, server := w.pair(t)
				expectIdle(t, server, peek)
				var taken int
				var err error
				require.NoError(t, take(rawOf(t, server), func(fd uintptr) { taken, err = unix.Dup(int(fd)) }))
				require.NoError(t, err)
				defer unix.Close(taken) //nolint:errcheck // nothing to flush
				_, err = client.Write([]byte("a"))
				require.NoError(t, err)

				events := awaitEpoll(t, taken)
				n, err := unix.Read(taken, make([]byte, 1))
				if w.want == sdp.TCP {
					require.Equal(t, 1, n)
					return
				}
				assert.NotZero(t, events&unix.EPOLLHUP)
				if name == "Control" {
					assert.Equal(t, unix.ENOTCONN, err)
				} else {
					assert.Zero(t, n)
				}
				_, err = unix.SendmsgN(taken, []byte("b"), nil, nil, unix.MSG_NOSIGNAL)
				assert.Equal(t, unix.EPIPE, err)
			})
		}
	})
}

func awaitEpoll(t *testing.T, fd int) uint32 {
	poller, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	require.NoError(t, err)
	defer unix.Close(poller) //nolint:errcheck // nothing to flush
	require.NoError(t, unix.EpollCtl(poller, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLET}))
	events := make([]unix.EpollEvent, 1)
	testkit.Eventually(t, "an event", func() bool {
		n, _ := unix.EpollWait(poller, events, 0)
		return n == 1
	})
	return events[0].Events
}
