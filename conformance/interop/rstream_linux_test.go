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

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
	"github.com/sdpnet/sdpnet/sdp"
)

// A script is one rstream test: after an exchange of 16 bytes, in each iteration
// the client sends count pieces of that size, and then the server does.
type script struct{ size, count, iterations int }

const syncLen = 16

// command has rstream verify every byte, and block where it would spin.
func (s script) command(more ...string) []string {
	return append([]string{
		"rstream", "-T", "v", "-T", "b",
		"-S", strconv.Itoa(s.size), "-C", strconv.Itoa(s.count), "-I", strconv.Itoa(s.iterations),
	}, more...)
}

// A runner is the Go end of a script. Each direction's bytes count from 0 to 255,
// over and over.
type runner struct {
	conn           net.Conn
	counting, buf  []byte
	sent, received int
}

func newRunner(c net.Conn, largest int) *runner {
	p := &runner{conn: c, counting: make([]byte, 256+largest), buf: make([]byte, largest)}
	for i := range p.counting {
		p.counting[i] = byte(i)
	}
	return p
}

func (p *runner) send(n int) error {
	_, err := p.conn.Write(p.counting[p.sent%256:][:n])
	p.sent += n
	return err
}

func (p *runner) receive(n int) error {
	if _, err := io.ReadFull(p.conn, p.buf[:n]); err != nil {
		return err
	}
	if !bytes.Equal(p.buf[:n], p.counting[p.received%256:][:n]) {
		return fmt.Errorf("the %d bytes at offset %d are wrong", n, p.received)
	}
	p.received += n
	return nil
}

func (p *runner) round(client bool, size, count int) (err error) {
	turns := [2]func(int) error{p.receive, p.send}
	if client {
		turns[0], turns[1] = turns[1], turns[0]
	}
	for i := 0; err == nil && i < 2*count; i++ {
		if err = p.conn.SetDeadline(time.Now().Add(testkit.Timeout)); err == nil {
			err = turns[i/count](size)
		}
	}
	return err
}

func (s script) run(t *testing.T, c net.Conn, client bool, rstream *agent.Program) {
	p := newRunner(c, s.size)
	require.NoError(t, p.round(client, syncLen, 1))
	for i := range s.iterations {
		require.NoError(t, p.round(client, s.size, s.count), "iteration %d", i)
	}
	_, err := c.Read(p.buf)
	require.Equal(t, io.EOF, err)
	require.NoError(t, c.Close())
	t.Log(rstream.Succeed(t))
}

func ownRsocket(t *testing.T, c net.Conn, err error) *sdp.Conn {
	t.Helper()
	require.NoError(t, err)
	t.Cleanup(func() { _ = c.Close() })
	require.Equal(t, "rsocket", sdp.TransportOf(c).String())
	require.NoError(t, c.SetDeadline(time.Now().Add(testkit.Timeout)))
	return c.(*sdp.Conn)
}

// acceptFrom starts the program that command gives for a listener with no
// configuration, and returns its connection.
func (g guest) acceptFrom(t *testing.T, command func(host, port string) []string) (*sdp.Conn, *agent.Program) {
	ln, err := sdp.Listen("tcp", net.JoinHostPort(os.Getenv("SDP_TEST_ADDR"), "0"))
	require.NoError(t, err)
	defer ln.Close()
	require.NoError(t, ln.(*sdp.Listener).SetDeadline(time.Now().Add(testkit.Timeout)))
	host, port, err := net.SplitHostPort(ln.Addr().String())
	require.NoError(t, err)
	client := g.Spawn(t, command(host, port)...)
	c, err := ln.Accept()
	return ownRsocket(t, c, err), client
}

func (s script) client(host, port string) []string { return s.command("-s", host, "-p", port) }

// A goEnd runs the Go end, given the connection and the rstream at its other end.
type goEnd func(t *testing.T, c net.Conn, client bool, rstream *agent.Program)

func (g guest) withCClient(t *testing.T, s script, run goEnd) {
	t.Run("C client", func(t *testing.T) {
		c, rstream := g.acceptFrom(t, s.client)
		run(t, c, false, rstream)
	})
}

