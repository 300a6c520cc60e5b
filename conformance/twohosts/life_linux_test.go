package twohosts

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
	"github.com/sdpnet/sdpnet/internal/testkit/guests"
	"github.com/sdpnet/sdpnet/sdp"
)

// longestPause is the default SDP_STALL and a margin for emulation. It is less than
// the 4 s after which the device gives up, which would cause a move too.
const longestPause = 2*time.Second + 1500*time.Millisecond

// readWithin reads a byte under a deadline.
var readWithin = agent.DefineAction("ReadWithin", func(c Timed) error {
	f := agent.FlowOf(c.ID)
	if err := f.SetReadDeadline(time.Now().Add(c.Limit)); err != nil {
		return err
	}
	_, err := f.Read(make([]byte, 1))
	return err
})

// A workload has a connection in each state in which a fault can find one.
type workload struct {
	busy       link // carries bytes both ways throughout
	halfClosed link // its client has called CloseWrite, and its server goes on writing
	closing    link // its client writes and calls CloseWrite during the fault
	quiet      link // its client writes once during the fault, and then it is idle
	idle       link // carries nothing until the fault is over, with a Read blocked at each end
	full       link // its client is blocked in Write, and its server reads only afterwards

	flowing                streams
	blocked                *stream
	closingRead, quietRead transfer
	idleReads              []transfer
	deadline               agent.Pending[agent.None]
}

const (
	fewBytes     = 3000
	readDeadline = 3 * time.Second // A stall moves a connection before this has passed.
)

func (s *service) startWorkload(t *testing.T, lib library) *workload {
	k := s.open(t, lib, 6)
	w := &workload{busy: k[0], halfClosed: k[1], closing: k[2], quiet: k[3], idle: k[4], full: k[5]}
	w.blocked = startWriting(w.full.client, w.full.server, fullTilt)
	w.closingRead, w.quietRead = w.closing.server.receive(agent.Forever), w.quiet.server.receive(fewBytes)
	w.idleReads = []transfer{w.idle.client.receive(1), w.idle.server.receive(1)}
	w.halfClosed.client.send(fewBytes, agent.CloseWrite).Wait(t)
	requireWhole(t, w.halfClosed.server.receive(agent.Forever), fewBytes)
	return w
}

// flow starts the streams whose pauses are measured, once the wire is quiet.
func (w *workload) flow(t *testing.T) {
	w.flowing = append(bothWays(gentle, w.busy), startWriting(w.halfClosed.server, w.halfClosed.client, gentle).startReading())
	w.flowing.awaitProgress(t)
}

// act does what is to be done during the fault.
func (w *workload) act(t *testing.T) {
	w.deadline = readWithin.Start(w.quiet.client.p, Timed{w.quiet.client.ID, readDeadline})
	w.closing.client.send(fewBytes, agent.CloseWrite).Wait(t)
	w.quiet.client.send(fewBytes, agent.StayOpen).Wait(t)
}

// active returns the links that have had something to send during the fault.
func (w *workload) active() []link { return []link{w.busy, w.halfClosed, w.closing, w.quiet} }

// awaitDelivery waits for what was written during the fault.
func (w *workload) awaitDelivery(t *testing.T) {
	requireWhole(t, w.closingRead, fewBytes)
	w.quietRead.Wait(t)
	w.flowing.awaitProgress(t)
}

// finish requires that every connection comes to use a transport, and is whole. It
// returns the longest pause in the streams that were flowing.
func (w *workload) finish(t *testing.T, want sdp.Transport) time.Duration {
	timedOut := w.deadline.Reply(t)
	require.True(t, timedOut.Timeout, "a Read with a deadline gave %q", timedOut.Err)
	requireBetween(t, "a Read with a deadline", timedOut.Took(), readDeadline, readDeadline+1500*time.Millisecond)
	for _, read := range w.idleReads {
		require.False(t, read.Done(), "a Read on an idle connection has ended")
	}
	awaitTransport(t, want, append(w.active(), w.idle)...)
	w.flowing.awaitProgress(t)
	pause := w.flowing.finish(t).LongestPause

	require.False(t, w.blocked.writing.Done(), "a blocked Write has ended")
	streams{w.blocked.startReading()}.finish(t)
	w.idle.client.send(1, agent.StayOpen).Wait(t)
	w.idle.server.send(1, agent.StayOpen).Wait(t)
	for _, read := range w.idleReads {
		read.Wait(t)
	}
	pass(t, w.quiet.server, w.quiet.client, 100<<10)
	pass(t, w.closing.server, w.closing.client, 100<<10)
	awaitTransport(t, want, append(w.active(), w.idle, w.full)...)
	return pause
}

