package hooks

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

func unixPair(t *testing.T) (near, far net.Conn) {
	ln, err := net.Listen("unix", "")
	require.NoError(t, err)
	defer ln.Close()
	near, err = net.Dial("unix", ln.Addr().String())
	require.NoError(t, err)
	far, err = ln.Accept()
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, errors.Join(near.Close(), far.Close())) })
	return near, far
}

// An end is a source of the pattern or a sink that checks it. finish waits for its other side.
type end func(t *testing.T, isSource bool, size int) (_ io.ReadWriter, finish func())

func connEnd(pair func(*testing.T) (near, far net.Conn)) end {
	return func(t *testing.T, isSource bool, size int) (io.ReadWriter, func()) {
		near, far := pair(t)
		if isSource {
			return near, sendPattern(t, far, size)
		}
		check := expectPattern(t, far, size)
		return near, func() {
			require.NoError(t, near.(interface{ CloseWrite() error }).CloseWrite())
			check()
		}
	}
}

func (w way) end() end {
	return connEnd(func(t *testing.T) (net.Conn, net.Conn) { return w.pair(t) })
}

func fileEnd(t *testing.T, isSource bool, size int) (io.ReadWriter, func()) {
	name := filepath.Join(t.TempDir(), "file")
	if isSource {
		require.NoError(t, os.WriteFile(name, testkit.PatternAt(0, size), 0o600))
	}
	f, err := os.OpenFile(name, os.O_RDWR|os.O_CREATE, 0o600)
	require.NoError(t, err)
	return f, func() {
		require.NoError(t, f.Close())
		got, err := os.ReadFile(name)
		require.NoError(t, err)
		require.Len(t, got, size)
		require.NoError(t, testkit.Check(0, got))
	}
}

// Between real sockets and files, these copies use sendfile and splice.
func TestCopy(t *testing.T) {
	const size = 300_001
	others := map[string]end{
		"file": fileEnd, "unix": connEnd(unixPair), "tcp": plainTCP().end(), "net": throughNet().end(), "sdp": byHand().end(),
	}
	copies := map[string]func(io.Writer, io.Reader) (int64, error){
		"Copy": io.Copy,
		"CopyN": func(dst io.Writer, src io.Reader) (int64, error) {
			first, err := io.CopyN(dst, src, size/3)
			rest, restErr := io.CopyN(dst, src, size-first)
			return first + rest, errors.Join(err, restErr)
		},
		"ReadFrom": func(dst io.Writer, src io.Reader) (int64, error) {
			if to, ok := dst.(io.ReaderFrom); ok {
				return to.ReadFrom(src)
			}
			return bufio.NewReader(src).WriteTo(dst)
		},
	}
	eachWay(t, func(t *testing.T, w way) {
		for name, other := range others {
			for direction, ends := range map[string][2]end{"from ": {other, w.end()}, "to ": {w.end(), other}} {
				t.Run(direction+name, func(t *testing.T) {
					for how, move := range copies {
						src, sent := ends[0](t, true, size)
						dst, arrived := ends[1](t, false, size)
						n, err := move(dst, src)
						require.NoError(t, err, how)
						require.EqualValues(t, size, n, how)
						sent()
						arrived()
					}
				})
			}
		}
	})
}

// This file has no size, and gives nothing to a read that does not begin at its start.
func TestCopyFromAFileOfTheKernels(t *testing.T) {
	const name = "/proc/sys/kernel/pid_max"
	want, err := os.ReadFile(name)
	require.NoError(t, err)
	eachWay(t, func(t *testing.T, w way) {
		client, server := w.pair(t)
		f, err := os.Open(name)
		require.NoError(t, err)
		defer f.Close()
		_, err = io.Copy(client, f)
		require.NoError(t, errors.Join(err, client.CloseWrite()))
		got, err := io.ReadAll(server)
		require.NoError(t, err)
		require.Equal(t, string(want), string(got))
	})
}

// writeBuffers returns the call that keeps a net.Buffers whole on c.
func writeBuffers(c tcpLike) func(*net.Buffers) (int64, error) {
	if _, ok := c.(*net.TCPConn); ok {
		return func(v *net.Buffers) (int64, error) { return v.WriteTo(c) }
	}
	return func(v *net.Buffers) (int64, error) { return c.ReadFrom(v) }
}

