package chunks

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

func TestQueueKeepsBytesInOrder(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, q := range []*Queue{{}, {Small: true}} {
		var written, read int64
		for range 2000 {
			if n := random.IntN(2 * largeSize); random.IntN(8) == 0 {
				q.Write(testkit.PatternAt(written, n))
				written += int64(n)
			} else if q.Len() > 0 {
				first := q.Peek()
				n = min(n, len(first))
				require.NoError(t, testkit.Check(read, first))
				q.Skip(n)
				read += int64(n)
			}
			require.EqualValues(t, written-read, q.Len())
		}
		require.Positive(t, read)
	}
}
