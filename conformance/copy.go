package conformance

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"testing/iotest"
	"time"
)

func copyTests() []test {
	return []test{
		{name: "ReadFromFile", body: readFromFile},
		{name: "ReadFromConn", body: readFromConn},
		{name: "ReadFromFailingSource", body: readFromFailingSource},
		{name: "ReadFromSlowSource", body: readFromSlowSource},
		{name: "WriteDuringReadFrom", body: writeDuringReadFrom},
		{name: "WriteTo", body: writeTo},
		{name: "WriteToSlowSink", body: writeToSlowSink},
		{name: "CopyDeadlines", body: copyDeadlines},
		{name: "Relay", body: relay},
	}
}

func (s *scope) readFrom(c net.Conn, r io.Reader) (int, error) {
	n, err := need[io.ReaderFrom](s, c, "ReadFrom").ReadFrom(r)
	return int(n), err
}

func (s *scope) writeTo(c net.Conn, w io.Writer) (int, error) {
	n, err := need[io.WriterTo](s, c, "WriteTo").WriteTo(w)
	return int(n), err
}

// copyThrough has ReadFrom send r, which holds n bytes of the pattern from off.
func (s *scope) copyThrough(a, b net.Conn, r io.Reader, off, n int) {
	s.all(func() {
		got, err := s.readFrom(a, r)
		s.ok("ReadFrom", err)
		s.wantCount("ReadFrom", got, n)
	}, func() { s.receive(b, off, n) })
}

func readFromFile(s *scope) {
	const size, start, limit = 600000, 1234, 300001
	a, b := s.pair()
	var name string
	s.onTest(func(t *testing.T) { name = filepath.Join(t.TempDir(), "source") })
	s.ok("writing the file", os.WriteFile(name, pattern(0, size), 0o600))
	f, err := os.Open(name)
	s.ok("opening the file", err)
	s.own(f)
	_, err = f.Seek(start, io.SeekStart)
	s.ok("Seek", err)

	lr := &io.LimitedReader{R: f, N: limit}
	s.copyThrough(a, b, lr, start, limit)
	s.wantCount("what is left of the limit", int(lr.N), 0)
	s.copyThrough(a, b, lr, 0, 0)
	off, err := f.Seek(0, io.SeekCurrent)
	s.ok("Seek", err)
	s.wantCount("the file's offset", int(off), start+limit)

	s.copyThrough(a, b, f, start+limit, size-start-limit)
	s.copyThrough(a, b, f, 0, 0)
	s.exchange(a, b)
}

func readFromConn(s *scope) {
	const limit, rest = 200001, 5000
	origin, source := s.pair()
	a, b := s.pair()
	s.all(func() { s.send(origin, 0, limit+rest) }, func() {
		s.copyThrough(a, b, io.LimitReader(source, limit), 0, limit)
		s.receive(source, limit, rest)
	})
	s.exchange(a, b)
}

func readFromFailingSource(s *scope) {
	const size = 5000
	a, b := s.pair()
	failure := errors.New("the source failed")
	// The last bytes come together with the error.
	source := iotest.DataErrReader(io.MultiReader(bytes.NewReader(pattern(0, size)), iotest.ErrReader(failure)))
	n, err := s.readFrom(a, source)
	s.wantIs("ReadFrom", err, failure)
	s.wantCount("ReadFrom", n, size)
	s.receive(b, 0, size)
	s.exchange(a, b)
}

// stalledReadFrom returns a ReadFrom that has sent what its source had so far,
// and waits for the rest. release has the source give more, and end.
func (s *scope) stalledReadFrom(a, b net.Conn) (copying *call, release func()) {
	pr, pw := io.Pipe()
	s.own(pr)
	copying = s.start(func() (int, error) { return s.readFrom(a, pr) })
	s.send(pw, 0, 10)
	s.receive(b, 0, 10)
	s.settle()
	return copying, func() {
		s.spawn(func() {
			_, _ = pw.Write(pattern(10, 10)) // ReadFrom may have given up
			_ = pw.Close()
		})
	}
}

