package endpoint

import (
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
	"github.com/sdpnet/sdpnet/verbs"
)

// These stand for a connection on which nothing arrives.
type (
	emptyCQ     struct{ provider.CQ }
	idleHandler struct{ Handler }
)

func (emptyCQ) Poll([]verbs.Completion) (int, error) { return 0, nil }
func (idleHandler) Advance() error                   { return nil }
func (idleHandler) Is(Condition) bool                { return false }

func TestTicksBackOffOnlyWithFewerThanThreeProcessors(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	for procs, want := range map[int]time.Duration{2: maxTickInterval, 3: minTickInterval} {
		runtime.GOMAXPROCS(procs)
		w := &worker{timer: realtime.AfterFunc(time.Hour, func() {})} // which leaves the ticking to the test
		for range 8 {
			w.pollOnTimer(&Endpoint{worker: w, state: open, cq: emptyCQ{}, handler: idleHandler{}})
		}
		for range 8 {
			for _, e := range w.onTimer {
				e.polling.polled = true
			}
			w.tick()
		}
		assert.Equal(t, want, w.interval, "with %d processors", procs)
	}
}
