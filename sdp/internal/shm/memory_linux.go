package shm

import (
	"errors"
	"os"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/sdp/internal/limits"
)

const seals = unix.F_SEAL_SHRINK | unix.F_SEAL_GROW | unix.F_SEAL_SEAL

func newMemfd(v version) (int, error) {
	const name, flags = "sdpnet", unix.MFD_CLOEXEC | unix.MFD_ALLOW_SEALING
	fd, err := unix.MemfdCreate(name, flags|unix.MFD_NOEXEC_SEAL)
	if errors.Is(err, unix.EINVAL) { // before Linux 6.3
		fd, err = unix.MemfdCreate(name, flags)
	}
	if err != nil {
		return -1, os.NewSyscallError("memfd_create", err)
	}
	if err = os.NewSyscallError("ftruncate", unix.Ftruncate(fd, v.fileSize())); err == nil {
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
func safeToMap(fd int, v version) bool {
	var st unix.Stat_t
	var fs unix.Statfs_t
	got, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	return err == nil && got&seals == seals &&
		unix.Fstat(fd, &st) == nil && st.Size == v.fileSize() &&
		unix.Fstatfs(fd, &fs) == nil && fs.Type == unix.TMPFS_MAGIC
}

func mapMemory(fd int) (memory, error) {
	if !countMapping(memorySize) {
		uncountMapping(memorySize)
		return nil, errTooManyMappings
	}
	p, err := unix.MmapPtr(fd, 0, nil, memorySize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		uncountMapping(memorySize)
		return nil, os.NewSyscallError("mmap", err)
	}
	m := unsafe.Slice((*byte)(p), memorySize)
	// A transparent huge page would make the first byte cost megabytes. This
	// fails only where the kernel has none.
	_ = unix.Madvise(m, unix.MADV_NOHUGEPAGE)
	if err := populate(m[headerOffset:][:2*headerSize]); err != nil {
		memory(m).unmap()
		return nil, err
	}
	return m, nil
}

var errLocked = errors.New("this process locks its memory (mlockall), so the rings could never give theirs back")

// locked reports whether the kernel has locked a new mapping, which also gives memory
// to all of it. MADV_DONTNEED fails on locked pages, and loses nothing of a shared file.
func (m memory) locked() bool {
	start := uintptr(unsafe.Pointer(&m[0]))
	return madvise(start, start+1, unix.MADV_DONTNEED) == unix.EINVAL
}

func (m memory) unmap() {
	_ = unix.MunmapPtr(unsafe.Pointer(&m[0]), uintptr(len(m)))
	uncountMapping(len(m))
}

// An overflow is the blocks of one direction that lie beyond the mapping.
type overflow struct {
	of     memory
	offset int    // in the file
	view   []byte // the file up to the last of the blocks, or nil
}

func (o *overflow) blocks() []byte { return o.view[o.offset:] }

// mapIn maps the blocks, unless they are mapped. The memfd was closed long ago,
// but mremap with an old size of 0 makes a second mapping of the same file.
func (o *overflow) mapIn() error {
	if o.view != nil {
		return nil
	}
	size := o.offset + overflowSize
	p, err := unix.MremapPtr(unsafe.Pointer(&o.of[0]), 0, nil, uintptr(size), unix.MREMAP_MAYMOVE)
	if err != nil {
		return os.NewSyscallError("mremap", err)
	}
	countMapping(size) // A reader must map it even past the limit, and a writer has checked mappingsShort.
	o.view = unsafe.Slice((*byte)(p), size)
	return nil
}

// unmap also frees the page tables, which would outlast the pages.
func (o *overflow) unmap() {
	if o.view != nil {
		memory(o.view).unmap()
		o.view = nil
	}
}

var strictOvercommit = sync.OnceValue(limits.StrictOvercommit)

// populate gives memory to the pages that b touches. Left to a page fault, a
// refusal under strict overcommit would be a SIGBUS.
func populate(b []byte) error {
	page, start := uintptr(os.Getpagesize()), uintptr(unsafe.Pointer(&b[0]))
	switch errno := madvise(start&^(page-1), start+uintptr(len(b)), unix.MADV_POPULATE_WRITE); {
	case errno == 0, errno == unix.EINVAL && !strictOvercommit(): // before Linux 5.14
		return nil
	case errno == unix.EFAULT:
		return os.NewSyscallError("madvise", unix.ENOMEM)
	default:
		return os.NewSyscallError("madvise", errno)
	}
}

// punch makes a hole in the memfd, which frees the pages that lie wholly in b for both processes.
func punch(b []byte) error {
	page, start := uintptr(os.Getpagesize()), uintptr(unsafe.Pointer(&b[0]))
	from, to := (start+page-1)&^(page-1), (start+uintptr(len(b)))&^(page-1)
	if from >= to {
		return nil
	}
	return os.NewSyscallError("madvise", unix.Madvise(b[from-start:to-start], unix.MADV_REMOVE))
}

// madvise is for advice that takes as long as a few page faults. Like them it keeps its
// processor, or else writers that wait for the kernel's lock would each get a thread.
func madvise(from, to uintptr, advice int) unix.Errno {
	_, _, errno := unix.RawSyscall(unix.SYS_MADVISE, from, to-from, uintptr(advice))
	return errno
}