// Nothing can interrupt the source, but Close and deadlines do not wait for it.
func readFromSlowSource(s *scope) {
	a, b := s.pair()
	copying, release := s.stalledReadFrom(a, b)
	s.ok("SetWriteDeadline", a.SetWriteDeadline(past()))
	release()
	n, err := copying.result()
	s.wantIs("ReadFrom", err, os.ErrDeadlineExceeded)
	s.wantCount("ReadFrom", n, 10)
	s.ok("SetWriteDeadline", a.SetWriteDeadline(time.Time{}))
	s.exchange(a, b)

	copying, release = s.stalledReadFrom(a, b)
	s.ok("Close", a.Close())
	s.wantEOF(b)
	release()
	n, err = copying.result()
	s.wantIs("ReadFrom", err, net.ErrClosed)
	s.wantCount("ReadFrom", n, 10)
}

// A ReadFrom that waits for its source leaves the connection to other calls.
func writeDuringReadFrom(s *scope) {
	a, b := s.pair()
	copying, release := s.stalledReadFrom(a, b)
	s.exchange(a, b)
	release()
	s.receive(b, 10, 10)
	n, err := copying.result()
	s.ok("ReadFrom", err)
	s.wantCount("ReadFrom", n, 20)
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

func writeTo(s *scope) {
	a, b := s.pair()
	failure := errors.New("the sink failed")
	s.send(a, 0, 1)
	n, err := s.writeTo(b, writerFunc(func([]byte) (int, error) { return 0, failure }))
	s.wantIs("WriteTo", err, failure)
	s.wantCount("WriteTo", n, 0)

	a, b = s.pair()
	size := s.count(2<<20, 300000)
	var sink bytes.Buffer
	s.all(func() {
		s.send(a, 0, size)
		s.ok("Close", a.Close())
	}, func() { n, err = s.writeTo(b, &sink) })
	s.ok("WriteTo", err)
	s.wantCount("WriteTo", n, size)
	s.wantCount("bytes in the sink", sink.Len(), size)
	s.verify(sink.Bytes(), 0)
}

// Close does not wait for WriteTo's destination, and the slice that the destination
// was given stays valid.
func writeToSlowSink(s *scope) {
	a, b := s.pair()
	entered, release := make(chan struct{}), make(chan struct{})
	copying := s.start(func() (int, error) {
		return s.writeTo(b, writerFunc(func(p []byte) (int, error) {
			s.wantCount("bytes given to the sink", len(p), 1)
			close(entered)
			await(s, release)
			s.verify(p, 0)
			return len(p), nil
		}))
	})
	s.send(a, 0, 1)
	await(s, entered)
	s.ok("SetDeadline", b.SetDeadline(distant()))
	s.ok("Close", b.Close())
	s.wantEOF(a)
	close(release)
	n, err := copying.result()
	s.wantIs("WriteTo", err, net.ErrClosed)
	s.wantCount("WriteTo", n, 1)
}

// endless is a source of the pattern that counts the bytes it has given.
type endless struct{ sent atomic.Int64 }

func (e *endless) Read(p []byte) (int, error) {
	n := copy(p, pattern(int(e.sent.Load()), chunk))
	if e.sent.Add(int64(n)) > maxBuffered {
		return n, errors.New("ReadFrom never blocks")
	}
	return n, nil
}

// A copy that waits for the connection follows deadlines, with an exact count.
func copyDeadlines(s *scope) {
	a, b := s.pair()
	source := new(endless)
	out := s.start(func() (int, error) { return s.readFrom(a, source) })
	in := s.start(func() (int, error) { return s.writeTo(a, io.Discard) })
	s.stall(&source.sent, out, in)
	s.ok("SetDeadline", a.SetDeadline(past()))
	_, err := in.result()
	s.wantIs("WriteTo", err, os.ErrDeadlineExceeded)
	n, err := out.result()
	s.wantIs("ReadFrom", err, os.ErrDeadlineExceeded)
	s.ok("SetDeadline", a.SetDeadline(time.Time{}))
	s.receive(b, 0, n)
	s.exchange(a, b)
}

// The server answers only after the client's half-close has crossed the relay.
func relay(s *scope) {
	client, front := s.pair()
	back, server := s.pair()
	size := s.count(3<<20, 300000)
	forward := func(dst, src net.Conn) {
		n, err := io.Copy(dst, src)
		s.ok("io.Copy", err)
		s.wantCount("io.Copy", int(n), size)
		s.closeWrite(dst)
	}
	s.all(func() { forward(back, front) }, func() { forward(front, back) }, func() {
		s.send(client, 0, size)
		s.closeWrite(client)
		s.receive(client, 5, size)
		s.wantEOF(client)
	}, func() {
		s.receive(server, 0, size)
		s.wantEOF(server)
		s.send(server, 5, size)
		s.ok("Close", server.Close())
	})
}