func (g guest) inBothRoles(t *testing.T, s script, run goEnd) {
	g.withCClient(t, s, run)
	t.Run("C server", func(t *testing.T) {
		c, rstream := g.dialTo(t, s, sdp.RDMA, sdp.Rsocket)
		run(t, c, true, rstream)
	})
}

// dialTo starts rstream as a server, and returns a connection to it.
func (g guest) dialTo(t *testing.T, s script, allowed ...sdp.Transport) (*sdp.Conn, *agent.Program) {
	const port = "7471"
	host := os.Getenv("SDP_TEST_PEER")
	rstream := g.Spawn(t, s.command("-b", host, "-p", port)...)
	// The SDP hello goes first, and rstream has to reject it.
	d := sdp.Dialer{Transports: allowed, Timeout: testkit.Timeout}
	var c net.Conn
	var err error
	// rstream doesn't say when it is listening.
	testkit.Eventually(t, "rstream to listen", func() bool {
		c, err = d.Dial("tcp", net.JoinHostPort(host, port))
		return !errors.Is(err, syscall.ECONNREFUSED)
	})
	return ownRsocket(t, c, err), rstream
}

func (g guest) testRstream(t *testing.T) {
	for _, s := range []script{{64, 2000, 2}, {4096, 400, 2}, {65536, 24, 2}, {100003, 1, 16}, {1 << 20, 2, 2}} {
		t.Run(strconv.Itoa(s.size), func(t *testing.T) { g.inBothRoles(t, s, s.run) })
	}
	// With tcp allowed, a C server is used only because nothing has its TCP port.
	t.Run("TCP refuses", func(t *testing.T) {
		s := script{4096, 10, 2}
		c, rstream := g.dialTo(t, s)
		s.run(t, c, true, rstream)
	})
	t.Run("a wrong byte fails", func(t *testing.T) {
		c, rstream := g.acceptFrom(t, script{64, 1, 1}.client)
		p := newRunner(c, 64)
		require.NoError(t, p.round(false, syncLen, 1))
		p.sent++
		require.NoError(t, p.round(false, 64, 1))
		outcome := rstream.Wait(t)
		require.Positive(t, outcome.Status.ExitStatus())
		require.Contains(t, outcome.Output, "verification failed")
	})
}

// uncoalesced sends each write as a message of its own, which Write needn't do.
type uncoalesced struct{ *sdp.Conn }

func (u uncoalesced) Write(p []byte) (int, error) {
	n, err := u.ReadFrom(bytes.NewReader(p))
	return int(n), err
}

// messagesReceived returns the counts of this guest's device and of the other's.
func (g guest) messagesReceived(t *testing.T) (counts [2]int) {
	const counter = "/sys/class/infiniband/rxe0/ports/1/hw_counters/rdma_recvs"
	ours, err := os.ReadFile(counter)
	require.NoError(t, err)
	for i, text := range []string{string(ours), g.Spawn(t, "cat", counter).Succeed(t)} {
		counts[i], err = strconv.Atoi(strings.TrimSpace(text))
		require.NoError(t, err)
	}
	return counts
}

func (g guest) testWrap(t *testing.T) {
	// The protocol counts messages in 16 bits. The devices also count those that only
	// grant credit, at most one for each 64 data messages and one for each 64 KiB, so
	// a count of 68,000 includes more than 65,536 data messages.
	s := script{size: 64, count: 68000, iterations: 1}
	run := func(t *testing.T, c net.Conn, client bool, rstream *agent.Program) {
		before := g.messagesReceived(t)
		s.run(t, uncoalesced{c.(*sdp.Conn)}, client, rstream)
		for i, after := range g.messagesReceived(t) {
			t.Logf("%d messages", after-before[i])
			require.GreaterOrEqual(t, after-before[i], s.count)
		}
	}
	if testkit.Long() {
		g.inBothRoles(t, s, run)
	} else {
		g.withCClient(t, s, run) // The counts wrap in both directions in either role.
	}
}
