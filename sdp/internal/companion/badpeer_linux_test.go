package companion

import (
	"fmt"
	"io"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// requireReset requires that the program reads the text and then hears the cause, and that
// the peer gets a reset. A stream that had come whole before the lie still ends cleanly.
func (r *rig) requireReset(text string, whole bool, cause string) {
	t := r.t
	t.Helper()
	_, err := io.Copy(io.Discard, r.peer)
	require.ErrorIs(t, err, syscall.ECONNRESET)
	r.await("the connection to end", func() bool { return r.in.err != nil })
	require.ErrorIs(t, r.in.err, syscall.EPROTO)
	require.ErrorContains(t, r.in.err, cause)

	got, err := r.readAll()
	assert.Equal(t, text, got)
	if whole {
		assert.Equal(t, io.EOF, err)
	} else {
		assert.Equal(t, r.in.err, err)
	}
	if _, err = r.Write([]byte("x")); r.m.peerClosed {
		assert.Equal(t, syscall.EPIPE, err)
	} else {
		assert.Equal(t, r.in.err, err)
	}
}

// Before each lie, path 0 has brought "true" and has accepted 10 bytes.
func TestALyingPeerGetsAResetAndHarmsNoOtherConnection(t *testing.T) {
	leave, closing := header(frameLeave, 0, 0), header(frameClose, 0, 0)
	for _, c := range []struct {
		cause  string
		offer  uint32 // a path that is taken first
		frames [][]byte
		more   string // that the program reads
		whole  bool
	}{
		{cause: "unknown kind 0", frames: [][]byte{header(0, 0, 0)}},
		{cause: "unknown kind 7", frames: [][]byte{header(7, 0, 0)}},
		{cause: "a frame of 0 bytes", frames: [][]byte{leave, header(frameData, 0, 4)}},
		{cause: "a frame of 65537 bytes", frames: [][]byte{leave, header(frameData, maxPayload+1, 4)}},
		{cause: "offset 9223372036854775808 is out of range", frames: [][]byte{leave, endAt(maxOffset)}},
		{cause: "kind 1 came before the Leave", frames: [][]byte{dataAt(4, "lie")}},
		{cause: "kind 2 came before the Leave", frames: [][]byte{endAt(4)}},
		{cause: "kind 3 came before the Leave", frames: [][]byte{header(frameMove, 0, 4)}},
		{cause: "offset 5 leave a gap after 4", frames: [][]byte{leave, dataAt(5, "lie")}},
		{cause: "offset 9 leave a gap after 6", frames: [][]byte{leave, dataAt(2, "UEly"), dataAt(9, "lie")}, more: "ly"},
		{cause: "can't end at offset 3", frames: [][]byte{leave, endAt(3)}},
		{cause: "can't end at offset 4", frames: [][]byte{leave, endAt(5), endAt(4)}},
		{cause: "goes on after its end", frames: [][]byte{leave, endAt(5), dataAt(4, "lie")}},
		{cause: "goes on after its end", frames: [][]byte{leave, endAt(4), dataAt(4, "lie")}, whole: true},
		{cause: "it has 11 bytes, of 10", frames: [][]byte{header(frameLeave, 0, 11)}},
		{cause: "it has 12 bytes, of 10", frames: [][]byte{header(frameClose, 0, 12)}},
		{cause: "leaves path 1, and the latest is 0", frames: [][]byte{header(frameLeave, 1, 0)}},
		{cause: "kind 4 came after Close", frames: [][]byte{closing, leave}},
		{cause: "kind 5 came after Close", frames: [][]byte{closing, closing}},
		{cause: "path 0, which is not on offer", frames: [][]byte{leave, header(frameMove, 0, 4)}},
		{cause: "path 2, which is not on offer", offer: 1, frames: [][]byte{header(frameMove, 2, 4)}},
		{cause: "moves at offset 3, after 4", offer: 1, frames: [][]byte{header(frameMove, 1, 3)}},
		{cause: "moves at offset 5, after 4", offer: 1, frames: [][]byte{header(frameMove, 1, 5)}},
		{cause: "moves at offset 4, after 4", offer: 1, frames: [][]byte{endAt(9), header(frameMove, 1, 4)}},
		{cause: "before the Leave for path 1", offer: 1, frames: [][]byte{header(frameMove, 1, 4), leave, dataAt(4, "lie")}},
	} {
		t.Run(c.cause, func(t *testing.T) {
			config := newConfig(t)
			r, other := newRig(t, config), newRig(t, config)
			other.say(leave, dataAt(0, "un"))
			r.first.arrive("true")
			n, err := r.Write(make([]byte, 10))
			require.NoError(t, err)
			require.Equal(t, 10, n)
			if c.offer != 0 {
				require.NotNil(t, r.offer(c.offer))
			}
			r.say(c.frames...)
			r.requireReset("true"+c.more, c.whole, c.cause)

			other.say(dataAt(2, "harmed"), endAt(8))
			other.requireStream("unharmed")
		})
	}
}

func TestBytesOnAPathPastTheEndAreNeverRead(t *testing.T) {
	r := newRig(t, newConfig(t))
	r.offer(1).arrive("lie")
	r.say(dataAt(0, "true"), endAt(4), header(frameMove, 1, 4), header(frameLeave, 1, 0))
	r.requireReset("true", true, "goes on after its end")
}

func TestACompanionThatEndsEarlyIsAReset(t *testing.T) {
	stream := slices.Concat(header(frameClose, 0, 0), endAt(4), dataAt(0, "true"))
	for cut := range len(stream) {
		r := newRig(t, newConfig(t))
		r.say(stream[:cut])
		require.NoError(t, r.peer.CloseWrite())
		r.await("the connection to end", func() bool { return r.in.err != nil })
		got, err := r.readAll()
		require.Equal(t, "true"[:max(cut-3*frameLen, 0)], got)
		require.Equal(t, syscall.ECONNRESET, err, "after %d bytes", cut)
	}
}

// FuzzFrames gives a stream any bytes as its companion's input. However they are cut into
// pieces, the program must see the same.
func FuzzFrames(f *testing.F) {
	leave := header(frameLeave, 0, 2)
	f.Add(slices.Concat(leave, dataAt(2, "uest"), header(framePing, 0, 0), dataAt(6, "!"), endAt(7)), []byte{0}, false)
	f.Add(slices.Concat(header(frameClose, 0, 10), endAt(6), dataAt(0, "truest")), []byte{14, 2, 20}, false)
	f.Add(slices.Concat(dataAt(4, "st"), header(frameMove, 1, 6), header(frameLeave, 1, 10), endAt(10)), []byte{6}, true)
	f.Add(slices.Concat(leave, dataAt(9, "gap")), []byte{16}, true)
	f.Fuzz(func(t *testing.T, input, sizes []byte, offered bool) {
		outcome := func(sizes []byte) string {
			r := newRig(t, newConfig(t))
			r.first.arrive("true")
			_, err := r.Write(make([]byte, 10))
			require.NoError(t, err)
			if offered {
				r.offer(1).arrive("path")
			}
			r.mu.Lock()
			for i, rest := 0, input; len(rest) > 0; i++ {
				n := len(rest)
				if len(sizes) > 0 {
					n = min(n, 1+int(sizes[i%len(sizes)]))
				}
				if err := r.takeFrames(rest[:n]); err != nil {
					assert.ErrorIs(t, err, syscall.EPROTO) //nolint:testifylint // the lock is held
					r.reset(err)
				}
				rest = rest[n:]
			}
			r.end(syscall.ECONNRESET)
			m := r.m
			r.mu.Unlock()

			got, err := r.readAll()
			require.Error(t, err)
			require.Equal(t, "true", got[:4])
			if err == io.EOF {
				require.True(t, m.ended)
				require.Len(t, got, int(m.length), "a clean end at the wrong offset")
			}
			return fmt.Sprintf("%q, then %v", got, err)
		}
		require.Equal(t, outcome(nil), outcome(sizes))
	})
}
