package peers

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	listener   = Key{Transport: peer.Transport, Host: peer.Host, Port: port}
	errSetback = errors.New("setback")
)

// overlapping records the failures of two dials that ran at the same time, and returns for how
// many seconds they keep others away.
func overlapping(table *Table, record func(Key, time.Time, error)) (seconds int) {
	start := time.Now()
	time.Sleep(time.Millisecond)
	record(listener, start, errSetback)
	record(listener, start, errSetback)
	for ; table.Failure(listener, 0) != nil; seconds++ {
		time.Sleep(time.Second)
	}
	return seconds
}

func TestFailedProofsBackOff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var table Table
		for _, want := range []int{1, 2, 4, 8, 16, 30, 30} {
			assert.Equal(t, want, overlapping(&table, table.BackOff))
		}
		table.BackOff(listener, time.Now(), errSetback)
		table.Gone(listener)
		require.NoError(t, table.Failure(listener, 0))
		assert.Equal(t, 1, overlapping(&table, table.BackOff))

		start := time.Now()
		time.Sleep(time.Second)
		table.Answered(listener)
		table.BackOff(listener, start, errSetback)
		assert.Zero(t, overlapping(&table, table.BackOff), "one failure after a proof may be a restart")
		assert.Equal(t, 1, overlapping(&table, table.BackOff))
	})
}

func TestARefusalIsRememberedOnlyIfItCantBeARestart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var table Table
		refusals := func(want ...int) {
			t.Helper()
			for _, seconds := range want {
				assert.Equal(t, seconds, overlapping(&table, table.Refused))
			}
		}
		refusals(0, 1, 1)
		table.Gone(listener)
		refusals(0)
		time.Sleep(recently)
		refusals(0, 1)
		table.Answered(listener)
		refusals(0, 0, 0)
		time.Sleep(recently)
		refusals(0, 1)
	})
}