// A fault is something that a TCP connection survives.
type fault struct {
	begin    func() (mend func())
	lasts    time.Duration // at least
	tcpWorks bool          // while it lasts
	mayStay  bool          // RDMA may survive it too
}

// survive puts a workload of each library through a fault at the same time.
func (s *service) survive(t *testing.T, f fault) {
	plain, fast := s.startWorkload(t, control), s.startWorkload(t, ours)
	both := []*workload{plain, fast}
	for _, w := range both {
		w.blocked.awaitBlocked(t)
	}
	for _, w := range both {
		w.flow(t)
	}
	s.requireNoMoves(t)

	mend := f.begin()
	over := time.After(f.lasts)
	for _, w := range both {
		w.act(t)
	}
	if f.tcpWorks {
		plain.awaitDelivery(t)
		fast.awaitDelivery(t)
	}
	<-over
	if f.tcpWorks && !f.mayStay {
		awaitTransport(t, sdp.TCP, fast.active()...)
	}
	if !f.tcpWorks {
		require.False(t, plain.quietRead.Done() || fast.quietRead.Done(), "bytes got through, or a Read failed")
	}
	mend()
	if !f.tcpWorks {
		plain.awaitDelivery(t)
		fast.awaitDelivery(t)
	}

	pause := fast.finish(t, sdp.RDMA)
	t.Logf("the longest pause was %v, and %v with package net", pause, plain.finish(t, sdp.TCP))
	if f.tcpWorks {
		require.Less(t, pause, longestPause)
	}
	if f.mayStay {
		s.requireReturned(t, 0)
	} else {
		s.requireReturned(t, len(fast.active()))
	}
}

func (p *pair) testOutage(t *testing.T) {
	s := p.newService(t, a4)
	s.survive(t, fault{begin: func() func() { return s.drop(t, "", p.a, p.b) }, lasts: 20 * time.Second})
	require.Positive(t, s.client.stats(t).Moves["stall"])
}

func (p *pair) testRDMACut(t *testing.T) {
	s := p.newService(t, a6)
	s.survive(t, fault{begin: func() func() { return s.drop(t, guests.RoCE, p.a, p.b) }, lasts: form(time.Minute, 6*time.Second), tcpWorks: true})
	require.Positive(t, s.client.stats(t).Moves["stall"])
	require.Positive(t, s.server.stats(t).Moves["peer"])
	for _, end := range s.ends() {
		end.requireLogged(t, "sdp: moved to TCP", "sdp: moved back to RDMA")
	}
}

func (p *pair) testDeviceReset(t *testing.T) {
	for i, name := range []string{"client", "server"} {
		t.Run(name, func(t *testing.T) {
			s := p.newService(t, a4)
			g := []*guest{p.b, p.a}[i]
			s.survive(t, fault{begin: func() func() { return g.removeDevice(t) }, lasts: 4 * time.Second, tcpWorks: true})
			require.Positive(t, s.ends()[i].stats(t).Moves["device"])
		})
	}
}

func (p *pair) testAddressRemoved(t *testing.T) {
	s := p.newService(t, a4)
	s.survive(t, fault{lasts: 5 * time.Second, begin: func() func() {
		s.removeAddress()
		return func() { p.a.addAddress(t, s.host) }
	}})
}

// testOtherDevice takes the client's device away for good, and gives its route another.
func (p *pair) testOtherDevice(t *testing.T) {
	// Each interface must speak only for its own addresses, since they share the wire.
	p.b.Change(t, "sysctl net.ipv4.conf.all.arp_ignore=1 net.ipv4.conf.all.arp_announce=2",
		"sysctl net.ipv4.conf.all.arp_ignore=0 net.ipv4.conf.all.arp_announce=0")
	p.b.Change(t, "ip link add other link eth0 up type macvlan", "ip link del other")
	p.b.Run(t, fmt.Sprintf("ip address add %v/32 dev other", p.newAddress(a4)))
	s := p.newService(t, a4)
	s.survive(t, fault{tcpWorks: true, begin: func() func() {
		p.b.removeDevice(t)
		return func() {
			p.b.Run(t, fmt.Sprintf("ip route add %v dev other", s.host))
			p.b.Change(t, "rdma link add rxe1 type rxe netdev other", "rdma link del rxe1")
		}
	}})
	require.Contains(t, s.client.stats(t).Workers, "rxe1")
}

