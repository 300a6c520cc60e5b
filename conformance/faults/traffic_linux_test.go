package faults

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit/agent"
	"github.com/sdpnet/sdpnet/sdp"
)

// bystander keeps an unrelated connection of this process busy for the rest of the
// test. It must see no error, and must still carry data at the end.
func bystander(t *testing.T, tr sdp.Transport) {
	t.Helper()
	ln, e := listen(t, local(tr))
	near, far := agent.NewFlow(dial(t, e)), accept(t, ln, e)
	require.NoError(t, ln.Close())
	go agent.EchoConn(far)
	require.NoError(t, near.Exchange(100))

	stop := make(chan struct{})
	wait := background(t, func() error {
		for {
			select {
			case <-stop:
				return near.Exchange(100 << 10)
			case <-time.After(20 * time.Millisecond):
			}
			if err := near.Exchange(100); err != nil {
				return err
			}
		}
	})
	t.Cleanup(func() {
		close(stop)
		assert.NoError(t, wait(), "the bystander")
	})
}

// inParallel calls f for each i below n, from several goroutines, until one fails.
func inParallel(goroutines, n int, f func(i int) error) error {
	var next atomic.Int64
	var wg sync.WaitGroup
	errs := make([]error, goroutines)
	for g := range errs {
		wg.Go(func() {
			for i := int(next.Add(1)) - 1; i < n; i = int(next.Add(1)) - 1 {
				if err := f(i); err != nil {
					errs[g] = fmt.Errorf("number %d: %w", i, err)
					next.Store(int64(n))
				}
			}
		})
	}
	wg.Wait()
	return errors.Join(errs...)
}

// openMany makes n connections to an echo server, each with one round trip.
func openMany(t *testing.T, e agent.Endpoint, n int) []*agent.Flow {
	t.Helper()
	flows := make([]*agent.Flow, n)
	t.Cleanup(func() {
		for _, f := range flows {
			if f != nil {
				f.Close()
			}
		}
	})
	require.NoError(t, inParallel(4, n, func(i int) error {
		c, err := e.Dial(t.Context())
		if err != nil {
			return err
		}
		flows[i] = agent.NewFlow(c)
		return flows[i].Exchange(64)
	}))
	return flows
}

// echoOnce connects to an echo server, makes a round trip and closes.
func echoOnce(t *testing.T, e agent.Endpoint) error {
	c, err := e.Dial(t.Context())
	if err != nil {
		return err
	}
	return errors.Join(agent.NewFlow(c).Exchange(64), c.Close())
}
