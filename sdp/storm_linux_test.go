package sdp

import (
	"fmt"
	"io"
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
// others are dialled at once and then closed. Both its ends run on one goroutine, so that a trip
// waits only for the library.
func BenchmarkFakeCardStorm(b *testing.B) {
	for name, conns := range map[string]int{"quiet": 0, "storm": 1000} {
		b.Run(name, func(b *testing.B) {
			fx := fakeSetup{device: fake.Options{Inline: 236, Unchecked: true}}.fixture(b, RDMA)
			fx.server.fake.SetCommandTime(commandTime)
			fx.client.fake.SetCommandTime(commandTime)
			c, s := fx.pair(b)
			var trips []time.Duration
			for b.Loop() {
				var over atomic.Bool
				go func() {
					defer over.Store(true)
					fx.storm(b, conns)
				}()
				for buf := make([]byte, 64); !over.Load(); {
					start := time.Now()
					for _, end := range [][2]*Conn{{c, s}, {s, c}} {
						_, err := end[0].Write(buf)
						if err == nil {
							_, err = io.ReadFull(end[1], buf)
						}
						if err != nil {
							b.Fatal(err)
						}
					}
					trips = append(trips, time.Since(start))
				}
			}
			slices.Sort(trips)
			b.ReportMetric(float64(trips[len(trips)*99/100]), "p99-ns")
		})
	}
}

// storm returns when that many connections have come and gone, and no sooner than after 200 ms.
func (fx *fixture) storm(b *testing.B, conns int) {
	ln := fx.listen(b)
	var all sync.WaitGroup
	all.Go(func() { time.Sleep(200 * time.Millisecond) })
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
