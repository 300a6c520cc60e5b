package companion

import (
	"context"
	"io"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

// A scriptedDialler is a listener's channel, whose other end is the test.
type scriptedDialler struct {
	listener    *Listener
	says, hears chan message
	done        chan struct{} // closed when the listener's proof has ended
}

func (d *scriptedDialler) Send(p []byte) error {
	d.hears <- parseMessage([messageLen]byte(p))
	return nil
}

func (d *scriptedDialler) Receive(ctx context.Context, p []byte) error {
	select {
	case m := <-d.says:
		copy(p, m.bytes())
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (d *scriptedDialler) Addrs() (local, remote netip.AddrPort) {
	local = d.listener.tcp.Addr().(*net.TCPAddr).AddrPort()
	return local, local
}

func (*scriptedDialler) Vouched() bool { return false }

// announce starts a proof, and returns a TCP connection from the port that it has announced.
func announce(t *testing.T) (*scriptedDialler, *net.TCPConn) {
	return announceTo(t, func(*Listener) {})
}

func announceTo(t *testing.T, prepare func(*Listener)) (*scriptedDialler, *net.TCPConn) {
	ln, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	l := NewListener(ln, &Config{ProofFailed: func(netip.AddrPort, *ProofError) {}})
	t.Cleanup(func() { _ = l.Close() })
	prepare(l)
	d := &scriptedDialler{l, make(chan message), make(chan message, 1), make(chan struct{})}
	go func() {
		defer close(d.done)
		_, _ = l.Verify(t.Context(), d, nil)
	}()
	dialer := net.Dialer{Control: func(_, _ string, raw syscall.RawConn) (err error) {
		_ = raw.Control(func(fd uintptr) { err = syscall.Bind(int(fd), &syscall.SockaddrInet4{}) })
		d.says <- message{kind: msgExpect, port: boundPort(raw)}
		assert.Equal(t, msgExpecting, (<-d.hears).kind)
		return err
	}}
	c, err := dialer.Dial("tcp", ln.Addr().String())
	require.NoError(t, err)
	t.Cleanup(func() { _ = c.Close() })
	return d, c.(*net.TCPConn)
}

// Anyone on the client's host can name the port of another program's connection.
func TestAWrongMessageDoesNotResetTheHeldConnection(t *testing.T) {
	d, client := announce(t)
	d.says <- message{kind: msgConnected}
	require.Equal(t, msgHeld, (<-d.hears).kind)
	d.says <- message{kind: msgSecret}
	require.NoError(t, client.SetReadDeadline(time.Now().Add(50*time.Millisecond)))
	_, err := client.Read(make([]byte, 1))
	require.NotErrorIs(t, err, syscall.ECONNRESET)

	_, err = client.Write([]byte("hello"))
	require.NoError(t, err)
	require.NoError(t, client.CloseWrite())
	server, err := d.listener.Accept()
	require.NoError(t, err)
	defer server.Close()
	got, err := io.ReadAll(server)
	require.NoError(t, err)
	assert.Equal(t, "hello", string(got))
}

func TestNoProgramSeesACompanionThatWasResetBeforeItWasHeld(t *testing.T) {
	d, client := announce(t)
	testkit.Eventually(t, "the listener to take it", func() bool { return !readable(d.listener.tcp) })
	Reset(client)
	d.says <- message{kind: msgConnected}
	assert.Equal(t, msgMissing, (<-d.hears).kind)
	<-d.done
	d.listener.mu.Lock()
	defer d.listener.mu.Unlock()
	assert.Empty(t, d.listener.waiting)
}

func TestAListenerThatIsHeldUpStillFindsTheCompanion(t *testing.T) {
	d, _ := announceTo(t, func(l *Listener) {
		l.accept = func() (*net.TCPConn, error) {
			tcp, err := l.tcp.AcceptTCP()
			if err == nil {
				time.Sleep(4 * lookInterval)
			}
			return tcp, err
		}
	})
	d.says <- message{kind: msgConnected}
	assert.Equal(t, msgHeld, (<-d.hears).kind)
}

func TestAClientThatIsTakenAfterResetWaitingIsResetToo(t *testing.T) {
	ln, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	l := NewListener(ln, &Config{})
	defer l.Close() //nolint:errcheck // only a second Close fails
	l.ResetWaiting()
	client, err := net.Dial("tcp", ln.Addr().String())
	require.NoError(t, err)
	defer client.Close()
	taken, err := ln.AcceptTCP() // as an accept that was already blocked in the kernel would
	require.NoError(t, err)
	l.mu.Lock()
	l.sort(taken)
	l.mu.Unlock()
	require.NoError(t, client.SetReadDeadline(time.Now().Add(testkit.Timeout)))
	_, err = client.Read(make([]byte, 1))
	require.ErrorIs(t, err, syscall.ECONNRESET)
}
