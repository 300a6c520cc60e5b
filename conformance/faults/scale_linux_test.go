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

// echoThenHush turns keepalive off after the byte that follows openMany's round trip.
func echoThenHush(c net.Conn) {
	defer c.Close()
	if _, err := io.CopyN(c, c, 64+1); err == nil && c.(*sdp.Conn).SetKeepAlive(false) == nil {
		echo(c)
	}
}

func TestIdleConnectionsCostNothing(t *testing.T) {
	onOurs(t, func(t *testing.T, tr sdp.Transport) {
		if !isolate(t) {
			return
		}
		const connections = 1000
		p := spawn(t)
		e, ends := p.listen(local(tr)), bothEnds(t, p)
		tell(p, "EchoThenHush", none)
		spareThreads()
		tell(p, "SpareThreads", none)
		threads := [2]int{ends[0].usage().Threads, ends[1].usage().Threads}
		flows := openMany(t, e, connections)
		reads := background(t, func() error {
			return inParallel(connections, connections, func(i int) error { return flows[i].receive(2) })
		})
		awaitParked(t, "sdp.(*Conn).Read", connections)
		for i, end := range ends {
			u := end.collected()
			require.Equal(t, connections, u.Open)
			require.LessOrEqual(t, u.Threads, threads[i], "threads of the %s", end.name)
			// An emulated device makes keepalive probes dear: see the figure below.
			if tr != sdp.RDMA || !inGuest {
				end.awaitIdle(t)
			}
		}

		spell := time.Second
		if tr == sdp.RDMA {
			spell = 15 * time.Second // one keepalive probe for each connection
		}
		before := [2]time.Duration{ends[0].cpu(t), ends[1].cpu(t)}
		time.Sleep(spell)
		for i, end := range ends {
			used := end.cpu(t) - before[i]
			t.Logf("the %s used %v in %v: %.3f%% of a processor", end.name, used, spell, 100*used.Seconds()/spell.Seconds())
		}

		// The probes are all that there is.
		for _, f := range flows {
			require.NoError(t, f.Conn.(*sdp.Conn).SetKeepAlive(false))
			require.NoError(t, f.send(1))
		}
		awaitParked(t, "sdp.(*Conn).Read", connections)
		for _, end := range ends {
			end.awaitIdle(t)
		}

		for _, f := range flows {
			require.NoError(t, f.send(1))
		}
		require.NoError(t, reads())
	})
}

func TestThousandsOfConnections(t *testing.T) {
	onOurs(t, func(t *testing.T, tr sdp.Transport) {
		if !isolate(t) {
			return
		}
		total := count(tr, 5000, 2000)
		p := spawn(t)
		e, ends := p.echo(local(tr)), bothEnds(t, p)
		openMany(t, e, 20) // pays for what all connections share
		base := [2]Usage{ends[0].collected(), ends[1].collected()}

		var flows []*flow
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
		few, many := growTo(total/10), growTo(total)
		for i, end := range ends {
			require.LessOrEqual(t, many[i], few[i]*5/4+4<<10, "bytes for each connection at the %s", end.name)
		}
		require.NoError(t, inParallel(4, total, func(i int) error { return flows[i].exchange(64) }))
	})
}

// A trip is a message that is echoed after a pause. It holds its own number, the
// pause in microseconds, and whether that must be exact.
type trip [8]byte

func (m *trip) pause() {
	d := time.Duration(m[4]) * time.Microsecond
	if m[5] == 0 {
		time.Sleep(d)
		return
	}
	for began := time.Now(); time.Since(began) < d; { //nolint:revive // a sleep this short overshoots
	}
}

func echoLate(c net.Conn) {
	defer c.Close()
	for m := new(trip); ; {
		if _, err := io.ReadFull(c, m[:]); err != nil {
			return
		}
		m.pause()
		if _, err := c.Write(m[:]); err != nil {
			return
		}
	}
}

// travel makes round trips, each with a pause at one end or the other.
func travel(c net.Conn, random *rand.Rand, trips int, exact bool) error {
	var out, back trip
	if exact {
		out[5] = 1
	}
	for i := range trips {
		if i%64 == 0 {
			_ = c.SetDeadline(time.Now().Add(patience))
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
			return fmt.Errorf("%w: sent %x, got %x", errWrongBytes, out, back)
		}
	}
	return nil
}

func TestNoWakeUpIsLost(t *testing.T) {
	onOurs(t, func(t *testing.T, tr sdp.Transport) {
		const seed = 1
		connections, trips, exactTrips := 100, 10_000, 10_000
		if inGuest || reduced() {
			connections, trips, exactTrips = 8, 500, 1000
		}
		p := spawn(t)
		e := local(tr)
		e.KeepAlive = -1 // a probe would wake a reader that had been forgotten
		e = p.listen(e)
		tell(p, "EchoLate", none)
		conns := make([]net.Conn, connections)
		for i := range conns {
			conns[i] = dial(t, e)
		}

		began := time.Now()
		require.NoError(t, inParallel(connections, connections, func(i int) error {
			return travel(conns[i], rand.New(rand.NewPCG(seed, uint64(i))), trips, false)
		}))
		t.Logf("%d round trips on %d connections took %v", connections*trips, connections, time.Since(began))

		// One connection alone spins, and exact pauses meet the moment when it stops.
		require.NoError(t, travel(conns[0], rand.New(rand.NewPCG(seed, 0)), exactTrips, true))
	})
}
