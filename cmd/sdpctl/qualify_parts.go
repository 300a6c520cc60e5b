package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/sdp"
)

const (
	// burstSize connections fit the usual locked-memory limit even with 64 KiB pages.
	burstSize    = 32
	churnMessage = 1 << 10
	trafficConns = 4
	// maxInline is above every known device's limit for inline data.
	maxInline = 320
)

// trafficSizes has every size that might go inline, and each power of two beyond with its neighbours.
func trafficSizes() (sizes []int) {
	for n := 1; n <= maxInline; n++ {
		sizes = append(sizes, n)
	}
	for n := 512; n <= maxMessage; n *= 2 {
		sizes = append(sizes, n-1, n, n+1)
	}
	return sizes[:len(sizes)-1] // the last is over the server's limit
}

// together runs n calls at once, and returns the error that came first.
func together(n int, f func(i int) error) error {
	errs := make(chan error, n)
	for i := range n {
		go func() { errs <- f(i) }()
	}
	var first error
	for range n {
		first = cmp.Or(first, <-errs)
	}
	return first
}

// session dials as a program would, with a companion, except that it waits longer for RDMA.
// It calls use on the connection, and ends it in order.
func (q *qualifier) session(size int, use func(c net.Conn, dialTime time.Duration) error) error {
	dialer := sdp.Dialer{Transports: []sdp.Transport{q.transport}, DialWait: q.timeout, Timeout: q.timeout}
	if allowsTCP() {
		dialer.Transports, dialer.Timeout = append(dialer.Transports, sdp.TCP), 2*q.timeout
	}
	start := time.Now()
	c, err := dialer.Dial("tcp", q.address)
	if err != nil {
		return fmt.Errorf("a dial failed: %w", err)
	}
	defer c.Close()
	dialTime := time.Since(start)
	if got := sdp.TransportOf(c); got != q.transport {
		return fmt.Errorf("a dial %w: it got %v, not %v", errFellBack, got, q.transport)
	}
	if err := sendRequest(c, request{modeChecked, size, maxDuration}, q.timeout); err != nil {
		return err
	}
	if err := use(c, dialTime); err != nil {
		return err
	}
	if err := c.SetDeadline(time.Now().Add(q.timeout)); err != nil {
		return err
	}
	if err := closeWrite(c); err != nil {
		return err
	}
	switch _, err := c.Read(make([]byte, 1)); err {
	case io.EOF:
		return nil
	case nil:
		return errors.New("the client read more bytes than were sent")
	default:
		return fmt.Errorf("a connection did not end in order: %w", err)
	}
}

var errFellBack = errors.New("fell back")

func (q *qualifier) exchange(c net.Conn, size, count int) error {
	return step{rand.Uint64(), uint32(size), uint8(count)}.drive(c, q.timeout)
}

func (q *qualifier) connect(context.Context) (detail string, err error) {
	err = q.session(churnMessage, func(c net.Conn, dialTime time.Duration) error {
		detail = fmt.Sprintf("%v from %v in %s", q.transport, c.LocalAddr(), formatTime(dialTime))
		return q.exchange(c, churnMessage, 1)
	})
	// A dial that falls back keeps its error to itself.
	if errors.Is(err, errFellBack) {
		alone := try(q.address, q.timeout, q.transport)
		err = fmt.Errorf("%w; %v alone: %s", err, q.transport, cmp.Or(alone.Error, "connects"))
	}
	return detail, err
}

// openAtOnce makes n connections, and ends none until all have carried bytes.
func (q *qualifier) openAtOnce(n int, dialTimes *histogram) error {
	var open sync.WaitGroup
	open.Add(n)
	times := make([]time.Duration, n)
	err := together(n, func(i int) error {
		arrive := sync.OnceFunc(open.Done)
		defer arrive()
		return q.session(churnMessage, func(c net.Conn, dialTime time.Duration) error {
			times[i] = dialTime
			if err := q.exchange(c, churnMessage, 1); err != nil {
				return err
			}
			arrive()
			open.Wait()
			return nil
		})
	})
	for _, t := range times {
		dialTimes.add(t)
	}
	return err
}

func (q *qualifier) churn(ctx context.Context) (string, error) {
	var single, bursts histogram
	// A first burst makes what is made only once, such as workers and pools, which leaks must not count.
	err := q.openAtOnce(q.burst, &bursts)
	if err == nil {
		_ = q.await(ctx, func() error { return q.leaked(q.report.hosts) }) // leaks reports what stays
	}
	q.settled = q.report.hosts
	for start := time.Now(); err == nil; {
		for i := 0; i < max(1, q.burst/4) && err == nil; i++ {
			err = q.openAtOnce(1, &single)
		}
		if err == nil {
			err = q.openAtOnce(q.burst, &bursts)
		}
		if time.Since(start) >= q.duration || ctx.Err() != nil {
			break
		}
	}
	if err != nil {
		return "", fmt.Errorf("within %d connections: %w", single.count+bursts.count, err)
	}
	dials := func(h *histogram) string {
		return fmt.Sprintf("median dial %s, slowest %s", formatTime(h.quantile(0.5)), formatTime(h.longest))
	}
	return fmt.Sprintf("%d connections one by one (%s), and %d in bursts of %d (%s)", single.count, dials(&single), bursts.count, q.burst, dials(&bursts)), nil
}

