package rdma

import (
	"github.com/sdpnet/sdpnet/bufpool"
	"github.com/sdpnet/sdpnet/sdp/internal/fabric"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/sdpwire"
)

// Every connection owns one base block, which is all that it needs to make
// progress: its smallest receives, a few send buffers of the same size, and a
// header for each send slot in case the card can't send one inline.
const (
	smallSize = 512
	baseRecvs = 12
	baseSends = 3
	sendSlots = 16
	maxRecvs  = 20
	baseSize  = (baseRecvs+baseSends)*smallSize + sendSlots*sdpwire.HeaderLen

	// maxSendBuffers nearly fill the send queue. With 8, Soft-RoCE ran dry.
	maxSendBuffers = 13
	topClass       = sdpwire.Class(sdpwire.Classes - 1)
)

var (
	basePool = fabric.PoolSpec{Share: fabric.Base, Size: baseSize, PerSlab: 8}
	perSlab  = [sdpwire.Classes]int{1: 16, 2: 8, 3: 4}
)

type buffer struct {
	data   []byte
	lkey   uint32
	class  sdpwire.Class
	pooled bufpool.Buffer // unless it is part of the base block
}

// A stock keeps one direction's free buffers, so that steady traffic never
// touches a shared pool.
type stock struct {
	share    fabric.Share
	free     [sdpwire.Classes][]*buffer
	owned    [sdpwire.Classes]int // taken from the pools
	limit    sdpwire.Class        // lowered when a pool has none, until the next tick
	refusals uint64
}

func (s *stock) pool(l *fabric.Link, c sdpwire.Class) *bufpool.Pool {
	return l.Pool(fabric.PoolSpec{Share: s.share, Size: c.BufferSize(), PerSlab: perSlab[c]})
}

func (s *stock) pop(c sdpwire.Class) *buffer {
	n := len(s.free[c])
	if n == 0 {
		return nil
	}
	b := s.free[c][n-1]
	s.free[c] = s.free[c][:n-1]
	return b
}

func (s *stock) push(b *buffer) { s.free[b.class] = append(s.free[b.class], b) }

// grow takes a buffer from a pool, or returns nil and lowers the limit.
func (s *stock) grow(l *fabric.Link, c sdpwire.Class) *buffer {
	pool := s.pool(l, c)
	b, err := pool.Get()
	if err != nil {
		l.Trim() // other classes may be sitting on empty slabs
		b, err = pool.Get()
	}
	if err != nil {
		s.limit = c - 1
		s.refusals++
		return nil
	}
	s.owned[c]++
	return &buffer{data: b.Bytes()[:c.BufferSize()], lkey: b.LKey(), class: c, pooled: b}
}

// shed returns the free buffers of a class to their pool.
func (s *stock) shed(l *fabric.Link, c sdpwire.Class) {
	for c > 0 && len(s.free[c]) > 0 {
		s.pool(l, c).Put(s.pop(c).pooled)
		s.owned[c]--
	}
}

func (s *stock) grown() bool { return s.owned != [sdpwire.Classes]int{} || s.limit < topClass }

func (c *conn) takeBase() error {
	base, err := c.Pool(basePool).Get()
	if err != nil {
		return err
	}
	c.base = base
	c.in.stock = stock{share: fabric.RecvGrowth, limit: topClass}
	c.out.stock = stock{share: fabric.SendGrowth, limit: topClass}
	for i := range c.small {
		c.small[i] = buffer{data: base.Bytes()[i*smallSize:][:smallSize], lkey: base.LKey()}
		if i < baseRecvs {
			c.in.stock.push(&c.small[i])
		} else {
			c.out.stock.push(&c.small[i])
		}
	}
	return nil
}

// slotHeader returns registered room for the header of send request id.
func (c *conn) slotHeader(id uint32) []byte {
	return c.base.Bytes()[len(c.small)*smallSize+int(id%sendSlots)*sdpwire.HeaderLen:][:sdpwire.HeaderLen]
}

func (c *conn) setElastic(on bool) {
	if on == c.elastic {
		return
	}
	if c.elastic = on; on {
		c.SetElastic(c)
	} else {
		c.SetElastic(nil)
	}
}

// largestWithin returns the largest class, up to limit, of which n(class)
// buffers fit in a fair share. While the share is not 0, that is at least the
// first step: it costs little and gains most.
func largestWithin(share int64, limit sdpwire.Class, n func(sdpwire.Class) int) sdpwire.Class {
	if share == 0 {
		return 0
	}
	c := limit
	for c > 1 && int64(n(c)*c.BufferSize()) > share {
		c--
	}
	return c
}

func (c *conn) recvCeiling() sdpwire.Class {
	return largestWithin(c.Allowance(), c.in.stock.limit, func(k sdpwire.Class) int { return sdpwire.Standard.Depth[k] })
}

func (c *conn) sendCeiling() sdpwire.Class {
	return largestWithin(c.Allowance(), c.out.stock.limit, func(sdpwire.Class) int { return 4 })
}

// Shrink implements fabric.Elastic.
func (c *conn) Shrink(recall bool) {
	if !recall {
		c.m.Tick()
		c.window.tick()
	}
	c.in.stock.limit, c.out.stock.limit = topClass, topClass
	c.m.SetMaxRecvClass(c.recvCeiling())
	if recall || c.m.RecvClass() == 0 {
		c.spill()
	}
	for k := range sdpwire.Class(sdpwire.Classes) {
		if k != c.m.RecvClass() {
			c.in.stock.shed(c.Link, k)
		}
		if recall || !c.out.used[k] || k > c.sendCeiling() {
			c.out.stock.shed(c.Link, k)
		}
	}
	c.out.used = [sdpwire.Classes]bool{}
	c.setElastic(c.m.RecvClass() > 0 || c.m.NeedsLargeRecvs() || c.in.stock.grown() || c.out.stock.grown() || c.window.needsTicks())
}

// Release implements fabric.Protocol.
func (c *conn) Release() (unread int) {
	if c.base.Bytes() == nil {
		return 0
	}
	c.spill()
	for c.in.posted.len() > 0 {
		c.in.stock.push(c.in.posted.pop())
	}
	for _, b := range append(c.out.flying[:], c.out.open) {
		if b != nil {
			c.out.stock.push(b)
		}
	}
	for k := range sdpwire.Class(sdpwire.Classes) {
		c.in.stock.shed(c.Link, k)
		c.out.stock.shed(c.Link, k)
	}
	c.Pool(basePool).Put(c.base)
	return c.m.Unread()
}
