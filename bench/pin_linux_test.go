package main

import (
	"os"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestEveryThreadIsPinned(t *testing.T) {
	tr := shortTrial(t)
	for pin, want := range map[pinning][2][]int{apart: {tr.CPUs[:1], tr.CPUs[1:]}, together: {tr.CPUs[:], tr.CPUs[:]}} {
		tr.Pin = pin
		s, err := smallTrips.over(viaShm).start(t.Context(), tr)
		require.NoError(t, err)
		assert.NoError(t, s.takeTurn())
		c := s.(*processSet)
		for i, w := range []*worker{c.clients[0], c.server} {
			var wanted, got unix.CPUSet
			for _, cpu := range want[i] {
				wanted.Set(cpu)
			}
			threads, err := os.ReadDir("/proc/" + strconv.Itoa(w.process.Pid) + "/task")
			require.NoError(t, err)
			for _, thread := range threads {
				id, err := strconv.Atoi(thread.Name())
				require.NoError(t, err)
				require.NoError(t, unix.SchedGetaffinity(id, &got))
				assert.Equal(t, wanted, got, "%s, %s", pin, w.role)
			}
		}
		_, err = s.finish()
		assert.NoError(t, err)
	}
}
