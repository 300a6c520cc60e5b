package verbs

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"syscall"
)

// A host says where the kernel shows its devices. Tests make their own.
type host struct {
	class string // sysfs classes
	nodes string // device nodes
}

var thisHost = host{class: "/sys/class", nodes: "/dev/infiniband"}

// The libraries report a want of descriptors as a missing device, and look for
// providers only once. These many must be free for them.
const (
	startDescriptors  = 8
	deviceDescriptors = 3
)

var libraries struct {
	sync.Mutex
	loaded bool
}

// Load loads the RDMA libraries, without touching any device. Other calls do so
// when they need to; this one tells whether the build and the libraries are in
// order on a host that has no device. A failure is not remembered.
func Load() error {
	if !built {
		return fmt.Errorf("%w: build for Linux with a C compiler and CGO_ENABLED=1", ErrNotBuilt)
	}
	if err := spareDescriptors(startDescriptors); err != nil {
		return err
	}
	libraries.Lock()
	defer libraries.Unlock()
	if libraries.loaded {
		return nil
	}
	if err := sysLoad(); err != nil {
		return orShortage(fmt.Errorf("%w (%s): run `apt install libibverbs1 librdmacm1 ibverbs-providers` or `dnf install libibverbs librdmacm`", ErrNoLibrary, err.Error()))
	}
	libraries.loaded = true
	return nil
}

// deviceNames lists the kernel's devices, at least one, without the libraries.
func (h host) deviceNames() ([]string, error) {
	if !built {
		return nil, Load()
	}
	entries, err := os.ReadDir(filepath.Join(h.class, "infiniband"))
	switch {
	case isShortage(err):
		return nil, shortage(err)
	case err != nil && !errors.Is(err, fs.ErrNotExist):
		return nil, fmt.Errorf("%w: %s", ErrPermission, err.Error())
	case len(entries) == 0:
		return nil, fmt.Errorf("%w: load the card's driver, or add Soft-RoCE with `modprobe rdma_rxe && rdma link add rxe0 type rxe netdev INTERFACE`", ErrNoDevice)
	}
	names := make([]string, len(entries))
	for i, entry := range entries {
		names[i] = entry.Name()
	}
	return names, spareDescriptors(startDescriptors)
}

// survey calls visit for each named device, with the library's handle for it or
// the reason why it is of no use. Unless some visit succeeds, it returns the
// first one's error.
func (h host) survey(names []string, visit func(i int, device handle, err error) error) error {
	var driven map[string]handle
	common := checkIdentity()
	if common == nil {
		common = Load()
	}
	if common == nil {
		var free func()
		if driven, free, common = sysDevices(); common == nil {
			defer free()
		} else {
			common = orShortage(fmt.Errorf("%w (%s): run `modprobe ib_uverbs`", ErrNoDevice, common.Error()))
		}
	}
	var first error
	for i, name := range names {
		err := common
		if err == nil {
			err = h.checkDevice(name, driven[name] != 0)
		}
		if err = visit(i, driven[name], err); i == 0 || err == nil {
			first = err
		}
	}
	return first
}

const identityHint = "start the program as that user instead"

// checkIdentity fails in a process that has changed its own user or group. Each
// thread then has its own credentials, and the kernel takes a descriptor's
// commands only from the one that opened it.
func checkIdentity() error {
	if sysIdentityChanged() {
		return fmt.Errorf("%w: the program has changed its user or group since it started: %s", ErrPermission, identityHint)
	}
	return nil
}

// checkDevice looks at the node first: the library omits a device without one,
// just as if it had no provider.
func (h host) checkDevice(name string, driven bool) error {
	interfaces, _ := filepath.Glob(filepath.Join(h.class, "infiniband_verbs", "uverbs*"))
	for _, dir := range interfaces {
		if readAttr(dir, "ibdev") != name {
			continue
		}
		if err := h.checkNode(filepath.Base(dir)); err != nil || driven {
			return err
		}
		return orShortage(fmt.Errorf("%w %s: run `apt install ibverbs-providers` or `dnf install libibverbs`, then restart the program", ErrNoProvider, name))
	}
	return orShortage(fmt.Errorf("%w: %s has no verbs interface; unless it is being removed, run `modprobe ib_uverbs`", ErrNoDevice, name))
}

