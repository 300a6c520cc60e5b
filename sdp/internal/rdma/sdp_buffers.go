package rdma

import (
	"slices"

	"github.com/sdpnet/sdpnet/bufpool"
	"github.com/sdpnet/sdpnet/internal/conntable"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/mem"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/sdpwire"
	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
)

// Every connection owns one base block, which is all that it needs to make
// progress: its smallest receives, a few send buffers of the same size, and a
// header for each send slot in case the device can't send one inline. The counts
// of receives and slots are those of sdpwire.Standard.
const (
	smallSize = 512
	baseRecvs = 12
	baseSends = 3
	sendSlots = 16
	maxRecvs  = 20
	baseSize  = (baseRecvs+baseSends)*smallSize + sendSlots*sdpwire.HeaderLen

	topClass = sdpwire.Class(sdpwire.Classes - 1)
)

// A slab holds 64 to 512 KiB. That spreads the cost of a registration over several
// buffers, and pins little that nobody uses.
var (
	basePool = mem.PoolSpec{Share: mem.Base, Size: baseSize, PerSlab: 8}
	perSlab  = [sdpwire.Classes]int{1: 16, 2: 8, 3: 4, 4: 2}
)

// A buffer is registered memory for one message.
type buffer struct {
	data   []byte
	lkey   uint32
	class  sdpwire.Class
	pooled bufpool.Buffer // unless it is part of the base block, as all of class 0 are

	// A registered send buffer is in use by the device until it completes, and by the keeper until it is acknowledged.
	users        int
	unregistered bool // it is on the heap, for bytes that go inline or have gone
}

// A bufferCache keeps one direction's free buffers, so that steady traffic never
// touches a shared pool.
type bufferCache struct {
	mem         *mem.Client
	share       mem.Share
	pools       [sdpwire.Classes]*bufpool.Pool // those used so far
	free        [sdpwire.Classes][]*buffer
	owned       [sdpwire.Classes]int // taken from the pools, whether free or in use
	limit       sdpwire.Class        // lowered when a pool has no buffer, until the next tick
	refusals    uint64
	gauges      *conntable.Gauges
	registering bool // a slab, in the background
}

// pool asks the memory manager only once for each class, since that takes a lock which
// all connections share.
func (s *bufferCache) pool(c sdpwire.Class) *bufpool.Pool {
	if s.pools[c] == nil {
		s.pools[c] = s.mem.Pool(mem.PoolSpec{Share: s.share, Size: c.BufferSize(), PerSlab: perSlab[c]})
	}
	return s.pools[c]
}

func (s *bufferCache) pop(c sdpwire.Class) *buffer {
	n := len(s.free[c])
	if n == 0 {
		return nil
	}
	b := s.free[c][n-1]
	s.free[c] = s.free[c][:n-1]
	return b
}

func (s *bufferCache) push(b *buffer) { s.free[b.class] = append(s.free[b.class], b) }

func (s *bufferCache) adopt(b bufpool.Buffer, c sdpwire.Class) *buffer {
	s.owned[c]++
	s.gauges.AddPinned(c.BufferSize())
	return &buffer{data: b.Bytes()[:c.BufferSize()], lkey: b.LKey(), class: c, pooled: b}
}

// grow takes a buffer from a pool, or returns nil if the pool has none free. Registering more
// would hold up the data path, so that goes on in the background, and smaller buffers serve
// meanwhile. When it ends, the cache has a buffer or a lower limit, and the connection advances.
func (c *sdpConn) grow(s *bufferCache, class sdpwire.Class) *buffer {
	pool := s.pool(class)
	if b, ok := pool.TryGet(); ok {
		return s.adopt(b, class)
	}
	if !s.registering {
		s.registering = true
		c.ep.Hold()
		realtime.Go(func() { c.register(s, pool, class) })
	}
	return nil
}

func (c *sdpConn) register(s *bufferCache, pool *bufpool.Pool, class sdpwire.Class) {
	b, err := pool.Get()
	if err != nil {
		c.mem.Trim() // the pools of other classes may have empty slabs
		b, err = pool.Get()
	}
	c.ep.Lock()
	defer c.ep.Unlock()
	defer c.ep.Drop()
	if s.registering = false; err == nil {
		s.push(s.adopt(b, class))
	} else {
		s.limit = min(s.limit, class-1)
		s.refusals++
		s.gauges.AddStalls(0, 1)
	}
	if c.ep.Err() != nil {
		return
	}
	c.holdLargeRecvs()
	c.out.needBuffer = false
	c.ep.Check(c.repost())
	c.ep.Advance()
}

// release returns the free buffers of a class to their pool.
func (s *bufferCache) release(c sdpwire.Class) {
	for c > 0 && len(s.free[c]) > 0 {
		s.pool(c).Put(s.pop(c).pooled)
		s.owned[c]--
		s.gauges.AddPinned(-c.BufferSize())
	}
}

