package testkit

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
)

const (
	cgroupRoot = "/sys/fs/cgroup"

	// quotaPeriod is the default of Linux, and of container runtimes.
	quotaPeriod = 100 * time.Millisecond
)

// ErrNoCgroup is wrapped by the errors which mean that this host, or this user,
// cannot have the cgroup that was asked for.
var ErrNoCgroup = errors.New("no such cgroup can be had here")

// A Cgroup is a control group of either version. The zero value stands for none:
// its Command changes nothing, and its Remove does nothing.
type Cgroup struct {
	Dir string // its folder in the cgroup file system
	V1  bool
}

// NewCPUCgroup makes a cgroup whose processes may use the time of so many
// processors between them. The caller must remove it.
func NewCPUCgroup(cpus float64) (Cgroup, error) {
	h, err := ownHierarchy()
	if err != nil {
		return Cgroup{}, err
	}
	return h.createWithQuota(cpus)
}

// NewMemoryCgroup makes a cgroup that accounts for memory, and has no limit until
// LimitMemory is called. The caller must remove it.
func NewMemoryCgroup() (Cgroup, error) {
	h, err := ownHierarchy()
	if err != nil {
		return Cgroup{}, err
	}
	return h.create("memory")
}

// OwnMemoryCgroup returns the cgroup that accounts for this process's memory.
func OwnMemoryCgroup() (Cgroup, error) {
	h, err := ownHierarchy()
	return h.own("memory"), err
}

// Command returns a command line that joins the cgroup and then executes args,
// so that the program is confined before its runtime looks for limits.
func (g Cgroup) Command(args []string) []string {
	if g.Dir == "" {
		return args
	}
	return append([]string{"/bin/sh", "-c", `echo $$ >"$0/cgroup.procs" && exec "$@"`, g.Dir}, args...)
}

// Remove removes the cgroup, which fails while it has processes.
func (g Cgroup) Remove() error {
	if g.Dir == "" {
		return nil
	}
	return os.Remove(g.Dir)
}

// File returns the path of a control file, given its name in each version.
func (g Cgroup) File(v1, v2 string) string {
	if g.V1 {
		return filepath.Join(g.Dir, v1)
	}
	return filepath.Join(g.Dir, v2)
}

// LimitMemory sets the memory limit. Where the kernel accounts for swap, it
// forbids swapping too.
func (g Cgroup) LimitMemory(bytes int) error {
	limit, swapLimit := strconv.Itoa(bytes), "0"
	if g.V1 {
		swapLimit = limit // Version 1 limits the sum of memory and swap.
	}
	if err := os.WriteFile(g.File("memory.limit_in_bytes", "memory.max"), []byte(limit), 0o666); err != nil {
		return err
	}
	swap := g.File("memory.memsw.limit_in_bytes", "memory.swap.max")
	if _, err := os.Stat(swap); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return os.WriteFile(swap, []byte(swapLimit), 0o666)
}

func (g Cgroup) limitCPU(cpus float64) error {
	set := func(name, value string) error { return os.WriteFile(filepath.Join(g.Dir, name), []byte(value), 0o666) }
	period := strconv.FormatInt(quotaPeriod.Microseconds(), 10)
	quota := fmt.Sprintf("%.0f", cpus*float64(quotaPeriod.Microseconds()))
	if g.V1 {
		return errors.Join(set("cpu.cfs_period_us", period), set("cpu.cfs_quota_us", quota))
	}
	return set("cpu.max", quota+" "+period)
}

// delegates reports whether the children of a version 2 cgroup get a controller.
func (g Cgroup) delegates(controller string) bool {
	enabled, _ := os.ReadFile(filepath.Join(g.Dir, "cgroup.subtree_control")) // An unreadable file enables nothing.
	return slices.Contains(strings.Fields(string(enabled)), controller)
}

// A hierarchy is the cgroup file system as one process sees it.
type hierarchy struct {
	root       string
	membership string // the text of /proc/self/cgroup
}

func ownHierarchy() (hierarchy, error) {
	membership, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return hierarchy{}, errors.Join(ErrNoCgroup, err)
	}
	return hierarchy{cgroupRoot, string(membership)}, nil
}

// own returns the process's cgroup for a controller.
func (h hierarchy) own(controller string) Cgroup {
	unified := Cgroup{Dir: h.root}
	for line := range strings.Lines(h.membership) {
		_, rest, _ := strings.Cut(strings.TrimSpace(line), ":")
		controllers, path, _ := strings.Cut(rest, ":")
		if slices.Contains(strings.Split(controllers, ","), controller) {
			return Cgroup{Dir: filepath.Join(h.root, controller, path), V1: true}
		}
		if controllers == "" {
			unified.Dir = filepath.Join(h.root, path)
		}
	}
	return unified
}

// create makes a cgroup that has a controller. In version 1 it is a child of the
// process's own. In version 2 a cgroup that has processes can seldom delegate a
// controller, so it is a child of the nearest ancestor that does.
func (h hierarchy) create(controller string) (Cgroup, error) {
	parent := h.own(controller)
	for !parent.V1 && !parent.delegates(controller) {
		if len(parent.Dir) <= len(h.root) {
			return Cgroup{}, fmt.Errorf("%w: the %s controller is not enabled", ErrNoCgroup, controller)
		}
		parent.Dir = filepath.Dir(parent.Dir)
	}
	dir, err := os.MkdirTemp(parent.Dir, "sdpnet-test-")
	if errors.Is(err, fs.ErrPermission) || errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.EROFS) {
		err = errors.Join(ErrNoCgroup, err)
	}
	return Cgroup{Dir: dir, V1: parent.V1}, err
}

func (h hierarchy) createWithQuota(cpus float64) (Cgroup, error) {
	g, err := h.create("cpu")
	if err != nil {
		return Cgroup{}, err
	}
	if err := g.limitCPU(cpus); err != nil {
		// The kernel may lack bandwidth control, or the parent may have a smaller quota.
		return Cgroup{}, errors.Join(ErrNoCgroup, err, g.Remove())
	}
	return g, nil
}
