package twohosts

import (
	"bytes"
	"fmt"
	"io"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
)

// period is prime, so that no buffer or window can slip by a whole period.
const period = 262147

var cycle = sync.OnceValue(func() []byte {
	b := make([]byte, period)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
})

// A pattern is a place in the endless stream that every test sends. Reading
// yields the next bytes, and writing fails unless it is given them.
type pattern struct{ offset atomic.Int64 }

func (p *pattern) next(limit int) []byte {
	b := cycle()[p.offset.Load()%period:]
	return b[:min(limit, len(b))]
}

func (p *pattern) Read(b []byte) (int, error) {
	n := copy(b, p.next(len(b)))
	p.offset.Add(int64(n))
	return n, nil
}

func (p *pattern) Write(b []byte) (n int, err error) {
	for n < len(b) {
		want := p.next(len(b) - n)
		if !bytes.HasPrefix(b[n:], want) {
			return n, fmt.Errorf("wrong byte among the %d at offset %d", len(want), p.offset.Load())
		}
		n += len(want)
		p.offset.Add(int64(len(want)))
	}
	return n, nil
}

func TestPatternCatchesDamage(t *testing.T) {
	sent := make([]byte, 2*period)
	_, err := io.ReadFull(new(pattern), sent)
	require.NoError(t, err)
	_, err = new(pattern).Write(sent)
	require.NoError(t, err)

	const at = period + 100
	for name, damaged := range map[string][][]byte{
		"gap":    {sent[:at], sent[at+4096:]},
		"repeat": {sent[:at], sent[at-4096:]},
		"change": {sent[:at], {^sent[at]}, sent[at+1:]},
	} {
		_, err = new(pattern).Write(bytes.Join(damaged, nil))
		require.ErrorContains(t, err, "wrong byte", name)
	}
}
