package shm

import (
	"container/list"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// A dialler keeps others from using its pair of addresses by holding the pair's abstract name,
// but only until it closes. If our end stays open, we take the name over. Nothing tells us of
// the close while the program isn't reading, so each Accept checks one of the open connections
// in turn. A dialler goes through many thousands of ports before it repeats one, which leaves
// time to check them all.

// takeOverAge is how many more connections must be accepted before one is checked. That spares
// the system calls for short connections, which are closed by then, and is far less than the
// minPorts dials after which a port can recur.
const takeOverAge = 64

// openPairs are a listener's open connections whose diallers may still hold their names.
type openPairs struct {
	mu       sync.Mutex
	list     list.List // of *openPair
	accepted uint64
}

type openPair struct {
	of      *openPairs
	element *list.Element
	conn    *conn
	hello   hello
	number  uint64 // in the order of Accept
}

// add records a new connection, and checks the one whose turn it is.
func (o *openPairs) add(c *conn, h hello) {
	p := &openPair{of: o, conn: c, hello: h}
	c.pair = p
	o.mu.Lock()
	o.accepted++
	p.number, p.element = o.accepted, o.list.PushBack(p)
	next := o.list.Front().Value.(*openPair)
	o.list.MoveToBack(next.element)
	o.mu.Unlock()
	if p.number-next.number >= takeOverAge {
		next.conn.whileOpen(next.takeOverName)
	}
}

// remove takes the pair off its listener's list. It may be called twice, and on nil.
func (p *openPair) remove() {
	if p != nil {
		p.of.mu.Lock()
		defer p.of.mu.Unlock()
		p.of.list.Remove(p.element)
	}
}

// takeOverName does nothing unless the dialler has gone. Our socket is of no more
// use then, so one that holds the name takes its place and no descriptor is added.
func (p *openPair) takeOverName() {
	c := p.conn
	if !hungUp(c.fd) || !safeToClose(c.fd) {
		return
	}
	fd, err := newSocket()
	if err != nil {
		return
	}
	defer closeSocket(fd)
	var name [maxName]byte
	if bind(fd, p.hello.appendDialName(name[:0])) != 0 {
		return
	}
	shutdown(fd) // Like the socket that it replaces, it must look hung up.
	// The poller may lose the old socket's last event, so we pass the news on ourselves.
	c.peerGone(c.own.tail.Load())
	c.Wake(transport.In)
	c.Wake(transport.Out)
	if unix.Dup3(fd, c.fd, unix.O_CLOEXEC) == nil {
		p.remove()
	}
}
