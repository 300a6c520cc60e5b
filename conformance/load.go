package conformance

import (
	"encoding/binary"
	"io"
	"math/rand/v2"
	"net"
	"runtime"
	"testing"
	"time"
)

func loadTests() []test {
	return []test{
		{name: "OneByteWrites", body: oneByteWrites},
		{name: "BothDirectionsSaturated", body: func(s *scope) { saturate(s, s.count(32<<20, 2<<20)) }},
		{name: "StalledReaders", body: stalledReaders},
		{name: "ManyDials", body: manyDials},
		// This runs alone, so that the ends really sleep and no other traffic wakes them.
		{name: "RoundTripsWithPauses", body: roundTripsWithPauses, alone: true},
		{name: "SingleProcessor", body: singleProcessor, alone: true},
	}
}

func oneByteWrites(s *scope) {
	a, b := s.pair()
	ends := []net.Conn{a, b}
	size := s.count(64<<10, 4<<10)
	s.each(2, func(i int) {
		for off := range size {
			s.send(ends[i], i+off, 1)
		}
	})
	s.receive(b, 0, size)
	s.receive(a, 1, size)
}

func saturate(s *scope, size int) {
	a, b := s.pair()
	s.all(
		func() { s.send(a, 0, size) }, func() { s.receive(b, 0, size) },
		func() { s.send(b, 1, size) }, func() { s.receive(a, 1, size) },
	)
	s.exchange(a, b)
}

func stalledReaders(s *scope) {
	ln := s.listen()
	n := s.count(100, 10)
	readers, writers, floods := make([]net.Conn, n), make([]net.Conn, n), make([]*flood, n)
	for i := range n {
		readers[i], writers[i] = s.connect(ln)
		// The default buffer sizes would hold some 400 MiB here: at the writer with TCP, and at the reader with RDMA.
		if c, ok := readers[i].(interface{ SetReadBuffer(bytes int) error }); ok {
			s.ok("SetReadBuffer", c.SetReadBuffer(128<<10))
		}
		if c, ok := writers[i].(interface{ SetWriteBuffer(bytes int) error }); ok {
			s.ok("SetWriteBuffer", c.SetWriteBuffer(128<<10))
		}
	}
	s.each(n, func(i int) { floods[i] = s.blockedWrite(writers[i]) })

	a, b := s.connect(ln)
	s.transfer(a, b, s.count(8<<20, 1<<20))
	for range s.count(100, 10) {
		s.exchange(a, b)
	}
	s.each(n, func(i int) { s.receive(readers[i], 0, s.interrupt(writers[i], floods[i])) })
}

// Every client names itself, and gets an answer that depends on its name. All
// stay open until the end.
func manyDials(s *scope) {
	ln := s.listen()
	n := s.count(500, 40)
	s.all(func() {
		for range n {
			c := s.accept(ln)
			s.spawn(func() {
				var id [2]byte
				_, err := io.ReadFull(c, id[:])
				s.ok("Read", err)
				s.send(c, int(binary.BigEndian.Uint16(id[:])), 100)
			})
		}
	}, func() {
		s.each(n, func(i int) {
			c := s.dial(ln)
			s.write(c, binary.BigEndian.AppendUint16(nil, uint16(i)))
			s.receive(c, i, 100)
		})
	})
}

// The pauses make messages arrive at every stage of the reader's going to sleep.
func roundTripsWithPauses(s *scope) { roundTrips(s, s.count(500, 50), 200*time.Microsecond) }

func roundTrips(s *scope, trips int, longestPause time.Duration) {
	s.each(4, func(conn int) {
		a, b := s.pair()
		s.each(2, func(end int) {
			rng := rand.New(rand.NewPCG(uint64(conn), uint64(end)))
			c := []net.Conn{a, b}[end]
			for turn := range 2 * trips {
				if turn%2 != end {
					s.receive(c, turn, 16)
					continue
				}
				spin(time.Duration(rng.Int64N(int64(longestPause) + 1)))
				s.send(c, turn, 16)
			}
		})
	})
}

// spin pauses for less than the millisecond that time.Sleep tends to take.
func spin(d time.Duration) {
	for start := time.Now(); time.Since(start) < d; {
		continue
	}
}

func singleProcessor(s *scope) {
	s.onTest(func(t *testing.T) {
		before := runtime.GOMAXPROCS(1)
		t.Cleanup(func() { runtime.GOMAXPROCS(before) })
	})
	// An end that spins until it is preempted takes 10 ms a turn, which makes
	// a full run time out.
	roundTrips(s, s.count(1000, 50), 0)
	saturate(s, s.count(4<<20, 512<<10))
}
