package faults

import (
	"encoding/binary"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
	"github.com/sdpnet/sdpnet/sdp"
)

// count picks a size for a transport. Emulation and the race detector are too
// slow for the larger one, which a plain run covers.
func count(tr sdp.Transport, large, small int) int {
	if onDevice(tr) || inGuest || reduced() {
		return small
	}
	return large
}

// echoThenStopKeepAlive is an echo server that turns keepalive off once it has
// echoed the 64 bytes of openMany and one more.
var echoThenStopKeepAlive = agent.DefineServer("EchoThenStopKeepAlive", func(c net.Conn) {
	defer c.Close()
	if _, err := io.CopyN(c, c, 64+1); err == nil && c.(*sdp.Conn).SetKeepAlive(false) == nil {
		agent.EchoConn(c)
	}
})

func TestIdleConnectionsCostNothing(t *testing.T) {
	inEachMode(t, func(t *testing.T, e agent.Endpoint) {
		if !isolate(t) {
			return
		}
		// Only RDMA without a companion sends keepalive probes itself.
		connections, probing := 1000, e.Transports[0] == sdp.RDMA && !hasCompanion(e)
		if e.Transports[0] == sdp.RDMA {
			connections = testkit.Size(connections, 300)
		}
		p := spawn(t)
		e, ends := p.serve(e, echoThenStopKeepAlive), bothEnds(t, p)
		spareThreads()
		p.spareThreads()
		threads := [2]int{ends[0].usage().Threads, ends[1].usage().Threads}
		flows := openMany(t, e, connections)
		reads := background(t, func() error {
			return inParallel(connections, connections, func(i int) error { return flows[i].Receive(2) })
		})
		awaitParked(t, "sdp.(*Conn).Read", connections)
		for i, end := range ends {
			u := end.collected()
			require.Equal(t, connections, u.Open)
			require.LessOrEqual(t, u.Threads, threads[i], "threads of the %s", end.name)
			// On an emulated device the keepalive probes alone exceed the limit. Their cost is logged below.
			if !probing || !inGuest {
				end.awaitIdle(t)
			}
		}

		interval := time.Second
		if probing {
			interval = 15 * time.Second // one keepalive probe for each connection
		}
		before := [2]time.Duration{ends[0].cpu(t), ends[1].cpu(t)}
		time.Sleep(interval)
		for i, end := range ends {
			used := end.cpu(t) - before[i]
			t.Logf("the %s used %v in %v: %.3f%% of a processor", end.name, used, interval, 100*used.Seconds()/interval.Seconds())
		}

		// Without keepalive probes, both processes must be idle on any device.
		for _, f := range flows {
			require.NoError(t, f.Conn.(*sdp.Conn).SetKeepAlive(false))
			require.NoError(t, f.Send(1))
		}
		awaitParked(t, "sdp.(*Conn).Read", connections)
		for _, end := range ends {
			end.awaitIdle(t)
		}

		for _, f := range flows {
			require.NoError(t, f.Send(1))
		}
		require.NoError(t, reads())
	}, sdp.SharedMemory)
}

func TestThousandsOfConnections(t *testing.T) {
	onFast(t, func(t *testing.T, tr sdp.Transport) {
		if !isolate(t) {
			return
		}
		total := count(tr, 5000, testkit.Size(2000, 800))
		p := spawn(t)
		e, ends := p.echo(local(tr)), bothEnds(t, p)
		openMany(t, e, 20) // This allocates what all connections share.
		base := [2]agent.Usage{ends[0].collected(), ends[1].collected()}

		var flows []*agent.Flow
		var took time.Duration
		growTo := func(n int) (resident [2]int) {
			began := time.Now()
			flows = append(flows, openMany(t, e, n-len(flows))...)
			took += time.Since(began)
			for i, end := range ends {
				u := end.collected()
				require.Equal(t, n, u.Open-base[i].Open)
				resident[i] = (u.Resident - base[i].Resident) / n
				pinned := (u.Pinned - base[i].Pinned) / n
				require.LessOrEqual(t, pinned, 16<<10)
				t.Logf("each of %d connections: %v, and at the %s %d bytes resident, %d pinned",
					n, took/time.Duration(n), end.name, resident[i], pinned)
			}
			return resident
		}
		// Resident memory varies by a megabyte or two, which would swamp fewer than 200 connections.
		few, many := growTo(max(total/10, 200)), growTo(total)
		for i, end := range ends {
			require.LessOrEqual(t, many[i], few[i]*5/4+4<<10, "bytes for each connection at the %s", end.name)
		}
		require.NoError(t, inParallel(4, total, func(i int) error { return flows[i].Exchange(64) }))
	})
}

