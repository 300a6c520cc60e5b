package testkit

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
)

// The pattern is an endless stream of random bytes that repeats after Period.
const (
	// Period is prime, so that the loss or repetition of a whole buffer, ring or
	// window always shows. It is not next to a power of two, because tests of
	// boundaries write those sizes.
	Period = 262147

	// seedStride is Period divided by the golden ratio, which keeps the offsets
	// of small seeds far from each other.
	seedStride = 162016
)

// twoPeriods lets a slice of up to one period start at any offset.
var twoPeriods = sync.OnceValue(func() []byte {
	b := make([]byte, Period)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b) // It never fails.
	return bytes.Repeat(b, 2)
})

// ErrWrongBytes is wrapped by the error for data that is not the pattern.
var ErrWrongBytes = errors.New("wrong byte")

// Pattern returns n bytes of the pattern, which the caller may change. Each seed
// selects another starting offset, and seed 0 selects offset 0.
func Pattern(seed, n int) []byte {
	var s Stream
	s.offset.Store(int64(uint64(seed) % Period * seedStride))
	b := make([]byte, n)
	_, _ = s.Read(b) // It never fails.
	return b
}

// PatternAt returns the n bytes of the pattern that start at offset. It does not
// allocate if n is at most Period, so the caller must not change them.
func PatternAt(offset int64, n int) []byte {
	rest := twoPeriods()[offset%Period:]
	if n <= Period {
		return rest[:n:n]
	}
	return bytes.Repeat(rest[:Period], n/Period+1)[:n]
}

// Check returns an error unless got is what the pattern has at offset.
func Check(offset int64, got []byte) error {
	for len(got) > 0 {
		want := PatternAt(offset, min(len(got), Period))
		if !bytes.HasPrefix(got, want) {
			i := 0
			for got[i] == want[i] {
				i++
			}
			return fmt.Errorf("%w at offset %d: got %#02x; want %#02x", ErrWrongBytes, offset+int64(i), got[i], want[i])
		}
		got, offset = got[len(want):], offset+int64(len(want))
	}
	return nil
}

// A Stream is a position in the pattern, at first offset 0. Use one as the source
// of a copy to send the pattern, and another as the destination to check it.
type Stream struct{ offset atomic.Int64 }

// Offset returns how many bytes have been read or written. It may be called
// while another goroutine reads or writes.
func (s *Stream) Offset() int64 { return s.offset.Load() }

// Read fills b with the next bytes of the pattern. It never fails.
func (s *Stream) Read(b []byte) (int, error) {
	for rest := b; len(rest) > 0; {
		n := copy(rest, PatternAt(s.Offset(), Period))
		s.offset.Add(int64(n))
		rest = rest[n:]
	}
	return len(b), nil
}

// Write fails unless b holds the next bytes of the pattern.
func (s *Stream) Write(b []byte) (int, error) {
	if err := Check(s.Offset(), b); err != nil {
		return 0, err
	}
	s.offset.Add(int64(len(b)))
	return len(b), nil
}