// await looks at both hosts until check passes, since connections are torn down in the background.
func (q *qualifier) await(ctx context.Context, check func() error) error {
	for start := time.Now(); ; {
		if err := q.look(); err != nil {
			return err
		}
		if err := check(); err == nil || time.Since(start) > q.timeout || ctx.Err() != nil {
			return err
		}
		time.Sleep(10*time.Millisecond + time.Since(start)/4)
	}
}

// leaked names what either host holds beyond what it did before. It allows no connection
// or queue pair. The rest varies by itself, so it may grow by what one burst takes.
func (q *qualifier) leaked(earlier hosts) error {
	var leaks []string
	q.report.each(earlier, func(name string, now, before *snapshot) {
		burst := int64(q.burst)
		for _, held := range []struct {
			what      string
			now, most int64
		}{
			{"connections", now.Usage.Connections, 0},
			{"queue pairs", now.Usage.QueuePairs, 0},
			{"descriptors", now.Usage.Descriptors, before.Usage.Descriptors + burst},
			{"goroutines", now.Usage.Goroutines, before.Usage.Goroutines + burst},
			{"bytes of registered memory", now.Usage.Pinned, before.Usage.Pinned + burst*64<<10},
		} {
			if held.now > held.most {
				leaks = append(leaks, fmt.Sprintf("the %s still has %d %s, and should have at most %d", name, held.now, held.what, held.most))
			}
		}
	})
	if leaks != nil {
		return errors.New(strings.Join(leaks, "; "))
	}
	return nil
}

func (q *qualifier) leaks(ctx context.Context) (string, error) {
	err := q.await(ctx, func() error { return q.leaked(q.settled) })
	details := []string{"no connection or queue pair is left"}
	q.report.each(q.settled, func(name string, now, before *snapshot) {
		details = append(details, fmt.Sprintf("%s %+d descriptors, %+d goroutines, %+d KiB registered", name,
			now.Usage.Descriptors-before.Usage.Descriptors, now.Usage.Goroutines-before.Usage.Goroutines, (now.Usage.Pinned-before.Usage.Pinned)>>10))
	})
	return strings.Join(details, "; "), err
}

// traffic has a few connections share the sizes, and go on with random ones for the rest of the
// time. Each size goes alone, and then in a run that is long enough to use up the credits.
func (q *qualifier) traffic(ctx context.Context) (string, error) {
	ctx, stopAll := context.WithCancel(ctx)
	defer stopAll()
	var next, messages, bytes atomic.Int64
	largest, start := slices.Max(q.sizes), time.Now()
	more := func() bool {
		return ctx.Err() == nil && (next.Load() < int64(len(q.sizes)) || time.Since(start) < q.duration)
	}
	send := func(c net.Conn, _ time.Duration) error {
		// The server limits a connection's time, so a long run goes on with another.
		for opened := time.Now(); more() && time.Since(opened) < maxDuration/2; {
			size := 1 + rand.IntN(max(1, largest>>rand.IntN(16)))
			if i := int(next.Add(1)) - 1; i < len(q.sizes) {
				size = q.sizes[i]
			}
			for _, count := range []int{1, min(max(1<<20/size, 2), 64)} {
				if err := q.exchange(c, size, count); err != nil {
					return err
				}
				messages.Add(int64(count))
				bytes.Add(int64(count * size))
			}
		}
		return nil
	}
	err := together(trafficConns, func(int) error {
		for {
			if err := q.session(largest, send); err != nil {
				stopAll()
				return err
			}
			if !more() {
				return nil
			}
		}
	})
	return fmt.Sprintf("%d messages of 1 B to %s on %d connections at once: %s each way, and every byte right",
		messages.Load(), formatSize(uint64(largest)), trafficConns, formatSize(uint64(bytes.Load()))), err
}

// benchmark dials each transport alone, so a connection can neither fall back nor move.
func (q *qualifier) benchmark(ctx context.Context) (string, error) {
	o := benchOptions{transports: transportsFlag{q.transport}, duration: durationFlag{value: q.duration}, size: 64, writeSize: 64 << 10, timeout: &q.timeout}
	if allowsTCP() && !q.serverLacksTCP {
		o.transports = append(o.transports, sdp.TCP)
	}
	r := o.measureAll(ctx, q.address, q.progress)
	q.report.Bench = &r
	for _, b := range r.Results {
		if !b.OK {
			return "", fmt.Errorf("%v: %s", b.Transport, b.Error)
		}
	}
	return "measured " + join(o.transports, " and "), nil
}