// checkNode opens a node before the libraries do, as they would wait five
// seconds for it and then lose the cause.
func (h host) checkNode(name string) error {
	path := filepath.Join(h.nodes, name)
	node, err := os.OpenFile(path, os.O_RDWR, 0)
	switch {
	case err == nil:
		return node.Close()
	case isShortage(err):
		return shortage(err)
	case errors.Is(err, fs.ErrNotExist):
		return fmt.Errorf("%w: %s is missing: run `modprobe -a ib_uverbs rdma_ucm`, or give the container `--device %s`", ErrPermission, path, h.nodes)
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("%w (%s): run `chmod a+rw %s/*`, or give the container `--device %[3]s`", ErrPermission, err.Error(), h.nodes)
	}
	return fmt.Errorf("%w: %s", ErrNoDevice, err.Error())
}

// openManager makes an event channel on a host that has a usable device.
func (h host) openManager() (manager handle, fd int, err error) {
	names, err := h.deviceNames()
	if err != nil {
		return 0, 0, err
	}
	if err := h.survey(names, func(_ int, _ handle, err error) error { return err }); err != nil {
		return 0, 0, err
	}
	// While the kernel module is not loaded, the library may yet have it loaded.
	if _, err := os.Stat(filepath.Join(h.class, "misc", "rdma_cm")); err == nil {
		if err := h.checkNode("rdma_cm"); err != nil {
			return 0, 0, err
		}
	}
	if manager, fd, err = sysCreateManager(); err == nil {
		return manager, fd, nil
	}
	if cause := h.checkNode("rdma_cm"); cause != nil {
		return 0, 0, cause
	}
	if isShortage(err) {
		return 0, 0, shortage(err)
	}
	return 0, 0, orShortage(fmt.Errorf("%w: open the connection manager: %s", ErrNoDevice, err.Error()))
}

// spareDescriptors fails if fewer than n more files can be opened. It goes round
// package os, which may start Go's poller, and that is fatal with none to spare.
func spareDescriptors(n int) error {
	if n == 0 {
		return nil
	}
	fd, err := syscall.Open(os.DevNull, syscall.O_RDONLY|syscall.O_CLOEXEC, 0)
	if isShortage(err) {
		return shortage(err)
	}
	if err == nil {
		defer func() { _ = syscall.Close(fd) }()
	}
	return spareDescriptors(n - 1)
}

func isShortage(err error) bool {
	return errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE)
}

func shortage(err error) error {
	return fmt.Errorf("too few free descriptors for RDMA (%w): close some, or raise `ulimit -n`", err)
}

// orShortage returns err, unless a want of descriptors would explain it.
func orShortage(err error) error {
	if cause := spareDescriptors(deviceDescriptors); cause != nil {
		return cause
	}
	return err
}

// failed describes the error of a library call, if there is one.
func failed(op string, err error) error {
	switch {
	case err == nil:
		return nil
	case isShortage(err):
		err = shortage(err)
	case errors.Is(err, syscall.EACCES):
		err = fmt.Errorf("%w: if the program has changed its user or groups, %s", err, identityHint)
	}
	return fmt.Errorf("%s: %w", op, err)
}

// failedToPin is failed for the calls that pin memory, as making a queue does on
// a card.
func failedToPin(op string, err error) error {
	limit, limited := sysLockLimit()
	if limited && (errors.Is(err, syscall.ENOMEM) || limit == 0 && errors.Is(err, syscall.EPERM)) {
		err = fmt.Errorf("%w: the locked-memory limit (RLIMIT_MEMLOCK) is %d KiB: raise it with `ulimit -l unlimited`, systemd's `LimitMEMLOCK=infinity` or docker's `--ulimit memlock=-1`", syscall.ENOMEM, limit>>10)
	}
	return failed(op, err)
}
