package conformance

import (
	"bytes"
	"io"
	"net"
	"sync/atomic"
)

func streamTests() []test {
	return []test{
		{name: "WriteOfAnySize", body: bothWays(writeOfAnySize)},
		{name: "SliceAfterWrite", body: bothWays(sliceAfterWrite)},
		{name: "ConcurrentWrites", body: concurrentWrites},
		{name: "ConcurrentReads", body: concurrentReads},
		{name: "ShortRead", body: bothWays(shortRead)},
		{name: "EmptyReadAndWrite", body: bothWays(emptyReadAndWrite)},
		{name: "WriteBeforePeerReads", body: bothWays(writeBeforePeerReads)},
		{name: "SmallWrites", body: bothWays(smallWrites)},
		{name: "PeerNotReading", body: peerNotReading},
	}
}

func writeOfAnySize(s *scope, a, b net.Conn) {
	sizes := []int{s.count(9<<20, 1<<20) + 3}
	for size := 2; size <= s.count(1<<20, 64<<10); size *= 2 {
		sizes = append(sizes, size-1, size, size+1)
	}
	off := 0
	for _, size := range sizes {
		s.all(func() { s.write(a, pattern(off, size)) }, func() { s.receive(b, off, size) })
		off += size
	}
}

func sliceAfterWrite(s *scope, a, b net.Conn) {
	off := 0
	writeAndReuse := func(size int) {
		p := bytes.Clone(pattern(off, size))
		s.write(a, p)
		if !bytes.Equal(p, pattern(off, size)) {
			s.fatalf("Write changed its slice of %d bytes", size)
		}
		clear(p)
		off += size
	}
	for _, size := range []int{1, 100, 1000, 30000} {
		writeAndReuse(size)
	}
	s.receive(b, 0, off)

	// A transport may send from the caller's slice only when that is large.
	const large = 1 << 20
	from := off
	s.all(func() { writeAndReuse(large) }, func() { s.receive(b, from, large) })
}

// Each writer sends frames of its own size, filled with its own number, from
// before the buffers are full until well after.
func concurrentWrites(s *scope) {
	a, b := s.pair()
	var (
		frames  [][]byte
		writers []*call
		sent    atomic.Int64
		stop    atomic.Bool
	)
	for id, size := range []int{5003, 30011, 70001, 300007} {
		frame := bytes.Repeat([]byte{byte(id)}, size)
		frames = append(frames, frame)
		writers = append(writers, s.spawn(func() {
			for !stop.Load() {
				// The frame is counted before its Write, because even the first may block.
				if sent.Add(int64(size)) > maxBuffered {
					s.fatalf("Write never blocks")
				}
				s.write(a, frame)
			}
		}))
	}
	s.stall(&sent, writers...)
	closer := s.spawn(func() {
		for _, w := range writers {
			w.join()
		}
		s.ok("Close", a.Close())
	})

	buf := make([]byte, len(frames[len(frames)-1]))
	total := 0
	for {
		_, err := io.ReadFull(b, buf[:1])
		if isEOF(err) {
			break
		}
		s.ok("Read", err)
		if int(buf[0]) >= len(frames) {
			s.fatalf("byte %d was never written", buf[0])
		}
		frame := frames[buf[0]]
		_, err = io.ReadFull(b, buf[1:len(frame)])
		s.ok("Read", err)
		if !bytes.Equal(buf[:len(frame)], frame) {
			s.fatalf("the Write of %d bytes at offset %d is interleaved with another", len(frame), total)
		}
		total += len(frame)
		if total > s.count(4<<20, 1<<20) {
			stop.Store(true)
		}
	}
	closer.join()
	s.wantCount("bytes received", total, int(sent.Load()))
}

func concurrentReads(s *scope) {
	a, b := s.pair()
	size := s.count(256<<10, 32<<10)
	var seen [4][256]int
	s.all(func() {
		s.settle()
		s.send(a, 0, size)
		s.settle()
		s.ok("Close", a.Close())
	}, func() {
		s.each(len(seen), func(i int) {
			buf := make([]byte, 100+333*i)
			for {
				n, err := b.Read(buf)
				for _, v := range buf[:n] {
					seen[i][v]++
				}
				if isEOF(err) {
					return
				}
				s.ok("Read", err)
			}
		})
	})
	var want [256]int
	for _, v := range pattern(0, size) {
		want[v]++
	}
	for v := range want {
		if got := seen[0][v] + seen[1][v] + seen[2][v] + seen[3][v]; got != want[v] {
			s.fatalf("the readers got byte %#02x %d times; it was written %d times", v, got, want[v])
		}
	}
}

func shortRead(s *scope, a, b net.Conn) {
	s.send(a, 0, 10)
	buf := make([]byte, 4096)
	n, err := io.ReadAtLeast(b, buf, 10)
	s.ok("Read", err)
	s.wantCount("Read into a large slice", n, 10)
	s.verify(buf[:n], 0)

	s.send(a, 0, 3000)
	for off := 0; off < 3000; off += 30 {
		s.receive(b, off, 1)
		s.receive(b, off+1, 29)
	}
}

func emptyReadAndWrite(s *scope, a, b net.Conn) {
	emptyReads := func() {
		for _, p := range [][]byte{nil, {}} {
			n, err := b.Read(p)
			s.ok("empty Read", err)
			s.wantCount("empty Read", n, 0)
		}
	}
	emptyReads()
	r := s.blockedRead(b)
	s.write(a, nil)
	s.write(a, []byte{})
	s.settle()
	r.pending("Read after the peer's empty Write")
	s.send(a, 0, 1)
	s.wantOneByte(r)

	s.send(a, 0, 10)
	emptyReads()
	s.receive(b, 0, 10)
}

func (s *scope) wantOneByte(read *call) {
	n, err := read.result()
	s.ok("Read", err)
	s.wantCount("Read", n, 1)
}

func writeBeforePeerReads(s *scope, a, b net.Conn) {
	const size, writes = 96, 512
	for i := range writes {
		s.send(a, i*size, size)
	}
	s.receive(b, 0, size*writes)
}

// A header and its body must arrive even though no later Write flushes them.
func smallWrites(s *scope, a, b net.Conn) {
	for i := range s.count(100, 10) {
		s.send(a, i, 1)
		s.send(a, i+1, 5)
		s.receive(b, i, 6)
		a, b = b, a
	}
}

func peerNotReading(s *scope) {
	ln := s.listen()
	a, b := s.connect(ln)
	f := s.blockedWrite(a)
	size := s.count(1<<20, 128<<10)
	s.transfer(b, a, size)
	c, d := s.connect(ln)
	s.transfer(c, d, size)
	f.pending("Write")

	// Reading past all that was accepted needs the blocked Write to go on.
	read := int(f.sent.Load()) + 2*chunk
	s.receive(b, 0, read)
	s.receive(b, read, s.interrupt(a, f)-read)
	s.exchange(a, b)
}
