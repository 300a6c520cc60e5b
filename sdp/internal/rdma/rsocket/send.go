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
	// With this many requests in flight, writes are outrunning the network, and start
	// to share messages.
	coalesceSlots = 16
	// With a completion asked for this often, one is due whenever the slots or
	// the stage have run out.
	signalEvery = 8
	signalBytes = stageSize / 4
	// maxMessage is half of the peer's usual buffer, so that it can read one message
	// while the next is on its way.
	maxMessage = 32 << 10
)

// A phase is how far our end has gone towards closing.
type phase uint8

const (
	shut   phase = 1 + iota // for writing
	closed                  // altogether
)

// An outbox holds accepted bytes until the device is done with them.
type outbox struct {
	// Bytes are sent from the stage, a ring of registered memory. These count the bytes
	// that have left it and that have been posted, from the start of the stream.
	freed, staged uint64
	stagedAt      [sendSlots]uint64 // by request id
	// The buffered bytes follow the staged ones. They are one message, which already has
	// its credit, its room at the peer and its slot.
	buffered   int
	coalescing bool // writes join the buffered bytes until the next completion

	posted, signalled, done uint32 // ids of the latest such requests

	state, announced phase // the program's, and what the peer has been told
	reset            bool
	inline           int
	request          [1]verbs.SendRequest
}

func (o *outbox) inFlight() uint32 { return o.posted - o.done }

func (o *outbox) completionDue() bool { return o.signalled != o.done }

// completed takes the completion of request id, which stands for all before it too.
func (o *outbox) completed(id uint32) {
	o.done, o.freed = id, o.stagedAt[id%sendSlots]
	o.coalescing = o.coalescing && o.buffered > 0
}

// post sends r, whose bytes are in the private region.
func (c *Conn) post(r verbs.SendRequest) error {
	o := &c.out
	o.posted++
	o.stagedAt[o.posted%sendSlots] = o.staged
	r.Signal = r.Signal || o.posted-o.signalled >= signalEvery || o.staged-o.stagedAt[o.signalled%sendSlots] >= signalBytes
	if r.Signal {
		o.signalled = o.posted
	}
	r.ID, r.LKey, r.Inline = uint64(o.posted), c.mem.private.mr.LKey(), len(r.Data) > 0 && len(r.Data) <= o.inline
	o.request[0] = r
	return c.qp.PostSend(o.request[:])
}

// space returns the part of the stage that accepted bytes may go to now.
func (c *Conn) space() []byte {
	o := &c.out
	if c.ep.Err() != nil || c.peerClosed || o.buffered == 0 && o.inFlight() >= dataSlots {
		return nil
	}
	rest := c.mem.stage()[o.staged%stageSize:]
	return rest[o.buffered:min(len(rest), stageSize-int(o.staged-o.freed), c.room())]
}

// sendData posts the buffered bytes, unless more may join them before a completion
// that is already due.
func (c *Conn) sendData() error {
	o := &c.out
	if o.buffered == 0 || o.coalescing && o.completionDue() && o.state == 0 && len(c.space()) > 0 {
		c.gauges.SetUnsent(o.buffered)
		return nil
	}
	c.gauges.SetUnsent(0)
	n := o.buffered
	r := verbs.SendRequest{
		Op: verbs.OpWriteImm, Imm: uint32(opData | message(n)), Signal: o.coalescing,
		Data: c.mem.stage()[o.staged%stageSize:][:n],
	}
	r.RemoteAddr, r.RKey = c.spend(n)
	o.buffered, o.staged = 0, o.staged+uint64(n)
	return c.post(r)
}

// sendControl posts the grants that are due, and the end of the stream.
func (c *Conn) sendControl() (err error) {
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
		case o.announced == o.state:
			return nil
		case o.state == shut:
			o.announced, r.Imm = shut, uint32(msgShutdown)
		case o.reset:
			o.announced, r = closed, probe // its completion shows that all before it has arrived
		default:
			o.announced, r.Imm, r.Signal = closed, uint32(msgDisconnect), true
		}
		err = c.post(r)
	}
	return err
}

// probe is an empty write, which the peer's device answers and its software never sees.
var probe = verbs.SendRequest{Op: verbs.OpWrite, Signal: true}

func (c *Conn) Probe() error {
	if c.out.completionDue() {
		return nil
	}
	return c.post(probe)
}

func (c *Conn) WriteErr() error {
	switch {
	case !c.peerClosed:
		return c.ep.Err()
	case c.out.buffered > 0:
		return syscall.EPIPE // some bytes have been sent to the closed peer already
	}
	return transport.ErrPeerClosed
}

func (c *Conn) Join(p []byte) bool {
	o := &c.out
	if o.buffered == 0 {
		return false
	}
	into := c.space()
	if len(p) >= len(into) {
		return false
	}
	o.buffered += copy(into, p)
	c.gauges.SetUnsent(o.buffered)
	return true
}

func (c *Conn) Write(p []byte, retry bool) (accepted int, err error) {
	o := &c.out
	if o.buffered == 0 && !retry {
		// Before a new message, see whether the network has caught up.
		behind := o.inFlight() >= coalesceSlots || c.credits() < int(c.peer.credits)/4
		if behind || o.coalescing {
			c.ep.Poll()
		}
		o.coalescing = o.coalescing || behind
	}
	for accepted < len(p) && err == nil {
		n := copy(c.space(), p[accepted:])
		if n == 0 {
			break
		}
		accepted += n
		o.buffered += n
		err = c.sendData()
	}
	return accepted, err
}

// Stall has nothing to do, since only the peer and completions can make room.
func (c *Conn) Stall() {}

func (c *Conn) Push() { c.out.coalescing = false }

func (c *Conn) Reserve() []byte {
	c.Push()
	return c.space()
}

func (c *Conn) Commit(n int) { c.out.buffered += n }
