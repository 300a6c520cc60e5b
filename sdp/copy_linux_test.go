package sdp

import (
	"bytes"
	"io"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

// A spyFile is a regular file that shows each buffer to a hook first.
type spyFile struct {
	fileOnly
	hook func(p []byte)
}

// fileOnly hides a file's own ReadFrom and WriteTo.
type fileOnly interface{ file }

func (f spyFile) Read(p []byte) (int, error) {
	f.hook(p)
	return f.fileOnly.Read(p)
}

func (f spyFile) Write(p []byte) (int, error) {
	f.hook(p)
	return f.fileOnly.Write(p)
}

func tempFile(t *testing.T, content []byte) *os.File {
	name := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(name, content, 0o600))
	f, err := os.OpenFile(name, os.O_RDWR, 0)
	require.NoError(t, err)
	t.Cleanup(func() { _ = f.Close() })
	return f
}

func TestFilesFillAndDrainTheTransportsOwnBuffers(t *testing.T) {
	eachFixture(t, func(t *testing.T, fx *fixture) {
		c, s := fx.pair(t)
		data := testkit.Pattern(6, 3<<20)
		onLoan := func(side *side, bytes *int) func([]byte) {
			return func(p []byte) {
				if side.state.Load()&lent == 0 {
					*bytes += len(p)
				}
			}
		}
		var copiedIn, copiedOut int
		source, sink := spyFile{tempFile(t, data), onLoan(&c.c.out, &copiedIn)}, tempFile(t, nil)
		sent := make(chan error, 1)
		go func() {
			_, err := io.Copy(c, source)
			sent <- err
			_ = c.CloseWrite()
		}()
		n, err := io.Copy(spyFile{sink, onLoan(&s.c.in, &copiedOut)}, s)
		require.NoError(t, err)
		require.NoError(t, <-sent)
		assert.EqualValues(t, len(data), n)
		got, err := os.ReadFile(sink.Name())
		require.NoError(t, err)
		require.True(t, bytes.Equal(data, got))
		assert.Less(t, copiedIn, len(data)/100)
		assert.Zero(t, copiedOut)
		assert.Equal(t, [2]uint64{3 << 20, 3 << 20}, [2]uint64{c.Stats().BytesWritten, s.Stats().BytesRead})
	})
}

func TestAStuckFileHoldsUpNeitherCloseNorDeadlines(t *testing.T) {
	eachFixture(t, func(t *testing.T, fx *fixture) {
		c, s := fx.pair(t)
		stuck, free, ended := make(chan struct{}), make(chan struct{}), make(chan error, 2)
		stick := func(p []byte) {
			if len(p) > 1 {
				stuck <- struct{}{}
				<-free
			}
		}
		_, err := s.Write([]byte("hello"))
		require.NoError(t, err)
		source, sink := tempFile(t, testkit.Pattern(7, 100)), tempFile(t, nil)
		go func() { _, err := c.ReadFrom(spyFile{source, stick}); ended <- err }()
		go func() { _, err := c.WriteTo(spyFile{sink, stick}); ended <- err }()
		<-stuck
		<-stuck

		require.NoError(t, c.SetDeadline(time.Now().Add(20*time.Millisecond)))
		_, err = c.Write([]byte{1})
		require.ErrorIs(t, err, os.ErrDeadlineExceeded)
		_, err = c.Read([]byte{1})
		require.ErrorIs(t, err, os.ErrDeadlineExceeded)
		require.NoError(t, c.Close())
		n, err := s.Read(make([]byte, 1))
		require.Error(t, err)
		require.Zero(t, n)

		// The buffers are still there for the file to use.
		close(free)
		require.ErrorIs(t, <-ended, net.ErrClosed)
		require.ErrorIs(t, <-ended, net.ErrClosed)
		got, err := os.ReadFile(sink.Name())
		require.NoError(t, err)
		assert.Equal(t, "hello", string(got))
	})
}

// Bytes go through a chain of relays that joins each kind of connection to each.
func TestRelaysCarryEverythingAndHoldNothingWhenIdle(t *testing.T) {
	fx := fakeSetup{device: ordinary, configure: tickEvery(50 * time.Millisecond)}.fixture(t, RDMA)
	var first, last net.Conn
	for _, hop := range []*fixture{localFixture(TCP), fx, localFixture(SharedMemory), localFixture(TCP), localFixture(SharedMemory), fx, fx, localFixture(TCP)} {
		c, s := hop.connect(t, hop.listen(t), hop.want)
		if from := last; from == nil {
			first = c
		} else {
			go func() {
				_, _ = io.Copy(c, from)
				_ = c.Close()
			}()
		}
		last = s
	}
	for _, size := range []int{1, 2, 8 << 20, 700} {
		transfer(t, first, last, size)
	}
	testkit.Eventually(t, "idle relays to give memory back", func() bool { return fx.server.pinned()+fx.client.pinned() == 2*baseSlab })
	require.NoError(t, first.Close())
	_, err := last.Read(make([]byte, 1))
	require.ErrorIs(t, err, io.EOF)
}

// upper changes what a TCP connection reads, and must not be bypassed.
type upper struct{ *net.TCPConn }

func (u upper) Read(p []byte) (int, error) {
	n, err := u.TCPConn.Read(p)
	copy(p, bytes.ToUpper(p[:n]))
	return n, err
}

func TestReadFromHonoursWrappersAndLimits(t *testing.T) {
	fx, plain := localFixture(SharedMemory), localFixture(TCP)
	c, s := fx.pair(t)
	tcpIn, tcpOut := plain.connect(t, plain.listen(t), TCP)
	shmIn, shmOut := fx.pair(t)
	for _, w := range []net.Conn{tcpIn, shmIn} {
		_, err := io.WriteString(w, "abcdefghi")
		require.NoError(t, err)
	}
	for _, source := range []io.Reader{tcpOut, upper{tcpOut.(*net.TCPConn)}, tcpOut, shmOut, shmOut} {
		limited := &io.LimitedReader{R: source, N: 3}
		n, err := c.ReadFrom(limited)
		require.NoError(t, err)
		require.Equal(t, [2]int64{3, 0}, [2]int64{n, limited.N})
	}
	require.NoError(t, c.Close())
	got, err := io.ReadAll(s)
	require.NoError(t, err)
	assert.Equal(t, "abcDEFghiabcdef", string(got))
}
