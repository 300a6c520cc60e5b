package sdp

import (
	"fmt"
	"io"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
)

// commandTime is within the 0.1 ms to several that a card's firmware is thought to take.
const commandTime = 500 * time.Microsecond

// BenchmarkFakeCardStorm times an established connection's round trips, either alone or while 1,000
// others are dialled at once and then closed. A trip is due every millisecond and is timed from
// then, so a long stall counts for each that it delays. The storm's garbage starts the collector,
// which delays every goroutine, so one case turns it off to show what the slow commands alone cost.
func BenchmarkFakeCardStorm(b *testing.B) {
	for name, conns := range map[string]int{"quiet": 0, "storm": 1000, "nogc": 1000} {
		b.Run(name, func(b *testing.B) {
			if name == "nogc" {
				defer debug.SetGCPercent(debug.SetGCPercent(-1))
			}
			fx := fakeSetup{device: fake.Options{Inline: 236, Unchecked: true}}.fixture(b, RDMA)
			fx.server.fake.SetCommandTime(commandTime)
			fx.client.fake.SetCommandTime(commandTime)
			c, s := fx.pair(b)
			go io.Copy(s, s) //nolint:errcheck // ends when the benchmark closes s
			var trips []time.Duration
			for b.Loop() {
				var over atomic.Bool
				ln := fx.listen(b)
				go func() {
					defer over.Store(true)
					fx.storm(b, ln, conns)
				}()
				for buf, due := make([]byte, 64), time.Now(); !over.Load(); due = due.Add(time.Millisecond) {
					time.Sleep(time.Until(due))
					must[int](b)(c.Write(buf))
					must[int](b)(io.ReadFull(c, buf))
					trips = append(trips, time.Since(due))
				}
			}
			slices.Sort(trips)
			b.ReportMetric(float64(trips[len(trips)*99/100]), "p99-ns")
		})
	}
}

// storm returns when that many connections have come and gone, and no sooner than after a second.
func (fx *fixture) storm(b *testing.B, ln *Listener, conns int) {
	var all sync.WaitGroup
	all.Go(func() { time.Sleep(time.Second) })
	for range conns {
		all.Go(func() {
			c, err := fx.dialer().Dial("tcp", ln.Addr().String())
			if !assert.NoError(b, err) {
				return
			}
			defer c.Close()
			assert.Equal(b, RDMA, TransportOf(c))
			if s, err := ln.Accept(); assert.NoError(b, err) {
				_ = s.Close()
			}
		})
	}
	all.Wait()
	assert.NoError(b, testkit.Poll(testkit.Timeout, func() error {
		if left := fx.server.fake.Live().QPs + fx.client.fake.Live().QPs; left > 2 {
			return fmt.Errorf("%d queue pairs are left", left)
		}
		return nil
	}))
}
