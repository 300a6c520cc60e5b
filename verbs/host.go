package verbs

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
)

// A host says where the kernel shows its devices. Tests make their own.
type host struct {
	class string // sysfs classes
	nodes string // device nodes
}

var thisHost = host{class: "/sys/class", nodes: "/dev/infiniband"}

// The libraries report a lack of descriptors as a missing device, and they look for
// providers only once. So we check that enough are free: startDescriptors before the
// libraries start, and deviceDescriptors to tell why a device did not open.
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
	if err := checkFreeDescriptors(startDescriptors); err != nil {
		return err
	}
	libraries.Lock()
	defer libraries.Unlock()
	if libraries.loaded {
		return nil
	}
	if err := sysLoad(); err != nil {
		return blameDescriptors(fmt.Errorf("%w (%s): run `apt install libibverbs1 librdmacm1 ibverbs-providers` or `dnf install libibverbs librdmacm`", ErrNoLibrary, err.Error()))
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
	case isOutOfDescriptors(err):
		return nil, descriptorError(err)
	case err != nil && !errors.Is(err, fs.ErrNotExist):
		return nil, fmt.Errorf("%w: %s", ErrPermission, err.Error())
	case len(entries) == 0:
		return nil, fmt.Errorf("%w: load the card's driver, or add Soft-RoCE with `modprobe rdma_rxe && rdma link add rxe0 type rxe netdev INTERFACE`", ErrNoDevice)
	}
	names := make([]string, len(entries))
	for i, entry := range entries {
		names[i] = entry.Name()
	}
	return names, checkFreeDescriptors(startDescriptors)
}

// forEachDevice calls visit for each named device, with the library's handle for it or
// the reason why it cannot be used. It returns nil if any visit does, and otherwise
// the first one's error.
func (h host) forEachDevice(names []string, visit func(i int, device handle, err error) error) error {
	var handles map[string]handle
	common := checkIdentity()
	if common == nil {
		common = Load()
	}
	if common == nil {
		var free func()
		if handles, free, common = sysDevices(); common == nil {
			defer free()
		} else {
			common = blameDescriptors(fmt.Errorf("%w (%s): run `modprobe ib_uverbs`", ErrNoDevice, common.Error()))
		}
	}
	var first error
	for i, name := range names {
		err := common
		if err == nil {
			err = h.checkDevice(name, handles[name] != 0)
		}
		if err = visit(i, handles[name], err); i == 0 || err == nil {
			first = err
		}
	}
	return first
}

const identityHint = "start the program as that user instead"

// channelRefused is set once the kernel has refused a command on an event channel. That also
// shows the changes of credentials that leave the ids alone, such as one of groups.
var channelRefused atomic.Bool

var errIdentity = fmt.Errorf("%w (%w): the program has changed its user or group since it started: %s", ErrPermission, syscall.EACCES, identityHint)

// checkIdentity fails in a process that has changed its own user or group. Each
// thread then has its own credentials, and the kernel takes a descriptor's
// commands only from the one that opened it.
func checkIdentity() error {
	if channelRefused.Load() || sysIdentityChanged() {
		return errIdentity
	}
	return nil
}

var errLowPort = fmt.Errorf("%w: an RDMA port below %d needs CAP_NET_BIND_SERVICE, whatever net.ipv4.ip_unprivileged_port_start says: "+
	"grant it, as systemd's `AmbientCapabilities=` does, or use a higher port", syscall.EACCES, firstUnprivilegedPort)

const firstUnprivilegedPort = 1024

// blameLowPort explains the error of a call that binds to a port.
func blameLowPort(err error, port uint16) error {
	if errors.Is(err, syscall.EACCES) && port != 0 && port < firstUnprivilegedPort && checkIdentity() == nil {
		return errLowPort
	}
	return err
}

// checkDevice returns why a device cannot be used, or nil. It checks the device node
// first, because the library omits a device without one just as it omits a device
// without a provider.
func (h host) checkDevice(name string, hasProvider bool) error {
	interfaces, _ := filepath.Glob(filepath.Join(h.class, "infiniband_verbs", "uverbs*"))
	for _, dir := range interfaces {
		if readAttr(dir, "ibdev") != name {
			continue
		}
		if err := h.checkNode(filepath.Base(dir)); err != nil || hasProvider {
			return err
		}
		return blameDescriptors(fmt.Errorf("%w %s: run `apt install ibverbs-providers` or `dnf install libibverbs`, then restart the program", ErrNoProvider, name))
	}
	return blameDescriptors(fmt.Errorf("%w: %s has no verbs interface; unless it is being removed, run `modprobe ib_uverbs`", ErrNoDevice, name))
}

// checkNode opens a node before the libraries do, as they would wait five
// seconds for it and then lose the cause.
func (h host) checkNode(name string) error {
	path := filepath.Join(h.nodes, name)
	node, err := os.OpenFile(path, os.O_RDWR, 0)
	switch {
	case err == nil:
		return node.Close()
	case isOutOfDescriptors(err):
		return descriptorError(err)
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
	if err := h.forEachDevice(names, func(_ int, _ handle, err error) error { return err }); err != nil {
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
	if isOutOfDescriptors(err) {
		return 0, 0, descriptorError(err)
	}
	return 0, 0, blameDescriptors(fmt.Errorf("%w: open the connection manager: %s", ErrNoDevice, err.Error()))
}

// checkFreeDescriptors fails if fewer than n more files can be opened. It avoids
// package os, which may start Go's poller, and the runtime aborts if there is no
// descriptor for that.
func checkFreeDescriptors(n int) error {
	if n == 0 {
		return nil
	}
	fd, err := syscall.Open(os.DevNull, syscall.O_RDONLY|syscall.O_CLOEXEC, 0)
	if isOutOfDescriptors(err) {
		return descriptorError(err)
	}
	if err == nil {
		defer func() { _ = syscall.Close(fd) }()
	}
	return checkFreeDescriptors(n - 1)
}

func isOutOfDescriptors(err error) bool {
	return errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE)
}

func descriptorError(err error) error {
	return fmt.Errorf("too few free descriptors for RDMA (%w): close some, or raise `ulimit -n`", err)
}

// blameDescriptors returns err, unless descriptors have run out. It then reports that
// instead, as the likely cause.
func blameDescriptors(err error) error {
	if cause := checkFreeDescriptors(deviceDescriptors); cause != nil {
		return cause
	}
	return err
}

// opError adds the operation, and any advice, to the error of a library call. It
// returns nil if err is nil, and is small enough for the data path to inline that test.
func opError(op string, err error) error {
	if err == nil {
		return nil
	}
	return withAdvice(op, err)
}

func withAdvice(op string, err error) error {
	switch {
	case isOutOfDescriptors(err):
		err = descriptorError(err)
	case errors.Is(err, syscall.EACCES) && err != errLowPort && err != errIdentity:
		err = fmt.Errorf("%w: if the program has changed its user or groups, %s", err, identityHint)
	}
	return fmt.Errorf("%s: %w", op, err)
}

// pinError is opError for the calls that pin memory. On hardware, those include making
// a queue.
func pinError(op string, err error) error {
	limit, limited := sysLockLimit()
	if limited && (errors.Is(err, syscall.ENOMEM) || limit == 0 && errors.Is(err, syscall.EPERM)) {
		err = fmt.Errorf("%w: the locked-memory limit (RLIMIT_MEMLOCK) is %d KiB: raise it with `ulimit -l unlimited`, systemd's `LimitMEMLOCK=infinity` or docker's `--ulimit memlock=-1`", syscall.ENOMEM, limit>>10)
	}
	return opError(op, err)
}