func TestBuffersStayWhole(t *testing.T) {
	eachWay(t, func(t *testing.T, w way) {
		const writers = 4
		frames := testkit.Size(300, 30)
		// There are pieces that are joined, pieces that are not, and more short ones than one write holds.
		sizes := []int{0, 1, 7, 5000, 0, 4000, 4000, 4000, 4000, 4000, 3, 20_000, 0}
		frame := make([]byte, 45_011)
		client, server := w.pair(t)
		var wg sync.WaitGroup
		defer wg.Wait()
		defer server.Close()
		for id := range byte(writers) {
			wg.Go(func() {
				bytesOfID := bytes.Repeat([]byte{id}, len(frame))
				for range frames {
					var v net.Buffers
					for _, size := range sizes {
						v = append(v, bytesOfID[:size])
					}
					n, err := writeBuffers(client)(&v)
					if !assert.NoError(t, err) || !assert.EqualValues(t, len(frame), n) || !assert.Empty(t, v) {
						return
					}
				}
			})
		}
		for range writers * frames {
			_, err := io.ReadFull(server, frame)
			require.NoError(t, err)
			require.Equal(t, len(frame), bytes.Count(frame, frame[:1]), "a frame is torn")
		}
		wg.Wait()
	})
}

func TestBuffersKeepWhatWasNotWritten(t *testing.T) {
	eachWay(t, func(t *testing.T, w way) {
		client, server := w.pair(t)
		var v net.Buffers
		size := 0
		for size < testkit.Size(32<<20, 8<<20) {
			piece := testkit.PatternAt(int64(size), 1+size%9001)
			v, size = append(v, piece), size+len(piece)
		}
		require.NoError(t, client.SetWriteDeadline(time.Now().Add(20*time.Millisecond)))
		first, err := writeBuffers(client)(&v)
		require.ErrorIs(t, err, os.ErrDeadlineExceeded)

		defer expectPattern(t, server, size)()
		require.NoError(t, client.SetWriteDeadline(time.Now().Add(testkit.Timeout)))
		rest, err := writeBuffers(client)(&v)
		require.NoError(t, errors.Join(err, client.CloseWrite()))
		require.EqualValues(t, size, first+rest)
	})
}

// echoOnStack sends a buffer that is on the stack to another, from the given depth of calls.
func echoOnStack(from, to *net.TCPConn, depth int) bool {
	if depth > 0 {
		return echoOnStack(from, to, depth-1)
	}
	return echo(from, to)
}

//go:noinline
func echo(from, to *net.TCPConn) bool {
	var sent, got [64]byte
	copy(sent[:], testkit.PatternAt(0, len(sent)))
	_, err := from.Write(sent[:])
	for n, total := 0, 0; err == nil && total < len(got); total += n {
		n, err = to.Read(got[total:])
	}
	return err == nil && got == sent
}

// A new goroutine's stack has to grow, and so moves, at a different point of the calls for each depth.
func TestBuffersOnTheStack(t *testing.T) {
	client, server := throughNet().pair(t)
	for depth := range 300 {
		right := make(chan bool)
		go func() { right <- echoOnStack(client.(*net.TCPConn), server.(*net.TCPConn), depth) }()
		require.True(t, <-right, "at depth %d", depth)
	}
}

func TestTheDataPathAllocatesNothing(t *testing.T) {
	if testkit.Race() {
		t.Skip("the race detector empties pools")
	}
	client, server := throughNet().pair(t)
	testkit.AllocatesNothing(t, "an echo", 20, func() {
		if !echo(client.(*net.TCPConn), server.(*net.TCPConn)) {
			t.Error("the echo failed")
		}
	})

	raw, b := rawOf(t, server), make([]byte, 1)
	read := func(fd uintptr) bool {
		var onStack [1]byte
		n, _ := syscall.Read(int(fd), onStack[:])
		return n == 1 || b[0] == 0
	}
	for range 2 { // The first calls, on an empty connection, show what kind of callback this is.
		require.NoError(t, raw.Read(read))
	}
	b[0] = 1
	testkit.AllocatesNothing(t, "a raw read", 20, func() {
		if _, err := client.Write(b); err != nil || raw.Read(read) != nil {
			t.Error("the raw read failed")
		}
	})
}
