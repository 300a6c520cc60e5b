package sdp

import (
	"bytes"
	"io"
	"io/fs"
	"math"
	"net"
	"reflect"
	"runtime"
	"strings"
	"syscall"
)

// ReadFrom and WriteTo save a copy by lending the transport's buffers to the source or
// the sink. A loan pins memory that other connections could use, so it is made only for
// a call that does not block. Waiting for the source or the sink is done with nothing lent.

// copyBufferSize is io.Copy's.
const copyBufferSize = 32 << 10

// ReadFrom implements [io.ReaderFrom]. Files, sockets, other Conns and readers
// of memory fill the transport's buffers directly, which saves a copy. A [*net.Buffers] is
// written whole, with no other goroutine's write between its pieces.
func (c *Conn) ReadFrom(r io.Reader) (int64, error) {
	if !c.ok() {
		return 0, syscall.EINVAL
	}
	defer runtime.KeepAlive(c)
	if pieces, ok := r.(*net.Buffers); ok {
		return c.writeBuffers(pieces, "readfrom")
	}
	limited, ok := r.(*io.LimitedReader)
	if !ok {
		limited = &io.LimitedReader{R: r, N: math.MaxInt64}
	}
	var n int64
	var err error
	if src := connOf(limited.R); src != nil {
		n, err = src.drain(c, relay{c.c}, limited.N)
		limited.N -= n
	} else if nonblocking := nonblockingReader(limited.R); nonblocking != nil {
		n, err = c.c.fill(limited, nonblocking)
	} else {
		n, err = io.Copy(struct{ io.Writer }{c}, limited)
	}
	return n, c.c.copyError("readfrom", err)
}

// WriteTo implements [io.WriterTo]. Files, sockets, other Conns and buffers in
// memory drain the transport's buffers directly, which saves a copy.
func (c *Conn) WriteTo(w io.Writer) (int64, error) {
	if !c.ok() {
		return 0, syscall.EINVAL
	}
	n, err := c.drain(w, nonblockingWriter(w), math.MaxInt64)
	return n, c.c.copyError("writeto", err)
}

func (c *conn) copyError(op string, err error) error {
	if err == nil {
		return nil
	}
	return &net.OpError{Op: op, Net: c.network, Source: c.local, Addr: c.remote, Err: err}
}

// nonblockingReader returns a reader of r's bytes that doesn't wait for them, or nil.
func nonblockingReader(r io.Reader) io.Reader {
	switch r := r.(type) {
	case *bytes.Reader, *bytes.Buffer, *strings.Reader:
		return r
	case socket:
		if raw := rawSocket(r); raw != nil {
			return socketReader(raw)
		}
	case file:
		// Files in /proc have no size, and some give nothing after fill's read of one byte.
		if size, ok := regularSize(r); ok && size > 0 {
			return r
		}
	}
	return nil
}

// nonblockingWriter returns a writer to w that takes only what it can at once, or nil.
func nonblockingWriter(w io.Writer) io.Writer {
	if c := connOf(w); c != nil {
		return relay{c.c}
	}
	switch w := w.(type) {
	case *bytes.Buffer, *strings.Builder:
		return w
	case socket:
		if raw := rawSocket(w); raw != nil {
			return socketWriter(raw)
		}
	case file:
		if _, ok := regularSize(w); ok {
			return w
		}
	}
	if reflect.TypeOf(w) == reflect.TypeOf(io.Discard) {
		return w
	}
	return nil
}

type socket interface {
	net.Conn
	syscall.Conn
}

// rawSocket gives access to a TCP socket of package net's own, which io.Copy may
// have wrapped in a private type. Anyone else's wrapper may change the bytes.
func rawSocket(s socket) syscall.RawConn {
	if _, tcp := s.(*net.TCPConn); !tcp && reflect.TypeOf(s).PkgPath() != "net" {
		return nil
	}
	raw, err := s.SyscallConn()
	if err != nil {
		return nil
	}
	return raw
}

type file interface {
	io.ReadWriter
	syscall.Conn
	Stat() (fs.FileInfo, error)
}

// regularSize returns the size of f, if that is a regular file.
func regularSize(f file) (size int64, ok bool) {
	info, err := f.Stat()
	if err != nil {
		return 0, false
	}
	return info.Size(), info.Mode().IsRegular()
}

// fill sends all of r. It waits for one byte from r and then for room, and has
// nonblocking, which reads the same source, put the bytes that follow into that room.
func (c *conn) fill(r *io.LimitedReader, nonblocking io.Reader) (sent int64, err error) {
	first := make([]byte, 1)
	for err == nil {
		if _, err = io.ReadFull(r, first); err != nil {
			break
		}
		room, reserveErr := c.reserve()
		if reserveErr != nil {
			if seeker, ok := r.R.(io.Seeker); ok {
				_, _ = seeker.Seek(-1, io.SeekCurrent) // as sendfile would leave it
				r.N++
			}
			return sent, c.opError("write", reserveErr)
		}
		room[0] = first[0]
		n := 0
		if rest := room[1:][:min(int64(len(room)-1), r.N)]; len(rest) > 0 {
			n, err = nonblocking.Read(rest)
			n = min(max(n, 0), len(rest))
			r.N -= int64(n)
		}
		if err := c.commit(1 + n); err != nil {
			return sent, c.opError("write", err)
		}
		sent += int64(1 + n)
	}
	return sent, ignoreEOF(err)
}

// drain copies up to limit bytes to w, through nonblocking for as long as that takes
// them. When it takes none, or is nil, an ordinary buffer and a blocking write are used.
func (c *Conn) drain(w, nonblocking io.Writer, limit int64) (written int64, err error) {
	defer runtime.KeepAlive(c)
	var buffer []byte
	for written < limit && err == nil {
		n := 0
		if nonblocking != nil {
			data, peekErr := c.c.peek()
			if peekErr != nil {
				return written, ignoreEOF(c.c.readError(peekErr))
			}
			data = data[:min(int64(len(data)), limit-written)]
			n, err = nonblocking.Write(data)
			n = min(max(n, 0), len(data))
			c.c.consume(n)
		}
		if n == 0 && err == nil {
			if buffer == nil {
				buffer = make([]byte, copyBufferSize)
			}
			got, readErr := c.Read(buffer[:min(copyBufferSize, limit-written)])
			if readErr != nil {
				return written, ignoreEOF(readErr)
			}
			if n, err = w.Write(buffer[:got]); err == nil && n != got {
				err = io.ErrShortWrite
			}
		}
		written += int64(n)
	}
	return written, err
}

func ignoreEOF(err error) error {
	if err == io.EOF { //nolint:errorlint // as io.Copy does
		return nil
	}
	return err
}