// testLinkChanged gives the server another MAC address and a smaller MTU, for good.
func (p *pair) testLinkChanged(t *testing.T) {
	// The server announces its new address, as a host does when a bond fails over.
	p.a.Run(t, "sysctl net.ipv4.conf.eth0.arp_notify=1 net.ipv6.conf.eth0.ndisc_notify=1")
	s := p.newService(t, a4)
	s.survive(t, fault{tcpWorks: true, mayStay: true, begin: func() func() {
		p.a.Change(t, "ip link set eth0 address 02:00:00:00:01:01", "ip link set eth0 address 02:00:00:00:00:01")
		p.a.setMTU(t, 1500)
		return func() {}
	}})
}

func (p *pair) testMTUMismatch(t *testing.T) {
	for name, g := range map[string]*guest{"smaller at the server": p.a, "smaller at the client": p.b} {
		t.Run(name, func(t *testing.T) {
			g.setMTU(t, 1500)
			s := p.newService(t, a4)
			eachLibrary(t, func(t *testing.T, lib library) {
				k := s.open(t, lib, 1)[0]
				k.exchange(t, 256<<10)
				awaitTransport(t, lib.gets(sdp.RDMA), k)
			})
			s.requireNoMoves(t)
		})
	}
}

// testLargePacketsDropped has a path that is narrower than either end knows.
func (p *pair) testLargePacketsDropped(t *testing.T) {
	s := p.newService(t, a4)
	s.drop(t, guests.RoCE+" meta length > 1500", p.a, p.b)
	eachLibrary(t, func(t *testing.T, lib library) {
		links := s.open(t, lib, 2)
		up, down := links[0], links[1]
		pass(t, up.client, up.server, 64<<10)
		pass(t, down.server, down.client, 64<<10)
		// Small messages get through on any path, so only large ones show that it is narrow enough.
		testkit.EventuallyNoError(t, func() error {
			awaitTransport(t, lib.gets(sdp.RDMA), links...)
			before, _ := s.client.moves(t)
			for _, k := range links {
				pass(t, k.client, k.server, 256<<10)
				pass(t, k.server, k.client, 256<<10)
			}
			if after, _ := s.client.moves(t); after != before {
				return fmt.Errorf("large messages still cause moves, %d so far", after)
			}
			return nil
		})
	})
	s.requireReturned(t, 2)
}

// testPoorPath has paths on which RDMA, which sends everything again from the first
// packet that is missing, does far worse than TCP.
func (p *pair) testPoorPath(t *testing.T) {
	lossy, shuffling := p.newService(t, a4), p.newService(t, a4)
	set := p.impair(t, lossy, shuffling)
	leave := func(s *service, set func(*testing.T, string), options string) func(*testing.T) {
		return func(t *testing.T) {
			plain, fast := s.open(t, control, 1)[0], s.open(t, ours, 1)[0]
			set(t, options)
			all := slices.Concat(bothWays(gentle, plain), bothWays(fullTilt, fast))
			start := time.Now()
			testkit.Eventually(t, "the connection to leave RDMA", func() bool {
				all.requireRunning(t)
				return s.client.stats(t).Moves["stall"]+s.server.stats(t).Moves["stall"] > 0
			})
			t.Logf("it left after %v", time.Since(start))
			all.awaitProgress(t)
			set(t, "loss 0% delay 0ms reorder 0%")
			all.finish(t)
			awaitTransport(t, sdp.RDMA, fast)
			s.requireReturned(t, 1)
		}
	}
	together(t, cases{"loss": leave(lossy, set[0], "loss 5%"), "reordering": leave(shuffling, set[1], "delay 5ms reorder 25%")})
}

// testSlowPath has paths that lose nothing. On the first, the emulated processors
// are the limit.
func (p *pair) testSlowPath(t *testing.T) {
	s := p.newService(t, a4)
	set := p.impair(t, s)[0]
	for _, c := range []struct {
		name, options string
		conns         int
	}{{"many connections", "", 24}, {"a narrow link", "rate 20mbit delay 10ms", 2}} {
		t.Run(c.name, func(t *testing.T) {
			set(t, c.options)
			// TCP would fill the link's queue with seconds of data, so the two take turns.
			t.Logf("package net: %v", s.flood(t, time.Second, s.open(t, control, 1)...))
			links := s.open(t, ours, c.conns)
			t.Logf("sdp: %v", s.flood(t, form(30*time.Second, 5*time.Second), links...))
			s.requireNoMoves(t)
			awaitTransport(t, sdp.RDMA, links...)
			closeAll(t, links)
		})
	}
}
