package interop

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/sdp"
)

// A script is one rstream test: after an exchange of 16 bytes, in each iteration
// the client sends count pieces of that size, and then the server does.
type script struct{ size, count, iterations int }

const greetingLen = 16

// command has rstream verify every byte, and block where it would spin.
func (s script) command(more ...string) []string {
	return append([]string{
		"rstream", "-T", "v", "-T", "b",
		"-S", strconv.Itoa(s.size), "-C", strconv.Itoa(s.count), "-I", strconv.Itoa(s.iterations),
	}, more...)
}

// A player is our end of a script. Each direction's bytes count from 0 to 255,
// over and over.
type player struct {
	conn           net.Conn
	counting, buf  []byte
	sent, received int
}

func newPlayer(c net.Conn, largest int) *player {
	p := &player{conn: c, counting: make([]byte, 256+largest), buf: make([]byte, largest)}
	for i := range p.counting {
		p.counting[i] = byte(i)
	}
	return p
}

func (p *player) send(n int) error {
	_, err := p.conn.Write(p.counting[p.sent%256:][:n])
	p.sent += n
	return err
}

func (p *player) receive(n int) error {
	if _, err := io.ReadFull(p.conn, p.buf[:n]); err != nil {
		return err
	}
	if !bytes.Equal(p.buf[:n], p.counting[p.received%256:][:n]) {
		return fmt.Errorf("the %d bytes at offset %d are wrong", n, p.received)
	}
	p.received += n
	return nil
}

func (p *player) round(client bool, size, count int) (err error) {
	turns := [2]func(int) error{p.receive, p.send}
	if client {
		turns[0], turns[1] = turns[1], turns[0]
	}
	for i := 0; err == nil && i < 2*count; i++ {
		if err = p.conn.SetDeadline(time.Now().Add(patience)); err == nil {
			err = turns[i/count](size)
		}
	}
	return err
}

func (s script) play(t *testing.T, c net.Conn, client bool, rstream program) {
	p := newPlayer(c, s.size)
	require.NoError(t, p.round(client, greetingLen, 1))
	for i := range s.iterations {
		require.NoError(t, p.round(client, s.size, s.count), "iteration %d", i)
	}
	_, err := c.Read(p.buf)
	require.Equal(t, io.EOF, err)
	require.NoError(t, c.Close())
	t.Log(rstream.succeed())
}

func ownRsocket(t *testing.T, c net.Conn, err error) *sdp.Conn {
	t.Helper()
	require.NoError(t, err)
	t.Cleanup(func() { _ = c.Close() })
	require.Equal(t, "rsocket", sdp.TransportOf(c).String())
	require.NoError(t, c.SetDeadline(time.Now().Add(patience)))
	return c.(*sdp.Conn)
}

// acceptFrom starts the program that command gives for a listener with no
// configuration, and returns its connection.
func (g guest) acceptFrom(t *testing.T, command func(host, port string) []string) (*sdp.Conn, program) {
	ln, err := sdp.Listen("tcp", net.JoinHostPort(os.Getenv("SDP_TEST_ADDR"), "0"))
	require.NoError(t, err)
	defer ln.Close()
	require.NoError(t, ln.(*sdp.Listener).SetDeadline(time.Now().Add(patience)))
	host, port, err := net.SplitHostPort(ln.Addr().String())
	require.NoError(t, err)
	client := g.start(t, command(host, port)...)
	c, err := ln.Accept()
	return ownRsocket(t, c, err), client
}

func (s script) client(host, port string) []string { return s.command("-s", host, "-p", port) }

// A game is our part, given the connection and the rstream at its other end.
type game func(t *testing.T, c net.Conn, client bool, rstream program)

func (g guest) playBothRoles(t *testing.T, s script, play game) {
	t.Run("C client", func(t *testing.T) {
		c, rstream := g.acceptFrom(t, s.client)
		play(t, c, false, rstream)
	})
	t.Run("C server", func(t *testing.T) {
		const port = "7471"
		host := os.Getenv("SDP_TEST_PEER")
		rstream := g.start(t, s.command("-b", host, "-p", port)...)
		// The SDP hello goes first, and rstream has to reject it.
		d := sdp.Dialer{Transports: []sdp.Transport{sdp.RDMA, sdp.Rsocket}, Timeout: patience}
		c, err := d.Dial("tcp", net.JoinHostPort(host, port))
		for start := time.Now(); errors.Is(err, syscall.ECONNREFUSED) && time.Since(start) < patience; {
			time.Sleep(50 * time.Millisecond) // it doesn't say when it is listening
			c, err = d.Dial("tcp", net.JoinHostPort(host, port))
		}
		play(t, ownRsocket(t, c, err), true, rstream)
	})
}

func (g guest) testRstream(t *testing.T) {
	for _, s := range []script{{64, 2000, 2}, {4096, 400, 2}, {65536, 24, 2}, {100003, 1, 16}, {1 << 20, 2, 2}} {
		t.Run(strconv.Itoa(s.size), func(t *testing.T) { g.playBothRoles(t, s, s.play) })
	}
	t.Run("a wrong byte fails", func(t *testing.T) {
		c, rstream := g.acceptFrom(t, script{64, 1, 1}.client)
		p := newPlayer(c, 64)
		require.NoError(t, p.round(false, greetingLen, 1))
		p.sent++
		require.NoError(t, p.round(false, 64, 1))
		outcome := rstream.wait()
		require.Positive(t, outcome.Status)
		require.Contains(t, outcome.Output, "verification failed")
	})
}

// unjoined sends each write as a message of its own, which Write needn't do.
type unjoined struct{ *sdp.Conn }

func (u unjoined) Write(p []byte) (int, error) {
	n, err := u.ReadFrom(bytes.NewReader(p))
	return int(n), err
}

// messagesReceived returns the counts of this guest's device and of the other's.
func (g guest) messagesReceived(t *testing.T) (counts [2]int) {
	const counter = "/sys/class/infiniband/rxe0/ports/1/hw_counters/rdma_recvs"
	ours, err := os.ReadFile(counter)
	require.NoError(t, err)
	for i, text := range []string{string(ours), g.start(t, "cat", counter).succeed()} {
		counts[i], err = strconv.Atoi(strings.TrimSpace(text))
		require.NoError(t, err)
	}
	return counts
}

func (g guest) testWrap(t *testing.T) {
	// The devices count grants too: one for 64 data messages at most, and one for
	// each 64 KiB. That leaves more than 65,536 with data.
	s := script{size: 64, count: 68000, iterations: 1}
	g.playBothRoles(t, s, func(t *testing.T, c net.Conn, client bool, rstream program) {
		before := g.messagesReceived(t)
		s.play(t, unjoined{c.(*sdp.Conn)}, client, rstream)
		for i, after := range g.messagesReceived(t) {
			t.Logf("%d messages", after-before[i])
			require.GreaterOrEqual(t, after-before[i], s.count)
		}
	})
}
