package twohosts

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
)

// A Pace is how a stream is written: in pieces of random sizes, with pauses between.
type Pace struct {
	Largest int64
	Pause   time.Duration
}

var (
	// gentle leaves an emulated guest time for other things.
	gentle   = Pace{Largest: 16 << 10, Pause: 100 * time.Millisecond}
	fullTilt = Pace{Largest: 256 << 10}
)

// A Writing is a stream to be written.
type Writing struct {
	Conn agent.ID
	Pace Pace
}

// A Reading is a stream that has been read.
type Reading struct {
	Bytes        int64
	LongestPause time.Duration
}

var finished sync.Map // has the ID of each connection whose stream is to end

var (
	// writeStream writes until endStream, and then calls CloseWrite. It returns how many
	// bytes the connection has sent since it was opened.
	writeStream = agent.Define("WriteStream", func(w Writing) (int64, error) {
		f, random := agent.FlowOf(w.Conn), rand.New(rand.NewPCG(uint64(w.Conn), 0))
		for {
			// Small and large messages take different ways, so both must be common.
			if err := f.Send(1 + random.Int64N(w.Pace.Largest)>>random.IntN(8)); err != nil {
				return f.Sent(), err
			}
			if _, ok := finished.Load(w.Conn); ok {
				return f.Sent(), f.CloseWrite()
			}
			time.Sleep(w.Pace.Pause)
		}
	})

	endStream = agent.DefineAction("EndStream", func(id agent.ID) error {
		finished.Store(id, true)
		return nil
	})

	// readStream reads and checks bytes up to a clean end.
	readStream = agent.Define("ReadStream", func(id agent.ID) (Reading, error) {
		f := agent.FlowOf(id)
		err := f.Drain()
		return Reading{f.Received(), f.LongestRead()}, err
	})
)

// A stream is one direction of a link, on which bytes flow until finish.
type stream struct {
	from, to conn
	writing  transfer
	reading  agent.Pending[Reading]
}

// startWriting starts a stream that nobody reads until startReading.
func startWriting(from, to conn, pace Pace) *stream {
	return &stream{from: from, to: to, writing: writeStream.Start(from.p, Writing{from.ID, pace})}
}

func (s *stream) startReading() *stream {
	s.reading = readStream.Start(s.to.p, s.to.ID)
	return s
}

// streams are several, which are handled at once.
type streams []*stream

// bothWays starts a stream in each direction of each link.
func bothWays(pace Pace, links ...link) (all streams) {
	for _, k := range links {
		all = append(all, startWriting(k.client, k.server, pace).startReading(), startWriting(k.server, k.client, pace).startReading())
	}
	return all
}

func (all streams) requireRunning(t *testing.T) {
	t.Helper()
	for _, s := range all {
		if s.writing.Done() {
			t.Fatalf("writing from %v to %v has ended: %+v", s.from.Local, s.from.Remote, s.writing.Reply(t))
		}
		if s.reading.Done() {
			t.Fatalf("reading at %v from %v has ended: %+v", s.to.Local, s.to.Remote, s.reading.Reply(t))
		}
	}
}

// awaitProgress waits until each reader has had more than it has now.
func (all streams) awaitProgress(t *testing.T) {
	t.Helper()
	received := func() (counts []int64) {
		var asked []agent.Pending[agent.Status]
		for _, s := range all {
			asked = append(asked, agent.Progress.Start(s.to.p, s.to.ID))
		}
		for _, status := range asked {
			counts = append(counts, status.Wait(t).Value.Received)
		}
		return counts
	}
	before := received()
	testkit.EventuallyNoError(t, func() error {
		all.requireRunning(t)
		for i, n := range received() {
			if n == before[i] {
				return fmt.Errorf("%v is stuck at %d bytes from %v", all[i].to.Local, n, all[i].to.Remote)
			}
		}
		return nil
	})
}

// finish ends the streams, and requires that each reader has had every byte and then
// EOF. It returns the sum of their lengths, and the longest pause in any.
func (all streams) finish(t *testing.T) (total Reading) {
	t.Helper()
	for _, s := range all {
		endStream.Start(s.from.p, s.from.ID)
	}
	for _, s := range all {
		sent, read := s.writing.Wait(t).Value, s.reading.Wait(t).Value
		require.Equal(t, sent, read.Bytes, "bytes from %v to %v", s.from.Local, s.from.Remote)
		total = Reading{total.Bytes + sent, max(total.LongestPause, read.LongestPause)}
	}
	return total
}

// A Flood is connections that are written to as fast as they allow, for a time.
type Flood struct {
	Conns []agent.ID
	For   time.Duration
}

// Totals are the bytes that a connection has carried.
type Totals struct{ Sent, Received int64 }

// floodAll also reads each connection to its end. It is one command because a guest
// that is this busy takes seconds over each.
var floodAll = agent.Define("FloodAll", func(flood Flood) ([]Totals, error) {
	var running sync.WaitGroup
	end, errs := time.Now().Add(flood.For), make([]error, 2*len(flood.Conns))
	for i, id := range flood.Conns {
		f := agent.FlowOf(id)
		running.Go(func() { errs[2*i] = f.Drain() })
		running.Go(func() {
			var err error
			for more := true; more; more = err == nil && time.Now().Before(end) {
				err = f.Send(agent.Chunk)
			}
			errs[2*i+1] = errors.Join(err, f.CloseWrite())
		})
	}
	running.Wait()
	var totals []Totals
	for _, id := range flood.Conns {
		totals = append(totals, Totals{agent.FlowOf(id).Sent(), agent.FlowOf(id).Received()})
	}
	return totals, errors.Join(errs...)
})

// flood fills both directions of the links for a time, and requires that every byte arrives.
func (s *service) flood(t *testing.T, d time.Duration, links ...link) (each []Totals) {
	t.Helper()
	var clients, servers []agent.ID
	for _, k := range links {
		clients, servers = append(clients, k.client.ID), append(servers, k.server.ID)
	}
	serving := floodAll.Start(s.server, Flood{servers, d})
	each = floodAll.Call(t, s.client, Flood{clients, d})
	for i, server := range serving.Wait(t).Value {
		require.Equal(t, Totals{server.Received, server.Sent}, each[i])
	}
	return each
}

var sinceLastWrite = agent.Define("SinceLastWrite", func(id agent.ID) (time.Duration, error) {
	if f := agent.FlowOf(id); f.Sent() > 0 {
		return time.Since(f.LastWrite()), nil
	}
	return 0, nil
})

// awaitBlocked waits until the writer has been in one Write for a second.
func (s *stream) awaitBlocked(t *testing.T) {
	t.Helper()
	testkit.Eventually(t, "a Write to block", func() bool {
		if s.writing.Done() {
			t.Fatalf("writing has ended: %+v", s.writing.Reply(t))
		}
		return sinceLastWrite.Call(t, s.from.p, s.from.ID) > time.Second
	})
}

// pass sends n bytes on a link that stays open, and requires that they arrive.
func pass(t *testing.T, from, to conn, n int64) {
	t.Helper()
	writing := from.send(n, agent.StayOpen)
	to.receive(n).Wait(t)
	writing.Wait(t)
}
