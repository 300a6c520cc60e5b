package inspect

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/conntable"
	"github.com/sdpnet/sdpnet/internal/settings"
)

// tableLink is what /proc shows for a table's descriptor.
const tableLink = "/memfd:" + conntable.FileName + " (deleted)"

// A table is a process's open table, and what it showed when it was read.
type table struct {
	Process
	file      *os.File
	namespace *os.File // the process's network namespace
	network   uint64   // its inode
}

func (t *table) close() {
	_ = t.file.Close()
	_ = t.namespace.Close()
}

// openTable finds a process's table and reads it. The kernel decides who may.
func (b *rowBudget) openTable(pid int) (_ *table, err error) {
	dir := "/proc/" + strconv.Itoa(pid)
	descriptors, err := os.Open(dir + "/fd")
	if err != nil {
		return nil, err
	}
	defer descriptors.Close()
	t := &table{}
	defer func() {
		if err != nil {
			t.close()
		}
	}()
	if t.file, err = findTable(descriptors); err != nil {
		return nil, err
	}
	if err := t.read(dir, b); err != nil {
		return nil, err
	}
	if t.namespace, err = os.Open(dir + "/ns/net"); err != nil {
		return nil, err
	}
	var stat unix.Stat_t
	if err := unix.Fstat(int(t.namespace.Fd()), &stat); err != nil {
		return nil, err
	}
	t.network = stat.Ino
	for i := range t.Conns {
		if o := &t.Conns[i].origin; o.transport == settings.TCP {
			link, _ := readLink(descriptors, strconv.Itoa(o.fd))
			if inode, ok := strings.CutPrefix(link, "socket:["); ok {
				o.inode, _ = strconv.ParseUint(strings.TrimSuffix(inode, "]"), 10, 64)
			}
		}
	}
	return t, nil
}

func readLink(dir *os.File, name string) (string, error) {
	var target [2 * len(tableLink)]byte // A longer one is of no interest.
	n, err := unix.Readlinkat(int(dir.Fd()), name, target[:])
	return string(target[:max(n, 0)]), err
}

// findTable stops at the first, which is usually among the lowest of thousands of descriptors.
func findTable(descriptors *os.File) (*os.File, error) {
	for {
		names, err := descriptors.Readdirnames(batch)
		if errors.Is(err, io.EOF) {
			return nil, ErrNoTable
		} else if err != nil {
			return nil, err
		}
		for _, name := range names {
			link, err := readLink(descriptors, name)
			if errors.Is(err, fs.ErrPermission) {
				return nil, err
			}
			if link != tableLink {
				continue
			}
			if file, err := openMemfd(descriptors, name); !errors.Is(err, fs.ErrNotExist) {
				return file, err
			}
		}
	}
}

// openMemfd opens a descriptor of another process, if it is a memfd. By now it may be a pipe, a device, or a
// file that the process serves itself, and to open or even stat one of those could hang or have effects.
func openMemfd(descriptors *os.File, name string) (*os.File, error) {
	handle, err := unix.Openat(int(descriptors.Fd()), name, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	defer unix.Close(handle)
	want, err := memfdDevice()
	if err != nil {
		return nil, fmt.Errorf("making a memfd to compare its table with: %s", err.Error()) // It is no refusal of that process's.
	}
	path := "/proc/self/fd/" + strconv.Itoa(handle)
	if link, _ := os.Readlink(path); link != tableLink {
		return nil, fs.ErrNotExist
	}
	if device, err := deviceOf(handle); err != nil || device != want {
		return nil, cmp.Or(err, fs.ErrNotExist)
	}
	return os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0) // A lease would hold up a blocking open.
}

// deviceOf names a file's file system, without asking that.
func deviceOf(fd int) (uint64, error) {
	var stat unix.Statx_t
	err := unix.Statx(fd, "", unix.AT_EMPTY_PATH|unix.AT_STATX_DONT_SYNC, 0, &stat)
	return unix.Mkdev(stat.Dev_major, stat.Dev_minor), err
}

// memfdDevice returns the file system that all ordinary memfds are on, and that nobody can mount.
var memfdDevice = sync.OnceValues(func() (uint64, error) {
	fd, err := unix.MemfdCreate("sdpctl", unix.MFD_CLOEXEC|unix.MFD_NOEXEC_SEAL)
	if errors.Is(err, unix.EINVAL) { // before Linux 6.3
		fd, err = unix.MemfdCreate("sdpctl", unix.MFD_CLOEXEC)
	}
	if err != nil {
		return 0, err
	}
	defer unix.Close(fd)
	return deviceOf(fd)
})

// read parses the table, once it has checked that it is the process's own and that the budget has room for it.
func (t *table) read(dir string, budget *rowBudget) error {
	header, err := readHeader(t.file)
	if err != nil {
		return err
	}
	text, err := os.ReadFile(dir + "/status")
	if err != nil {
		return err
	}
	// The process chooses its name, but the kernel escapes a line break in it.
	field := func(name string) string {
		_, rest, _ := strings.Cut("\n"+string(text), "\n"+name+":\t")
		value, _, _ := strings.Cut(rest, "\n")
		return value
	}
	ids := cmp.Or(field("NStgid"), field("Tgid"))
	if own := ids[strings.LastIndexByte(ids, '\t')+1:]; own != strconv.Itoa(int(header.PID)) {
		return ErrNoTable
	}
	info, err := t.file.Stat()
	if err != nil {
		return err
	}
	user, _, _ := strings.Cut(field("Uid"), "\t")
	if err := budget.take(user, info.Size()); err != nil {
		return err
	}
	if t.Process, err = Parse(io.NewSectionReader(t.file, 0, info.Size())); err != nil {
		return err
	}
	t.Command = conntable.Text([]byte(field("Name")))
	kib, _ := strconv.ParseUint(strings.Trim(field("VmPin"), " kB"), 10, 64) // A sandbox may not say.
	t.PinnedBytes = kib << 10
	t.PID, err = strconv.Atoi(field("Tgid"))
	return err
}
