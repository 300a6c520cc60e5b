package sdp

import (
	"fmt"
	"io"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// The tests of what programs see through a RawConn are in conformance/hooks.

// A failedStream gives an error for every Read.
type failedStream struct {
	transport.Stream
	err error
}

func (s failedStream) Read([]byte) (int, error) { return 0, s.err }

// Mapping shared memory fails with EAGAIN in a process that has locked all that it may.
func TestAFailureNeverTellsARawReadToTryAgain(t *testing.T) {
	for cause, want := range map[syscall.Errno]error{
		syscall.EAGAIN: syscall.ECONNRESET, syscall.EINTR: syscall.ECONNRESET, syscall.ETIMEDOUT: syscall.ETIMEDOUT,
	} {
		r := rawReader{c: &conn{stream: failedStream{err: fmt.Errorf("mapping: %w", cause)}}}
		_, err := r.read(make([]byte, 1))
		require.Equal(t, want, err)
	}
}

// A relay may be closed once its sink has the bytes, and before WriteTo has noted that.
func TestPeekedBytesThatAreOnLoanCountAsRead(t *testing.T) {
	eachFastTransport(t, func(t *testing.T, fx *fixture) {
		c, s := fx.pair(t)
		must[int](t)(c.Write([]byte("a")))
		require.NoError(t, must[syscall.RawConn](t)(s.SyscallConn()).Read(func(fd uintptr) bool {
			n, _, _ := syscall.Recvfrom(int(fd), make([]byte, 1), syscall.MSG_PEEK)
			return n == 1
		}))
		loan := must[[]byte](t)(s.c.peek())
		require.NoError(t, s.Close())
		s.c.consume(len(loan))
		_, err := c.Read(make([]byte, 1))
		require.Equal(t, io.EOF, err)
	})
}
