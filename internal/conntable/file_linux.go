package conntable

import (
	"errors"

	"golang.org/x/sys/unix"
)

// growth is the least by which the file grows.
const growth = 16 << 10

// A file is the table's memfd. Its one mapping has room for all the rows that it may ever have, so
// that a row never moves. Only the pages within the file take memory.
type file struct {
	fd, size int
	mapping  []byte
}

func newFile() (*file, error) {
	const flags = unix.MFD_CLOEXEC | unix.MFD_ALLOW_SEALING
	fd, err := unix.MemfdCreate(FileName, flags|unix.MFD_NOEXEC_SEAL)
	if errors.Is(err, unix.EINVAL) { // before Linux 6.3
		fd, err = unix.MemfdCreate(FileName, flags)
	}
	if err != nil {
		return nil, err
	}
	f := &file{fd: fd}
	if f.mapping, err = unix.Mmap(fd, 0, mappingSize(), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED); err != nil {
		_ = unix.Close(fd)
		return nil, err
	}
	if err = f.seal(); err == nil {
		err = f.ensure(HeaderSize)
	}
	if err != nil {
		f.close()
		return nil, err
	}
	return f, nil
}

// mappingSize leaves a process whose address space is limited nearly all of it.
func mappingSize() int {
	limit := unix.Rlimit{Cur: unix.RLIM_INFINITY}
	_ = unix.Getrlimit(unix.RLIMIT_AS, &limit)
	return HeaderSize + RowSize*int(min(limit.Cur/256/RowSize+1, MaxRows))
}

// seal keeps whoever opens the file from truncating it, which would crash us, and from writing to it.
func (f *file) seal() error {
	const seals = unix.F_SEAL_SHRINK | unix.F_SEAL_SEAL
	_, err := unix.FcntlInt(uintptr(f.fd), unix.F_ADD_SEALS, seals|unix.F_SEAL_FUTURE_WRITE)
	if errors.Is(err, unix.EINVAL) { // before Linux 5.1
		_, err = unix.FcntlInt(uintptr(f.fd), unix.F_ADD_SEALS, seals)
	}
	return err
}

// ensure makes the file at least so long. It gives the new pages memory at once: left to a page fault,
// a refusal under strict overcommit would be a SIGBUS.
func (f *file) ensure(size int) (err error) {
	if size <= f.size {
		return nil
	}
	size = min(f.size+max(f.size/8/growth, 1)*growth, len(f.mapping))
	for err = unix.EINTR; err == unix.EINTR; {
		err = unix.Fallocate(f.fd, 0, int64(f.size), int64(size-f.size))
	}
	if err == nil {
		f.size = size
	}
	return err
}

func (f *file) close() {
	_ = unix.Munmap(f.mapping)
	_ = unix.Close(f.fd)
}

// isConnected reports whether fd is a socket between the two ports. The descriptor may be anything by now.
func isConnected(fd int, local, remote uint16) bool {
	return portOf(unix.Getsockname(fd)) == int(local) && portOf(unix.Getpeername(fd)) == int(remote)
}

func portOf(a unix.Sockaddr, _ error) int {
	switch a := a.(type) {
	case *unix.SockaddrInet4:
		return a.Port
	case *unix.SockaddrInet6:
		return a.Port
	}
	return -1
}
