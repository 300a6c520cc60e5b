package shm

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

func unreadDoorbells(t *testing.T, c *conn) int {
	t.Helper()
	n, err := unix.IoctlGetInt(c.fd, unix.SIOCINQ)
	require.NoError(t, err)
	return n
}

func TestWakeBeforeWaitIsKept(t *testing.T) {
	a, _ := pair(t)
	a.Wake(transport.In)
	require.NoError(t, result(background(func() error { a.Wait(transport.In); return nil })))
	done := park(t, a, transport.In, inPoller) // and is used up
	a.Wake(transport.In)
	require.NoError(t, result(done))
}

func TestBothSidesWait(t *testing.T) { eachVersion(t, testBothSidesWait) }

func testBothSidesWait(t *testing.T, v version) {
	for name, release := range map[string]func(t *testing.T, a, b *conn, s transport.Side){
		"Wake": func(_ *testing.T, a, _ *conn, s transport.Side) { a.Wake(s) },
		"peer": func(t *testing.T, _, b *conn, s transport.Side) {
			t.Helper()
			if s == transport.In {
				send(t, b, []byte("x"))
			} else {
				expect(t, b, make([]byte, v.wakingRoom()))
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			for order := range transport.Side(4) {
				polling, first := order&1, order>>1
				a, b := pairOf(t, v)
				fillUp(t, a)
				var done [2]<-chan error
				done[polling] = park(t, a, polling, inPoller)
				done[polling^1] = park(t, a, polling^1, onChannel)
				release(t, a, b, first)
				require.NoError(t, result(done[first]))
				awaitState(t, a, first^1, inPoller)
				release(t, a, b, first^1)
				require.NoError(t, result(done[first^1]))
			}
		})
	}
}

func TestOneDoorbellForEachSleep(t *testing.T) { eachVersion(t, testOneDoorbellForEachSleep) }

func testOneDoorbellForEachSleep(t *testing.T, v version) {
	a, b := pairOf(t, v)
	send(t, a, []byte("awake"))
	require.Zero(t, unreadDoorbells(t, b))
	b.arm(transport.In)
	for range 10 {
		send(t, a, []byte("asleep"))
	}
	require.Equal(t, 1, unreadDoorbells(t, b))

	fillUp(t, b)
	b.arm(transport.Out)
	expect(t, a, make([]byte, v.wakingRoom()-1))
	require.Equal(t, 1, unreadDoorbells(t, b))
	expect(t, a, make([]byte, 1))
	require.Equal(t, 2, unreadDoorbells(t, b))
}

func TestEveryWriteWakesASleepingReader(t *testing.T) {
	eachVersion(t, func(t *testing.T, v version) {
		t.Helper()
		// The last is more than one call accepts.
		for _, size := range []int{1, 2 * minChunk, chunkSize + 1, wakeAfter - 1, wakeAfter, wakeAfter + 1, 2 * largeSize} {
			for _, answer := range []bool{false, true} {
				a, b := pairOf(t, v)
				if answer {
					send(t, b, []byte("?"))
					expect(t, a, []byte("?"))
				}
				b.arm(transport.In)
				data := make([]byte, size)
				_, _ = rand.NewChaCha8([32]byte{}).Read(data)
				n, err := a.Write(data)
				require.NoError(t, err)
				require.GreaterOrEqual(t, n, min(size, largeSize))
				require.Equal(t, 1, unreadDoorbells(t, b), "%d bytes", size)
				expect(t, b, data[:n])
			}
		}
	})
}

func TestEndBehindUnreadDoorbellsIsSeen(t *testing.T) {
	a, b := pair(t)
	b.arm(transport.In)
	send(t, a, []byte("x"))
	expect(t, b, []byte("x"))
	require.NoError(t, unix.Shutdown(a.fd, unix.SHUT_RDWR))
	time.Sleep(5 * time.Millisecond) // so that the poller takes the event with nobody waiting
	require.NoError(t, result(background(func() error { b.Wait(transport.In); return nil })))
	expectEnd(t, b, io.EOF)
}

func TestSteadyTrafficDoesNotAllocate(t *testing.T) {
	l, addr := listen(t)
	startChild(t, "echo", addr)
	c := accept(t, l)
	buf := make([]byte, 64)
	var err error
	require.Zero(t, testing.AllocsPerRun(1000, func() {
		_, writeErr := rw(c).Write(buf)
		_, readErr := rw(c).Read(buf)
		err = errors.Join(err, writeErr, readErr)
		c.Wake(transport.In)
		c.Wait(transport.In)
	}))
	require.NoError(t, err)
	require.LessOrEqual(t, unreadDoorbells(t, c), 2*doorbellBatch+2)
}

func pause(rng *rand.Rand) {
	if rng.IntN(4) == 0 {
		for start, d := time.Now(), time.Duration(rng.IntN(50000)); time.Since(start) < d; {
			continue
		}
	}
}

func echoChild(addr netip.AddrPort) {
	s := childDial(addr)
	_, err := io.CopyBuffer(rw(s), rw(s), make([]byte, 50000))
	must(err)
	s.Close()
}

// Nothing here has a timer or spins, so a lost wake-up stops it for good.
func TestNoWakeUpIsLost(t *testing.T) { eachVersion(t, testNoWakeUpIsLost) }

func testNoWakeUpIsLost(t *testing.T, v version) {
	n := seed(t)
	l, addr := listenUpTo(t, v)
	startChild(t, "echo", addr)
	c := accept(t, l)

	require.NoError(t, result(background(func() error {
		rng, buf := rand.New(rand.NewPCG(n, 1)), make([]byte, 1)
		for i := range 10000 {
			pause(rng)
			if _, err := rw(c).Write([]byte{byte(i)}); err != nil {
				return err
			}
			pause(rng)
			if _, err := rw(c).Read(buf); err != nil || buf[0] != byte(i) {
				return errors.Join(err, errors.New("wrong echo"))
			}
		}
		return nil
	})))

	// Now both sides wait, and each interrupts the other at random.
	data := testkit.Pattern(int(n), 32<<20)
	got := make([]byte, len(data))
	pump := func(s transport.Side, p []byte, move func([]byte) (int, error)) <-chan error {
		return background(func() error {
			rng := rand.New(rand.NewPCG(n, 2+uint64(s)))
			for len(p) > 0 {
				pause(rng)
				if rng.IntN(16) == 0 {
					c.Wake(s ^ 1)
				}
				k, err := move(p[:min(len(p), 1+rng.IntN(1<<rng.IntN(20)))])
				if err != nil {
					return err
				}
				p = p[k:]
			}
			return nil
		})
	}
	wrote, read := pump(transport.Out, data, rw(c).Write), pump(transport.In, got, rw(c).Read)
	require.NoError(t, result(wrote))
	require.NoError(t, result(read))
	require.True(t, bytes.Equal(data, got))
	require.NoError(t, c.CloseWrite())
	expectEnd(t, c, io.EOF)
}

// This can fail only under the race detector.
func TestWriteHappensBeforeRead(t *testing.T) {
	a, b := pair(t)
	shared := 0
	done := background(func() error {
		shared = 1
		_, err := a.Write([]byte("x"))
		return err
	})
	_, err := blocking{b, 1 << 30}.Read(make([]byte, 1))
	seen := shared
	require.NoError(t, errors.Join(err, result(done)))
	require.Equal(t, 1, seen)
}
