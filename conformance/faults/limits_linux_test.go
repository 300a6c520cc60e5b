package faults

import (
	"context"
	"errors"
	"net"
	"os"
	"os/exec"
	"strconv"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/sdp"
)

// A load that fits with TCP must fit with idleSize more for each connection, and
// this much more in all.
const sharedAllowance = 16 << 20

// A Stall is a crowd of writers whose readers don't read.
type Stall struct {
	Crowd
	GiveUp bool // each closes when its Write has timed out
}

// Hold accepts n connections, and leaves them unread.
func (p *Peer) Hold(n int, _ *None) error {
	for range n {
		c, err := p.endpoint.accept(p.listener)
		if err != nil {
			return err
		}
		p.held = append(p.held, newFlow(c))
	}
	return nil
}

// Stall returns how many bytes Write has accepted on all the connections.
func (p *Peer) Stall(s Stall, sent *int64) error {
	p.held = make([]*flow, s.N)
	var total atomic.Int64
	// Later writers come when earlier ones have closed, and so given back their share.
	err := inParallel(max(s.N/10, 20), s.N, func(i int) error {
		c, err := s.Endpoint.dial(context.Background())
		if err != nil {
			return err
		}
		// Gigabytes in TCP's buffers would slow every socket on the machine. They
		// are left out of what TCP is taken to need.
		if plain, ok := c.(*net.TCPConn); ok {
			err = plain.SetWriteBuffer(16 << 10)
		}
		f := newFlow(c)
		p.held[i] = f
		if err = errors.Join(err, f.fill()); s.GiveUp {
			err = errors.Join(err, f.Close())
		}
		total.Add(f.sent.Load())
		return err
	})
	*sent = total.Load()
	return err
}

func (p *Peer) CloseHeld(None, *None) error {
	for _, f := range p.held {
		f.Close()
	}
	return nil
}

func (p *Peer) DrainHeld(_ None, received *int64) error {
	var total atomic.Int64
	err := inParallel(4, len(p.held), func(i int) error {
		defer p.held[i].Close()
		err := p.held[i].drain()
		total.Add(p.held[i].received.Load())
		return err
	})
	*received, p.held = total.Load(), nil
	return err
}

// stallReaders has writers write until they block, calls meanwhile, and then has
// the readers catch up.
func stallReaders(t *testing.T, reader, writer *process, s Stall, meanwhile func()) {
	t.Helper()
	tr := s.Endpoint.Transports[0]
	healthy := reader.echo(local(tr, sdp.TCP))
	tell(writer, "Dial", healthy)
	s.Endpoint = reader.listen(s.Endpoint)
	held := start(reader, "Hold", s.N, new(None))
	sent := ask[int64](writer, "Stall", s)
	require.NoError(t, held())
	meanwhile()

	tell(writer, "Exchange", 1<<20)
	healthy.Any = true
	tell(writer, "Dial", healthy)
	tell(writer, "Exchange", 1<<20)

	tell(writer, "CloseHeld", none)
	require.Equal(t, sent, ask[int64](reader, "DrainHeld", none))
	t.Logf("%d KiB waited for %d readers on %v", sent>>10, s.N, tr)
}

// Without this, the garbage of the test's own buffers would come and go by more
// than the allowance.
func thrifty(_ *testing.T, cmd *exec.Cmd) { cmd.Env = append(cmd.Env, "GOGC=25") }

// The subtests of these tests are not named after a transport, so that they run
// in guests too, which have version 2 of cgroups.
var endings = map[string]bool{"writers_wait": false, "writers_give_up": true}

func TestStalledReadersInCgroup(t *testing.T) {
	t.Parallel()
	notInShortGuestRun(t)
	if raceDetector() {
		t.Skip("the race detector's own memory grows with the heap and with each lock")
	}
	readers := 1000
	if reduced() {
		readers = 200
	}
	together(t, endings, func(t *testing.T, giveUp bool) {
		var needed int
		require.True(t, t.Run("control", func(t *testing.T) {
			g := newCgroup(t)
			stallReaders(t, launch(t, thrifty, g.enter), launch(t, thrifty, g.enter), Stall{Crowd{local(sdp.TCP), readers}, giveUp},
				func() { needed = g.peak() - g.tcpBuffers() })
		}))

		g, limit := newCgroup(t), needed+readers*idleSize+sharedAllowance
		g.limit(limit)
		defer func() {
			t.Logf("TCP needed %d KiB, so the limit was %d KiB; the peak was %d KiB", needed>>10, limit>>10, g.peak()>>10)
			assert.Zero(t, g.kills(), "processes killed for lack of memory")
		}()
		stallReaders(t, launch(t, thrifty, g.enter), launch(t, thrifty, g.enter), Stall{Crowd{local(sdp.SharedMemory), readers}, giveUp}, func() {})
	})
}

// A dialler that is short of memory prefers TCP, which this listener would reset.
func TestShortDiallerReachesListenerWithoutTCP(t *testing.T) {
	t.Parallel()
	g := newCgroup(t)
	g.limit(256 << 20)
	reader, writer := spawn(t), launch(t, g.enter)
	e := reader.echo(local(sdp.SharedMemory)).with(sdp.SharedMemory, sdp.TCP)
	e.Any = true
	stallReaders(t, reader, writer, Stall{Crowd: Crowd{local(sdp.SharedMemory), 50}}, func() {
		tell(writer, "Dial", e)
		tell(writer, "Exchange", 64)
	})
}

// setVM changes a setting of the whole machine's until the test ends.
func setVM(t *testing.T, name string, value int) {
	t.Helper()
	require.True(t, inGuest)
	file := "/proc/sys/vm/" + name
	was := number(t, file, "")
	need(t, "root", os.WriteFile(file, []byte(strconv.Itoa(value)), 0))
	t.Cleanup(func() { assert.NoError(t, os.WriteFile(file, []byte(strconv.Itoa(was)), 0)) })
}

// Under strict overcommit, touching a page of a memfd that can't be committed
// raises SIGBUS. TCP's buffers are never committed.
func TestStalledReadersUnderStrictOvercommit(t *testing.T) {
	needGuest(t)
	const readers = 300
	for name, giveUp := range endings {
		t.Run(name, func(t *testing.T) {
			setVM(t, "overcommit_ratio", 400) // setting it again at the end undoes overcommit_kbytes
			setVM(t, "overcommit_memory", 2)
			setVM(t, "admin_reserve_kbytes", 0)
			setVM(t, "user_reserve_kbytes", 0)
			reader, writer := launch(t, thrifty), launch(t, thrifty)
			// After this the processes have committed all that the load needs with TCP.
			spareThreads()
			tell(reader, "SpareThreads", none)
			tell(writer, "SpareThreads", none)
			stallReaders(t, reader, writer, Stall{Crowd{local(sdp.TCP), readers}, giveUp}, func() {})

			committed := func() int { return number(t, "/proc/meminfo", "Committed_AS:") }
			before, room := committed(), (readers*idleSize+sharedAllowance)>>10
			require.NoError(t, os.WriteFile("/proc/sys/vm/overcommit_kbytes", []byte(strconv.Itoa(before+room)), 0))
			stallReaders(t, reader, writer, Stall{Crowd{local(sdp.SharedMemory), readers}, giveUp}, func() {
				t.Logf("%d KiB more are committed, of %d", committed()-before, room)
			})
		})
	}
}
