package shm

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
)

// Making, mapping and unmapping the memory is about half of what a short connection costs. So when
// a process dials one listener again and again, both keep a closed connection's mapping for a
// moment, and the next connection takes it over:
//
//  1. The acceptor's last act on the memory is to store a random number, the ticket, in its header.
//  2. Whoever swaps the ticket for 0 decides. The acceptor does so to unmap the memory, and the
//     dialler, once its next socket is connected, to use it again.
//  3. The dialler wipes it, and sends the ticket in its hello in place of a memfd.
//
// Only a process that has the memory can know its ticket, so no other gets to share it.

// keepTime is long enough to span the dials of a burst, and short enough for a program's leak
// check to outwait. It is a variable for tests.
var keepTime = 20 * time.Millisecond

// maxKept bounds the kept mappings of each listener, and those of all a process's dials.
const maxKept = 64

// A keptMemory is the mapping of a closed connection.
type keptMemory struct {
	mem      memory
	expires  time.Duration // on realtime's clock
	ticket   uint64        // the one that we, as the acceptor, have stored in it
	listener identity      // whom we, as the dialler, share it with
}

// takeTicket reports whether the ticket was still in the memory, and removes it.
func (m memory) takeTicket(ticket uint64) bool {
	return ticket != 0 && m.header(acceptor).ticket.CompareAndSwap(ticket, 0)
}

// A memoryCache holds kept mappings. Its lock is taken after a connection's and a listener's.
type memoryCache struct {
	mu     sync.Mutex
	kept   []keptMemory
	closed bool
	alarm  // for the first mapping to expire; its function must call sift
}

// add takes the mapping over, unless it reports false.
func (mc *memoryCache) add(k keptMemory) bool {
	mc.mu.Lock()
	defer mc.mu.Unlock()
	if mc.closed || len(mc.kept) == maxKept || mappingsShort() {
		return false
	}
	if k.ticket != 0 {
		k.mem.header(acceptor).ticket.Store(k.ticket)
	}
	k.expires = realtime.Now() + keepTime
	mc.kept = append(mc.kept, k)
	mc.setBy(k.expires)
	return true
}

// take hands over the oldest mapping that matches, or returns nil.
func (mc *memoryCache) take(match func(keptMemory) bool) memory {
	mc.mu.Lock()
	defer mc.mu.Unlock()
	i := slices.IndexFunc(mc.kept, match)
	if i < 0 {
		return nil
	}
	mem := mc.kept[i].mem
	mc.kept = slices.Delete(mc.kept, i, i+1)
	return mem
}

// sift unmaps the mappings that have expired, except those for which more returns further time.
func (mc *memoryCache) sift(more func(keptMemory) time.Duration) {
	mc.mu.Lock()
	defer mc.mu.Unlock()
	now, left := realtime.Now(), mc.kept[:0]
	mc.due = 0
	for _, k := range mc.kept {
		if k.expires <= now {
			k.expires = now + more(k)
		}
		if k.expires <= now {
			k.mem.unmap()
		} else {
			left = append(left, k)
			mc.setBy(k.expires)
		}
	}
	mc.kept = left
}

// close is for a listener that takes no more hellos.
func (mc *memoryCache) close() {
	mc.mu.Lock()
	defer mc.mu.Unlock()
	for _, k := range mc.kept {
		k.mem.takeTicket(k.ticket)
		k.mem.unmap()
	}
	mc.timer.Stop()
	mc.kept, mc.closed = nil, true
}

// dialled has the mappings that this process's dials have left.
var dialled = func() *memoryCache {
	mc := new(memoryCache)
	mc.expire = func() { mc.sift(func(keptMemory) time.Duration { return 0 }) }
	return mc
}()

// keepMemory hands a closed connection's mapping to its cache, and reports whether that took it.
// Only a connection that has stayed in the headers' page qualifies, so that the next one has as
// little to wipe, and holds as little, as a new one. The caller holds the writer's lock.
func (c *conn) keepMemory() bool {
	w, onePage := &c.out, position{small: firstBytes}
	if c.cache == nil || w.smallPopulated || !w.populated.empty() || c.peerStatus.Load() == peerCorrupt ||
		!w.tail.within(onePage) || !unpack(c.peer.tail.Load()).within(onePage) {
		return false
	}
	k := keptMemory{mem: c.mem}
	if c.role == dialler {
		k.listener = *c.listener
	} else {
		var b [8]byte
		_, _ = rand.Read(b[:]) // It never fails.
		k.ticket = max(binary.NativeEndian.Uint64(b[:]), 1)
	}
	return c.cache.add(k)
}

// reuseMemory returns wiped memory that the listener still has, and puts its ticket in the hello.
// It returns nil if there is none. The dial's socket must be connected: see expireKept.
func (d *dial) reuseMemory() memory {
	if d.hello.features&featureReuse == 0 {
		return nil
	}
	var ticket uint64
	mem := dialled.take(func(k keptMemory) bool {
		if k.listener != *d.proved {
			return false
		}
		ticket = k.mem.header(acceptor).ticket.Load()
		return k.mem.takeTicket(ticket)
	})
	if mem != nil {
		clear(mem[headerOffset-firstBytes:][:pageSize])
		d.hello.ticket = ticket
	}
	return mem
}

// expireKept unmaps the listener's mappings that no dialler has taken in time. One whose ticket has
// been taken must stay until its hello is read, which may be never if that dialler has given up. But
// it connected first, so there is no such hello once no client is waiting.
func (l *listener) expireKept() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.kept.sift(func(k keptMemory) time.Duration {
		if k.mem.takeTicket(k.ticket) || l.noClients() {
			return 0
		}
		return l.timeout
	})
}

// noClients reports whether no client is pending or in a backlog. The caller holds mu. It polls the
// epoll descriptor, because an epoll_wait that may not block takes no lock, and can find nothing
// while Go's poller is scanning the same events.
func (l *listener) noClients() (none bool) {
	_ = l.raw.Control(func(epoll uintptr) { // Control does nothing after Close.
		n, err := 0, error(unix.EINTR)
		for errors.Is(err, unix.EINTR) {
			n, err = unix.Poll([]unix.PollFd{{Fd: int32(epoll), Events: unix.POLLIN}}, 0)
		}
		none = err == nil && n == 0 && len(l.pending) == 0
	})
	return none
}