// A message is echoed after a pause. Bytes 0 to 3 are its number, byte 4 is the
// pause in microseconds, and byte 5 is 1 if the pause must be exact.
type message [8]byte

func (m *message) pause() {
	d := time.Duration(m[4]) * time.Microsecond
	if m[5] == 0 {
		time.Sleep(d)
		return
	}
	for began := time.Now(); time.Since(began) < d; { //nolint:revive // a sleep this short overshoots
	}
}

// echoLate echoes each message after the pause that it asks for.
var echoLate = agent.DefineServer("EchoLate", func(c net.Conn) {
	defer c.Close()
	for m := new(message); ; {
		if _, err := io.ReadFull(c, m[:]); err != nil {
			return
		}
		m.pause()
		if _, err := c.Write(m[:]); err != nil {
			return
		}
	}
})

// roundTrips makes round trips, each with a pause at one end or the other.
func roundTrips(c net.Conn, random *rand.Rand, trips int, exact bool) error {
	var out, back message
	if exact {
		out[5] = 1
	}
	for i := range trips {
		if i%64 == 0 {
			_ = c.SetDeadline(time.Now().Add(testkit.Timeout))
		}
		binary.BigEndian.PutUint32(out[:], uint32(i))
		if out[4] = byte(random.IntN(201)); random.IntN(2) == 0 {
			out.pause()
			out[4] = 0
		}
		if _, err := c.Write(out[:]); err != nil {
			return err
		}
		if _, err := io.ReadFull(c, back[:]); err != nil {
			return fmt.Errorf("round trip %d: %w", i, err)
		}
		if back != out {
			return fmt.Errorf("%w: sent %x, got %x", testkit.ErrWrongBytes, out, back)
		}
	}
	return nil
}

func TestNoWakeUpIsLost(t *testing.T) {
	onFast(t, func(t *testing.T, tr sdp.Transport) {
		const seed = 1
		connections, trips, exactTrips := 100, 10_000, 10_000
		if inGuest || reduced() {
			connections, trips, exactTrips = 8, 500, 1000
		}
		p := spawn(t)
		e := local(tr)
		e.KeepAlive = -1 // A probe would wake a reader whose wake-up was lost, and so hide the fault.
		e = p.serve(e, echoLate)
		conns := make([]net.Conn, connections)
		for i := range conns {
			conns[i] = dial(t, e)
		}

		began := time.Now()
		require.NoError(t, inParallel(connections, connections, func(i int) error {
			return roundTrips(conns[i], rand.New(rand.NewPCG(seed, uint64(i))), trips, false)
		}))
		t.Logf("%d round trips on %d connections took %v", connections*trips, connections, time.Since(began))

		// A lone connection busy-waits before it sleeps. Exact pauses make some messages
		// arrive just as it changes from one to the other.
		require.NoError(t, roundTrips(conns[0], rand.New(rand.NewPCG(seed, 0)), exactTrips, true))
	})
}

// A burst is no reason to settle for TCP.
func TestBurstOfDials(t *testing.T) {
	on(t, func(t *testing.T, tr sdp.Transport) {
		if !isolate(t) {
			return
		}
		dials, p := testkit.Size(200, 64), spawn(t)
		e := p.echo(local(tr))
		require.NoError(t, inParallel(dials, dials, func(int) error { return echoOnce(t, e) }))
		requireAccepted(t, p, tr, int64(dials))
		requireAccepted(t, p, sdp.TCP, 0)
	}, sdp.RDMA)
}
