package sdp

import (
	"net"
	"runtime"
	"sync"
)

// Short pieces of a net.Buffers are joined into writes of up to joinSize bytes, since each
// write may wake the peer or cost a message. A piece longer than longPiece is not worth copying twice.
const (
	joinSize  = 16 << 10
	longPiece = 4 << 10
)

var joinBuffers = sync.Pool{New: func() any { return new([joinSize]byte) }}

// writeBuffers writes the pieces with no other write between them, and takes what it has written off v.
func (c *Conn) writeBuffers(v *net.Buffers, op string) (written int64, err error) {
	defer runtime.KeepAlive(c)
	buffer := joinBuffers.Get().(*[joinSize]byte)
	defer joinBuffers.Put(buffer)
	c.c.out.mu.Lock()
	defer c.c.out.mu.Unlock()
	for {
		n, err := c.c.write(nextWrite(*v, buffer[:0]))
		written += int64(n)
		if skip(v, n); err != nil {
			return written, c.c.opError(op, err)
		} else if len(*v) == 0 {
			return written, nil
		}
	}
}

// nextWrite returns the first piece if that is long, and otherwise as many short ones as fit in room.
func nextWrite(pieces net.Buffers, room []byte) []byte {
	if len(pieces) == 1 || len(pieces) > 1 && len(pieces[0]) > longPiece {
		return pieces[0]
	}
	for _, p := range pieces {
		if len(p) > min(longPiece, cap(room)-len(room)) {
			break
		}
		room = append(room, p...)
	}
	return room
}

// skip drops n bytes from the front of v, and any empty pieces that follow.
func skip(v *net.Buffers, n int) {
	for len(*v) > 0 {
		first := &(*v)[0]
		if len(*first) > n {
			*first = (*first)[n:]
			return
		}
		n -= len(*first)
		*first, *v = nil, (*v)[1:]
	}
}
