package shm

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Each direction has a small ring, which light traffic never leaves, and a
// large one. The header lies between the small rings, and the dialler's starts
// near its end, so that a short connection touches a single page.
const (
	pageSize  = 4 << 10
	smallSize = 8 << 10
	largeSize = 256 << 10

	firstBytes = 1536 // of each small ring, in the header's page
	wordsSize  = 512

	diallerSmall  = firstBytes
	headerOffset  = diallerSmall + smallSize
	acceptorSmall = headerOffset + 2*wordsSize
	diallerLarge  = 5 * pageSize
	acceptorLarge = diallerLarge + largeSize
	memorySize    = acceptorLarge + largeSize

	seals = unix.F_SEAL_SHRINK | unix.F_SEAL_GROW | unix.F_SEAL_SEAL
)

// Bits of words.state. Others are ignored.
const (
	stateAccepted = 1 << iota // the listener has taken the connection
	stateEnded                // no bytes follow those in the rings
	stateClosed               // this end reads no more
	stateReset                // this end gave up, or closed with bytes unread
)

// words is one end's half of the header. The three groups change at different
// times, and are 128 bytes apart because processors fetch lines in pairs.
type words struct {
	tail atomic.Uint64 // the position written
	base atomic.Uint32 // the large count that lies at the large ring's start
	_    [116]byte

	head atomic.Uint64 // the position read, in the other end's rings
	_    [120]byte

	state  atomic.Uint32
	asleep [2]atomic.Uint32 // by stream.Side; cleared by the other end as it rings
	_      [244]byte
}

// A position counts the bytes that have gone through each ring, modulo 2^32.
// It is published as one word, so that the two counts are always consistent.
type position struct{ small, large uint32 }

func unpack(w uint64) position  { return position{uint32(w), uint32(w >> 32)} }
func (p position) pack() uint64 { return uint64(p.small) | uint64(p.large)<<32 }

func (p position) minus(q position) position { return position{p.small - q.small, p.large - q.large} }
func (p position) within(q position) bool    { return p.small <= q.small && p.large <= q.large }

func (p *position) advance(n int, large bool) {
	if large {
		p.large += uint32(n)
	} else {
		p.small += uint32(n)
	}
}

// rings is one direction's bytes. The small ring is written only while the
// large one is empty, so its unread bytes are always the older.
type rings struct {
	small, large []byte
	start        uint32 // where the small ring's first byte lies
	base         uint32 // our copy of words.base
}

// smallSpan returns at most n contiguous bytes, from the given count on.
func (r *rings) smallSpan(count, n uint32) []byte {
	at := (count + r.start) % smallSize
	return r.small[at:min(at+n, smallSize)]
}

// largeSpan is smallSpan for the large ring.
func (r *rings) largeSpan(count, n uint32) []byte {
	at := (count - r.base) % largeSize
	return r.large[at:min(at+n, largeSize)]
}

// A role is an end of a connection.
type role uint8

const (
	dialler role = iota
	acceptor
)

func (r role) other() role { return r ^ 1 }

// memory is a connection's mapping. It and the rings are slices because the nil
// check on a pointer to an array would touch the first page.
type memory []byte

func (m memory) words(r role) *words {
	return (*words)(unsafe.Pointer(&m[headerOffset+int(r)*wordsSize]))
}

// rings returns the rings that r writes.
func (m memory) rings(r role) rings {
	if r == dialler {
		return rings{small: m[diallerSmall:][:smallSize], large: m[diallerLarge:][:largeSize], start: smallSize - firstBytes}
	}
	return rings{small: m[acceptorSmall:][:smallSize], large: m[acceptorLarge:][:largeSize]}
}

func newMemfd() (int, error) {
	const name, flags = "sdpnet", unix.MFD_CLOEXEC | unix.MFD_ALLOW_SEALING
	fd, err := unix.MemfdCreate(name, flags|unix.MFD_NOEXEC_SEAL)
	if errors.Is(err, unix.EINVAL) { // before Linux 6.3
		fd, err = unix.MemfdCreate(name, flags)
	}
	if err != nil {
		return -1, os.NewSyscallError("memfd_create", err)
	}
	if err = os.NewSyscallError("ftruncate", unix.Ftruncate(fd, memorySize)); err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, seals)
		err = os.NewSyscallError("fcntl", err)
	}
	if err != nil {
		_ = unix.Close(fd)
		return -1, err
	}
	return fd, nil
}

// safeToMap reports whether a peer's file can never fault under us. Huge pages
// can be sealed too, but they raise SIGBUS when their pool runs dry.
func safeToMap(fd int) bool {
	var st unix.Stat_t
	var fs unix.Statfs_t
	got, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	return err == nil && got&seals == seals &&
		unix.Fstat(fd, &st) == nil && st.Size == memorySize &&
		unix.Fstatfs(fd, &fs) == nil && fs.Type == unix.TMPFS_MAGIC
}

// The Go runtime dies if it can't map memory, so we take at most half of the
// mappings that a process may have.
var (
	mapped    atomic.Int64
	maxMapped = sync.OnceValue(func() int64 {
		if n := procFields("/proc/sys/vm/max_map_count"); len(n) == 1 {
			return n[0] / 2
		}
		return 65530 / 2
	})

	errTooManyMappings = fmt.Errorf("this process has as many shared-memory connections as vm.max_map_count leaves room for: %w", unix.ENOMEM)
)

// crowded reports whether new connections should use another transport. The last
// quarter of the mappings is for clients in a backlog, who no longer can.
func crowded() bool { return mapped.Load() >= maxMapped()-maxMapped()/4 }

func mapMemory(fd int) (memory, error) {
	if mapped.Add(1) > maxMapped() {
		mapped.Add(-1)
		return nil, errTooManyMappings
	}
	p, err := unix.MmapPtr(fd, 0, nil, memorySize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		mapped.Add(-1)
		return nil, os.NewSyscallError("mmap", err)
	}
	m := unsafe.Slice((*byte)(p), memorySize)
	// A transparent huge page would make the first byte cost megabytes. This
	// fails only where the kernel has none.
	_ = unix.Madvise(m, unix.MADV_NOHUGEPAGE)
	return m, nil
}

func (m memory) unmap() {
	_ = unix.MunmapPtr(unsafe.Pointer(&m[0]), memorySize)
	mapped.Add(-1)
}
