package rsocket

import (
	"syscall"

	"github.com/sdpnet/sdpnet/sdp/internal/transport"
	"github.com/sdpnet/sdpnet/verbs"
)

const (
	sendSlots = 32
	// A data message is begun only with fewer requests than dataSlots in flight,
	// and other messages leave the last slot free, so it can always be posted.
	dataSlots    = 24
	controlSlots = sendSlots - 1
	// Writes are outrunning the fabric when pressure requests are in flight.
	pressure = 16
	// With a completion asked for this often, one is due whenever the slots or
	// the stage have run out.
	signalEvery = 8
	signalBytes = stageSize / 4
	maxMessage  = 32 << 10
)

// A phase is how far our end has gone towards closing.
type phase uint8

const (
	shut phase = 1 + iota
	closed
)

// An outbox holds accepted bytes until the card is done with them.
type outbox struct {
	// The stage is a ring. These count its bytes from the start of the stream.
	freed, staged uint64
	stagedAt      [sendSlots]uint64 // by request id
	// held bytes follow the staged ones. They are one message, which already has
	// its credit, its room at the peer and its slot.
	held       int
	coalescing bool // writes join the held bytes until the next completion

	posted, signalled, done uint32 // ids of the latest such requests

	state, said phase // the program's, and what the peer has been told
	reset       bool
	stalls      uint64
	inline      int
	request     [1]verbs.SendRequest
}

func (o *outbox) inFlight() uint32 { return o.posted - o.done }

func (o *outbox) completionDue() bool { return o.signalled != o.done }

// completed takes the completion of request id, which covers all before it.
func (o *outbox) completed(id uint32) {
	o.done, o.freed = id, o.stagedAt[id%sendSlots]
	o.coalescing = o.coalescing && o.held > 0
}

// post sends r, whose bytes are in the private region.
func (c *conn) post(r verbs.SendRequest) error {
	o := &c.out
	o.posted++
	o.stagedAt[o.posted%sendSlots] = o.staged
	r.Signal = r.Signal || o.posted-o.signalled >= signalEvery || o.staged-o.stagedAt[o.signalled%sendSlots] >= signalBytes
	if r.Signal {
		o.signalled = o.posted
	}
	r.ID, r.LKey, r.Inline = uint64(o.posted), c.mem.private.mr.LKey(), len(r.Data) > 0 && len(r.Data) <= o.inline
	o.request[0] = r
	return c.QP().PostSend(o.request[:])
}

// space returns the part of the stage that accepted bytes may go to now.
func (c *conn) space() []byte {
	o := &c.out
	if c.Err() != nil || c.peerClosed || o.held == 0 && o.inFlight() >= dataSlots {
		return nil
	}
	rest := c.mem.stage()[o.staged%stageSize:]
	return rest[o.held:min(len(rest), stageSize-int(o.staged-o.freed), c.room())]
}

// sendData posts the held bytes, unless more may join them before a completion
// that is already due.
func (c *conn) sendData() error {
	o := &c.out
	if o.held == 0 || o.coalescing && o.completionDue() && o.state == 0 && len(c.space()) > 0 {
		return nil
	}
	n := o.held
	r := verbs.SendRequest{
		Op: verbs.OpWriteImm, Imm: uint32(opData | message(n)), Signal: o.coalescing,
		Data: c.mem.stage()[o.staged%stageSize:][:n],
	}
	r.RemoteAddr, r.RKey = c.spend(n)
	o.held, o.staged = 0, o.staged+uint64(n)
	return c.post(r)
}

// sendControl posts the grants that are due, and the end of the stream.
func (c *conn) sendControl() (err error) {
	for o := &c.out; err == nil && o.inFlight() < controlSlots; {
		r := verbs.SendRequest{Op: verbs.OpWriteImm}
		switch {
		case o.state != closed && c.grantDue():
			r.Imm = uint32(c.grant())
			if c.halfFree() {
				offset, slot := c.advertise()
				r.Data, r.RemoteAddr, r.RKey = c.mem.entryRoom(o.posted+1), slot, c.peer.table.rkey
				c.mem.entry(offset, halfSize).put(r.Data, byteOrder(c.peer.bigEndian))
			}
		case o.said == o.state:
			return nil
		case o.state == shut:
			o.said, r.Imm = shut, uint32(msgShutdown)
		case o.reset:
			o.said, r = closed, probe // its completion shows that all before it has arrived
		default:
			o.said, r.Imm, r.Signal = closed, uint32(msgDisconnect), true
		}
		err = c.post(r)
	}
	return err
}

// probe is an empty write, which the peer's card answers and its software never sees.
var probe = verbs.SendRequest{Op: verbs.OpWrite, Signal: true}

// Probe implements fabric.Protocol.
func (c *conn) Probe() error {
	if c.out.completionDue() {
		return nil
	}
	return c.post(probe)
}

func (c *conn) writeErr() error {
	switch {
	case !c.peerClosed:
		return c.Err()
	case c.out.held > 0:
		return syscall.EPIPE // some bytes have met the closed peer already
	}
	return transport.ErrPeerClosed
}

// Write implements transport.Stream.
func (c *conn) Write(p []byte) (int, error) {
	c.Lock()
	defer c.Unlock()
	o := &c.out
	if o.held == 0 {
		pressed := o.inFlight() >= pressure || c.credits() < int(c.peer.credits)/4
		if pressed || o.coalescing {
			c.Poll()
		}
		o.coalescing = o.coalescing || pressed
	}
	n := c.fill(p)
	if n < len(p) {
		c.stall()
		n += c.fill(p[n:])
	}
	c.Flush()
	if n < len(p) {
		return n, c.writeErr()
	}
	return n, nil
}

func (c *conn) stall() {
	c.out.stalls++
	c.Poll()
}

// fill accepts what it can of p, posting each message as soon as it is ready.
func (c *conn) fill(p []byte) (accepted int) {
	for accepted < len(p) {
		n := copy(c.space(), p[accepted:])
		if n == 0 {
			break
		}
		accepted += n
		c.out.held += n
		c.Check(c.sendData())
	}
	return accepted
}

// Reserve implements transport.Stream.
func (c *conn) Reserve() ([]byte, error) {
	c.Lock()
	defer c.Unlock()
	c.out.coalescing = false
	c.Link.Advance() // the loan begins a message of its own
	if len(c.space()) == 0 {
		c.stall()
	}
	room := c.space()
	if len(room) == 0 {
		return nil, c.writeErr()
	}
	c.Hold()
	return room, nil
}

// Commit implements transport.Stream.
func (c *conn) Commit(n int) error {
	c.Lock()
	defer c.Unlock()
	defer c.Drop()
	if err := c.writeErr(); err != nil || n == 0 {
		return err
	}
	c.out.held = n
	c.Link.Advance()
	return nil
}
