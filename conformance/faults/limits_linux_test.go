package faults

import (
	"context"
	"errors"
	"net"
	"os"
	"strconv"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
	"github.com/sdpnet/sdpnet/sdp"
)

// A load that fits in some amount of memory on TCP must fit on shared memory in
// that amount, plus idleSize for each connection, plus this.
const sharedAllowance = 16 << 20

// A Stall is a number of writers whose readers don't read.
type Stall struct {
	Dials
	GiveUp bool // Each writer closes when its Write has timed out.
}

// held is the connections of a Stall, in an agent.
var held []*agent.Flow

// hold accepts n connections, and leaves them unread.
var hold = agent.DefineAction("Hold", func(n int) error {
	for range n {
		c, err := agent.ListenerOf(agent.Latest).Next()
		if err != nil {
			return err
		}
		held = append(held, agent.NewFlow(c))
	}
	return nil
})

// stall returns how many bytes Write has accepted on all the connections.
var stall = agent.Define("Stall", func(s Stall) (int64, error) {
	held = make([]*agent.Flow, s.N)
	var total atomic.Int64
	// Only some write at once, so that later writers can get the memory that earlier
	// ones gave back when they closed.
	err := inParallel(max(s.N/10, 20), s.N, func(i int) error {
		c, err := s.Endpoint.Dial(context.Background())
		if err != nil {
			return err
		}
		// Gigabytes in TCP's buffers would slow every socket on the machine. Small ones
		// do not change the result, since the test does not count TCP's buffers.
		if plain, ok := c.(*net.TCPConn); ok {
			err = plain.SetWriteBuffer(16 << 10)
		}
		f := agent.NewFlow(c)
		held[i] = f
		if err = errors.Join(err, f.Fill()); s.GiveUp {
			err = errors.Join(err, f.Close())
		}
		total.Add(f.Sent())
		return err
	})
	return total.Load(), err
})

var closeHeld = agent.DefineAction("CloseHeld", func(agent.None) error {
	for _, f := range held {
		f.Close()
	}
	return nil
})

// drainHeld returns how many bytes arrived on all the connections.
var drainHeld = agent.Define("DrainHeld", func(agent.None) (int64, error) {
	var total atomic.Int64
	err := inParallel(4, len(held), func(i int) error {
		defer held[i].Close()
		err := held[i].Drain()
		total.Add(held[i].Received())
		return err
	})
	held = nil
	return total.Load(), err
})

// stallReaders has writers write until they block, calls meanwhile, and then has
// the readers catch up.
func stallReaders(t *testing.T, reader, writer *process, s Stall, meanwhile func()) {
	t.Helper()
	tr := s.Endpoint.Transports[0]
	healthy := reader.echo(local(tr, sdp.TCP))
	writer.dial(healthy)
	s.Endpoint = reader.listen(s.Endpoint)
	holding := hold.Start(reader, s.N)
	sent := stall.Call(t, writer, s)
	holding.Wait(t)
	meanwhile()

	writer.exchange(1 << 20)
	healthy.Any = true
	writer.dial(healthy)
	writer.exchange(1 << 20)

	closeHeld.Call(t, writer, agent.None{})
	require.Equal(t, sent, drainHeld.Call(t, reader, agent.None{}))
	t.Logf("%d KiB waited for %d readers on %v", sent>>10, s.N, tr)
}

// frequentGC keeps the garbage of the test's own buffers from varying by more than
// sharedAllowance.
var frequentGC = agent.WithEnv("GOGC=25")

// The subtests of these tests are not named after a transport, so that they run
// in guests too, which have version 2 of cgroups.
var endings = map[string]bool{"writers_wait": false, "writers_give_up": true}

