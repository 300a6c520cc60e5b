package shm

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// startAt moves a fresh direction to a count that is a multiple of the ring sizes.
func startAt(from, to *conn, count uint32) {
	p := position{count, count}
	from.out.tail, from.out.head, to.in.tail, to.in.head = p, p, p, p
	from.out.smallPopulated = true
	from.own.tail.Store(p.pack())
	to.own.head.Store(p.pack())
}

func TestRingsAgreeWithAQueue(t *testing.T) { eachVersion(t, testRingsAgreeWithAQueue) }

func testRingsAgreeWithAQueue(t *testing.T, v version) {
	n := seed(t)
	rng := rand.New(rand.NewPCG(n, 0))
	source, buf := testkit.Pattern(int(n), 1<<20), make([]byte, 1<<19)
	a, b := pairOf(t, v)
	full := int(v.capacity())
	if v != version1 {
		full -= blockSize - 1 // a block comes free only when all of it has been read
	}
	for _, ends := range [][2]*conn{{a, b}, {b, a}} {
		from, to := ends[0], ends[1]
		from.whileOpen(func() { startAt(from, to, 1<<32-largeSize) }) // the counts wrap on the way
		var queue bytes.Buffer
		for i := range 20000 {
			size := 1 + rng.IntN(1<<rng.IntN(8+i/100%12))
			p := source[rng.IntN(len(source)-size):][:size]
			if rng.IntN(200) == 0 {
				sweeper.sweep([]*conn{a, b}, true)
			}
			step := rng.IntN(4)
			if i/1200%3 == 1 && rng.IntN(4) > 0 {
				step %= 2 // the writer gets ahead for a while
			} else if i/1200%3 == 2 && rng.IntN(4) > 0 {
				step = 2
			}
			switch from.out.overflowLeft = maxBlocks; step {
			case 0:
				k, err := from.Write(p)
				require.NoError(t, err)
				require.True(t, k == size || queue.Len()+k >= full, "a short write with room left")
				queue.Write(p[:k])
			case 1:
				room, err := from.Reserve()
				require.NoError(t, err)
				require.Equal(t, len(room) > 0, from.Ready(transport.Out))
				k := copy(room, p)
				require.NoError(t, from.Commit(k))
				queue.Write(p[:k])
			case 2:
				k, err := to.Read(buf[:size])
				require.NoError(t, err)
				require.True(t, bytes.Equal(queue.Next(size), buf[:k]))
			case 3:
				loan, err := to.Peek()
				require.NoError(t, err)
				require.Equal(t, queue.Len() > 0, len(loan) > 0)
				k := min(size, len(loan))
				require.True(t, bytes.Equal(queue.Next(k), loan[:k]))
				to.Consume(k)
			}
			require.Equal(t, queue.Len() > 0, to.Ready(transport.In))
		}
	}
}

func TestSingleBytesFillTheWindow(t *testing.T) { eachVersion(t, testSingleBytesFillTheWindow) }

func testSingleBytesFillTheWindow(t *testing.T, v version) {
	a, b := pairOf(t, v)
	data := testkit.Pattern(1, 2*largeSize)
	n := 0
	for ; a.Ready(transport.Out); n++ {
		if k, err := a.Write(data[n : n+1]); k != 1 {
			require.FailNow(t, "a byte was refused", "at %d: %v", n, err)
		}
	}
	require.GreaterOrEqual(t, n, 256<<10)
	k, err := a.Write(data[:1])
	require.NoError(t, err)
	require.Zero(t, k)
	credit, _ := a.Stalls()
	require.EqualValues(t, 1, credit)
	require.NoError(t, a.CloseWrite())
	expect(t, b, data[:n])
	expectEnd(t, b, io.EOF)
}

func TestEndings(t *testing.T) {
	for name, c := range map[string]struct {
		end         func(a, b *conn)
		read, write error
	}{
		"close":                  {func(a, _ *conn) { a.Close() }, io.EOF, transport.ErrPeerClosed},
		"abort":                  {func(a, _ *conn) { a.Abort() }, unix.ECONNRESET, unix.ECONNRESET},
		"close with unread":      {func(a, b *conn) { send(t, b, []byte("x")); a.Close() }, unix.ECONNRESET, unix.ECONNRESET},
		"abort after CloseWrite": {func(a, _ *conn) { _ = a.CloseWrite(); a.Abort() }, io.EOF, unix.ECONNRESET},
		"CloseWrite":             {func(a, _ *conn) { _ = a.CloseWrite() }, io.EOF, nil},
		"CloseWrite at both":     {func(a, b *conn) { _, _ = a.CloseWrite(), b.CloseWrite() }, io.EOF, unix.EPIPE},
	} {
		t.Run(name, func(t *testing.T) {
			a, b := pair(t)
			send(t, a, []byte("last words"))
			c.end(a, b)
			_, err := b.Write([]byte("late"))
			require.ErrorIs(t, err, c.write)
			expect(t, b, []byte("last words"))
			expectEnd(t, b, c.read)
		})
	}
}

