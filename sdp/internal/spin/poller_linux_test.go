package spin

import (
	"os"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// runOthers runs the runnable goroutines, but not the poller. One Gosched in 61
// comes straight back.
func runOthers() {
	for range 3 {
		runtime.Gosched()
	}
}

// The runtime's monitor polls too, every 10 ms, and hands on what it finds in its own
// time. So one event would prove nothing, and a few may be late.
func TestSpinnersThatHoldEveryProcessorLetThePollerRun(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	var fds [2]int
	require.NoError(t, unix.Pipe2(fds[:], unix.O_NONBLOCK|unix.O_CLOEXEC))
	in, out := os.NewFile(uintptr(fds[0]), "in"), os.NewFile(uintptr(fds[1]), "out")
	defer in.Close()
	defer out.Close()
	var got atomic.Int64
	go func() {
		for b := make([]byte, 1); ; got.Add(1) {
			if _, err := in.Read(b); err != nil {
				return
			}
		}
	}()

	// A thread may be blocked in the poller from earlier. This event ends that.
	runOthers()
	_, err := unix.Write(fds[1], []byte{0})
	require.NoError(t, err)
	for got.Load() == 0 {
		runOthers()
	}

	var s counted
	s.ready.Store(true)
	w := Waiter{source: &s, stop: new(atomic.Uint32), procs: 1, policy: newPolicy(time.Hour), whileContended: newPolicy(time.Hour)}
	prompt := 0
	for sent := int64(2); sent <= 100; sent++ {
		runOthers() // the reader parks
		_, err := unix.Write(fds[1], []byte{0})
		require.NoError(t, err)
		poller.next.Store(0) // as if the interval had passed
		w.Wait(0)
		if runOthers(); got.Load() == sent {
			prompt++
		}
		for got.Load() < sent {
			runOthers()
		}
	}
	require.Greater(t, prompt, 50)
	require.Zero(t, s.parks, "the peer was made to wake us")
}