func TestStalledReadersInCgroup(t *testing.T) {
	t.Parallel()
	notInShortGuestRun(t)
	if testkit.Race() {
		t.Skip("the race detector's own memory grows with the heap and with each lock")
	}
	readers := 1000
	// With 1,000, a guest's kernel resets connections of the control, which is plain TCP.
	if reduced() || inGuest {
		readers = 200
	}
	together(t, endings, func(t *testing.T, giveUp bool) {
		var needed int
		require.True(t, t.Run("control", func(t *testing.T) {
			g := testkit.MemoryCgroup(t)
			stallReaders(t, spawn(t, frequentGC, inCgroup(g)), spawn(t, frequentGC, inCgroup(g)), Stall{Dials{local(sdp.TCP), readers}, giveUp},
				func() { needed = peakMemory(t, g) - tcpMemory(t, g) })
		}))

		g, limit := testkit.MemoryCgroup(t), needed+readers*idleSize+sharedAllowance
		require.NoError(t, g.LimitMemory(limit))
		defer func() {
			t.Logf("TCP needed %d KiB, so the limit was %d KiB; the peak was %d KiB", needed>>10, limit>>10, peakMemory(t, g)>>10)
			assert.Zero(t, oomKills(t, g), "processes killed for lack of memory")
		}()
		stallReaders(t, spawn(t, frequentGC, inCgroup(g)), spawn(t, frequentGC, inCgroup(g)), Stall{Dials{local(sdp.SharedMemory), readers}, giveUp}, func() {})
	})
}

// A dialler that is short of memory prefers TCP, which this listener would reset.
func TestShortDiallerReachesListenerWithoutTCP(t *testing.T) {
	t.Parallel()
	g := testkit.MemoryCgroup(t)
	require.NoError(t, g.LimitMemory(256<<20))
	reader, writer := spawn(t), spawn(t, inCgroup(g))
	e := reader.echo(local(sdp.SharedMemory)).With(sdp.SharedMemory, sdp.TCP)
	e.Any = true
	stallReaders(t, reader, writer, Stall{Dials: Dials{local(sdp.SharedMemory), 50}}, func() {
		writer.dial(e)
		writer.exchange(64)
	})
}

// setVM changes a setting of the whole machine's until the test ends.
func setVM(t *testing.T, name string, value int) {
	t.Helper()
	require.True(t, inGuest)
	file := "/proc/sys/vm/" + name
	was := number(t, file, "")
	testkit.Need(t, "root", os.WriteFile(file, []byte(strconv.Itoa(value)), 0))
	t.Cleanup(func() { assert.NoError(t, os.WriteFile(file, []byte(strconv.Itoa(was)), 0)) })
}

// Under strict overcommit, touching a page of a memfd that can't be committed
// raises SIGBUS. TCP's buffers are never committed.
func TestStalledReadersUnderStrictOvercommit(t *testing.T) {
	needGuest(t)
	readers := testkit.Size(300, 150)
	for name, giveUp := range endings {
		t.Run(name, func(t *testing.T) {
			setVM(t, "overcommit_ratio", 400) // Restoring this also undoes overcommit_kbytes.
			setVM(t, "overcommit_memory", 2)
			setVM(t, "admin_reserve_kbytes", 0)
			setVM(t, "user_reserve_kbytes", 0)
			reader, writer := spawn(t, frequentGC), spawn(t, frequentGC)
			// After this the processes have committed all that the load needs with TCP.
			spareThreads()
			reader.spareThreads()
			writer.spareThreads()
			stallReaders(t, reader, writer, Stall{Dials{local(sdp.TCP), readers}, giveUp}, func() {})

			committed := func() int { return number(t, "/proc/meminfo", "Committed_AS:") }
			before, room := committed(), (readers*idleSize+sharedAllowance)>>10
			require.NoError(t, os.WriteFile("/proc/sys/vm/overcommit_kbytes", []byte(strconv.Itoa(before+room)), 0))
			stallReaders(t, reader, writer, Stall{Dials{local(sdp.SharedMemory), readers}, giveUp}, func() {
				t.Logf("%d KiB more are committed, of %d", committed()-before, room)
			})
		})
	}
}
