package sdp

import (
	"io"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/cm"
)

func TestAFloodStarvesNeitherItsWorkerNorNewConnections(t *testing.T) {
	t.Setenv("SDP_SPIN", "0") // so that every wait depends on the worker
	for _, want := range []Transport{RDMA, Rsocket} {
		t.Run(want.String(), func(t *testing.T) {
			fx := fakeSetup{device: ordinary, configure: func(c *cm.Config) { c.Workers = 1 }}.fixture(t, want)
			ln := fx.listen(t)
			source, sink := fx.connect(t, ln, want)
			var flood sync.WaitGroup
			defer flood.Wait()
			defer source.Close()
			flood.Go(func() { _, _ = io.Copy(io.Discard, sink) })
			flood.Go(func() {
				for b := make([]byte, 64); ; {
					if _, err := source.Write(b); err != nil {
						return
					}
				}
			})
			testkit.Eventually(t, "the flood", func() bool { return sink.(*Conn).Stats().BytesRead > 1<<20 })
			for range 3 {
				c, s := fx.connect(t, ln, want)
				echo(t, s, 1)
				for range 5 {
					roundTrip(t, c, make([]byte, 1))
				}
			}
			assert.Equal(t, []int{4}, fx.server.stats().Workers["fake0"])
		})
	}
}