func (s *bufferCache) needsTicks() bool {
	return s.owned != [sdpwire.Classes]int{} || s.limit < topClass
}

// maxClass returns the largest class of which depth[class] buffers fit in the
// connection's allowance. Unless the allowance is 0, that is at least class 1, since
// the first step costs little and gains most.
func (s *bufferCache) maxClass(depth []int) sdpwire.Class {
	c, allowance := s.limit, s.mem.Allowance()
	if allowance == 0 {
		return 0
	}
	for c > 1 && int64(depth[c]*c.BufferSize()) > allowance {
		c--
	}
	return c
}

// minSendDepth is how many send buffers it takes to keep the device busy while the program
// fills the next. With fewer, a smaller class is faster. It is the same for every class.
var minSendDepth = slices.Repeat([]int{4}, sdpwire.Classes)

func (c *sdpConn) maxSendClass() sdpwire.Class { return c.out.cache.maxClass(minSendDepth) }

func (c *sdpConn) limitRecvClass() {
	class := c.in.cache.maxClass(sdpwire.Standard.Depth[:])
	if !c.window.fast() {
		class = min(class, topClass-1)
	}
	c.m.SetMaxRecvClass(class)
}

func (c *sdpConn) takeBase() (err error) {
	if c.base, err = c.mem.Pool(basePool).Get(); err != nil {
		return err
	}
	c.in.cache = bufferCache{mem: c.mem, share: mem.RecvGrowth, limit: topClass}
	c.out.cache = bufferCache{mem: c.mem, share: mem.SendGrowth, limit: topClass}
	for i := range c.small {
		c.small[i] = buffer{data: c.base.Bytes()[i*smallSize:][:smallSize], lkey: c.base.LKey()}
		if i < baseRecvs {
			c.in.cache.push(&c.small[i])
		} else {
			c.out.cache.push(&c.small[i])
		}
	}
	return nil
}

// slotHeader returns registered room for the header of send request id.
func (c *sdpConn) slotHeader(id uint32) []byte {
	return c.base.Bytes()[len(c.small)*smallSize+int(id%sendSlots)*sdpwire.HeaderLen:][:sdpwire.HeaderLen]
}

func (c *sdpConn) setHolding(holding bool) {
	if holding != c.holding {
		c.holding = holding
		c.window.restart()
		c.mem.SetHolding(c, holding)
	}
}

// Shrink implements mem.Holder. It is the one method that takes the lock itself.
func (c *sdpConn) Shrink(recall bool) {
	c.ep.Do(func() {
		c.shrink(recall)
		c.ep.Poll() // which tells the peer to use up the larger receives
		c.ep.ArmIfUnsent()
	})
}

func (c *sdpConn) shrink(recall bool) {
	if !recall {
		c.m.Tick()
		c.window.tick()
	}
	c.in.cache.limit, c.out.cache.limit = topClass, topClass
	c.limitRecvClass()
	if recall || c.m.RecvClass() == 0 {
		c.spill()
	}
	for k := range sdpwire.Class(sdpwire.Classes) {
		if k != c.m.RecvClass() {
			c.in.cache.release(k)
		}
		if recall || !c.out.used[k] || k > c.maxSendClass() {
			if k > 0 && (recall || !c.mem.Confined()) { // The copies are not on the account.
				c.evict(k)
			}
			c.out.cache.release(k)
		}
	}
	c.out.used = [sdpwire.Classes]bool{}
	c.setHolding(c.m.RecvClass() > 0 || c.m.NeedsLargeRecvs() ||
		c.in.cache.needsTicks() || c.out.cache.needsTicks() || c.window.needsTicks())
}

func (c *sdpConn) Release() (unread int) {
	if c.base.Bytes() == nil {
		return 0
	}
	c.spill()
	c.evictAll()
	c.watch.timer.Stop()
	for c.in.posted.len() > 0 {
		c.in.cache.push(c.in.posted.pop())
	}
	for _, b := range append(c.out.inFlight[:], c.out.open) {
		if b != nil {
			c.out.cache.push(b)
		}
	}
	c.out.open = nil
	for k := range sdpwire.Class(sdpwire.Classes) {
		c.in.cache.release(k)
		c.out.cache.release(k)
	}
	c.mem.Pool(basePool).Put(c.base)
	c.released = true
	c.gauges.Leave()
	c.mem.SetHolding(c, false) // even if it was not, for the ticks that free empty slabs
	return c.m.Unread()
}

// Deregister has nothing to do, since the buffers have gone back to their pools.
func (*sdpConn) Deregister() {}

func (c *sdpConn) MemoryStalls() uint64 { return c.in.cache.refusals + c.out.cache.refusals }