func TestLoansOutliveClose(t *testing.T) {
	a, b := pair(t)
	send(t, a, []byte("lent"))
	in, err := b.Peek()
	require.NoError(t, err)
	out, err := b.Reserve()
	require.NoError(t, err)
	before := mappings(t)
	b.Close()
	require.Equal(t, "lent", string(in))
	b.Consume(len(in))
	clear(out)
	require.Equal(t, before, mappings(t))
	require.NoError(t, b.Commit(0))
	require.Equal(t, before-1, mappings(t))
	b.Wake(transport.In)
}

// resident returns the memory of a connection's file, whoever has it mapped.
func resident(t *testing.T, c *conn) int {
	t.Helper()
	whole := overflow{of: c.mem, offset: int(c.version.fileSize()) - overflowSize}
	require.NoError(t, whole.mapIn())
	defer whole.unmap()
	pages := make([]byte, len(whole.view)/pageSize)
	_, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&whole.view[0])), uintptr(len(whole.view)), uintptr(unsafe.Pointer(&pages[0])))
	require.Zero(t, errno)
	return bytes.Count(pages, []byte{1}) * unix.Getpagesize()
}

func TestSmallMessagesStayInFewPages(t *testing.T) {
	if unix.Getpagesize() != pageSize {
		t.Skip("the figures are for 4 KiB pages")
	}
	a, b := pair(t)
	message := testkit.Pattern(2, 1000)
	exchange := func() {
		send(t, a, message)
		send(t, b, message)
		expect(t, b, message)
		expect(t, a, message)
	}
	exchange()
	require.Equal(t, pageSize, resident(t, a))
	// From here on the rings are never empty.
	send(t, a, message)
	send(t, b, message)
	for range 2000 {
		exchange()
	}
	require.Equal(t, 20<<10, resident(t, a))
	// Bursts that spill over use the same pages each time.
	for range 200 {
		for range 9 {
			send(t, a, message)
		}
		for range 9 {
			expect(t, b, message)
		}
		expect(t, b, message)
		send(t, a, message)
	}
	require.LessOrEqual(t, resident(t, a), 32<<10)
}

func TestImpossiblePositionsFailBothSides(t *testing.T) { eachVersion(t, testImpossiblePositions) }

func testImpossiblePositions(t *testing.T, v version) {
	for name, lie := range map[string]func(*header){
		"tail beyond the small ring": func(w *header) { w.tail.Store(position{smallSize + 100, 0}.pack()) },
		"tail beyond the large ring": func(w *header) { w.tail.Store(position{2, v.capacity() + 1}.pack()) },
		"tail moves back":            func(w *header) { w.tail.Store(position{1, 0}.pack()) },
		"head passes the tail":       func(w *header) { w.head.Store(position{0, largeSize + 1}.pack()) },
	} {
		t.Run(name, func(t *testing.T) {
			a, b := pairOf(t, v)
			send(t, a, []byte("ab"))
			expect(t, b, []byte("a"))
			lie(a.own)
			_, _ = b.Read(make([]byte, 8))
			_, err := b.Write(make([]byte, 2*largeSize))
			require.ErrorIs(t, err, errCorrupt)
			expectEnd(t, b, errCorrupt)
			expectEnd(t, a, unix.ECONNRESET)
		})
	}
}

// FuzzRing has the peer write rubbish into the header between our calls.
func FuzzRing(f *testing.F) {
	f.Add([]byte{0, 0, 200, 1, 0, 5, 3, 2, 0, 128, 9, 3, 4, 0, 1, 0})
	f.Add(testkit.Pattern(3, 256))
	f.Add(testkit.Pattern(4, 257))
	buf := make([]byte, 2*largeSize)
	f.Fuzz(func(t *testing.T, script []byte) {
		v := version1 + version(len(script)%2)
		a, b := pairOf(t, v)
		var ended [2]error
		for ; len(script) >= 4; script = script[4:] {
			group := int(script[0]) % 8 * 128
			a.mem[headerOffset+group+int(script[1])%20] = script[2]
			if script[0] >= 224 {
				b.allowOverflow()
				sweeper.sweep([]*conn{b}, true)
			}
			p := buf[:1<<(script[3]/4%20)]
			var n int
			var err error
			var loan []byte
			side := transport.Side(script[3] & 1)
			switch script[3] % 4 {
			case 0:
				n, err = b.Read(p)
			case 1:
				n, err = b.Write(p)
			case 2:
				loan, err = b.Peek()
				n = copy(p, loan)
				b.Consume(n)
			case 3:
				loan, err = b.Reserve()
				n = copy(loan, p)
				err = errors.Join(err, b.Commit(n))
			}
			require.LessOrEqual(t, n, smallSize+int(v.capacity()))
			if ended[side] != nil {
				require.Zero(t, n)
				require.Error(t, err, "errors last")
			}
			if ended[side] = err; err != nil {
				require.True(t, b.Ready(side))
			}
		}
	})
}
