package main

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
	cgroupRoot  = "/sys/fs/cgroup"
	quotaPeriod = 100 * time.Millisecond // the default of Linux, and of container runtimes
)

// A cgroup is the folder of one that this program made. The empty one is no cgroup.
type cgroup string

// newCgroup makes one whose processes may use so many processors' time between them.
func newCgroup(cpus float64) (cgroup, error) {
	membership, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return "", errors.Join(errUnavailable, err)
	}
	return newCgroupIn(cgroupRoot, string(membership), cpus)
}

func newCgroupIn(root, membership string, cpus float64) (cgroup, error) {
	parent, v2, err := quotaParent(root, membership)
	if err != nil {
		return "", err
	}
	folder, err := os.MkdirTemp(parent, "sdpnet-bench")
	if errors.Is(err, fs.ErrPermission) || errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.EROFS) {
		return "", errors.Join(errUnavailable, err)
	} else if err != nil {
		return "", err
	}
	set := func(name, value string) error { return os.WriteFile(filepath.Join(folder, name), []byte(value), 0o666) }
	period := strconv.FormatInt(quotaPeriod.Microseconds(), 10)
	quota := fmt.Sprintf("%.0f", cpus*float64(quotaPeriod.Microseconds()))
	if v2 {
		err = set("cpu.max", quota+" "+period)
	} else {
		err = errors.Join(set("cpu.cfs_period_us", period), set("cpu.cfs_quota_us", quota))
	}
	if err != nil {
		// The kernel may lack bandwidth control, or the parent may have a smaller quota.
		return "", errors.Join(errUnavailable, err, cgroup(folder).remove())
	}
	return cgroup(folder), nil
}

// quotaParent finds where a cgroup can have a quota, given /proc/self/cgroup. In
// version 1 that is under our own. In version 2 it is under the nearest that
// passes the controller down, which one that has processes seldom may.
func quotaParent(root, membership string) (folder string, v2 bool, err error) {
	own := "/"
	for line := range strings.Lines(membership) {
		_, rest, _ := strings.Cut(strings.TrimSpace(line), ":")
		controllers, path, _ := strings.Cut(rest, ":")
		if slices.Contains(strings.Split(controllers, ","), "cpu") {
			return filepath.Join(root, "cpu", path), false, nil
		}
		if controllers == "" {
			own = path
		}
	}
	for ; ; own = filepath.Dir(own) {
		passed, _ := os.ReadFile(filepath.Join(root, own, "cgroup.subtree_control")) // what can't be read passes nothing
		if slices.Contains(strings.Fields(string(passed)), "cpu") {
			return filepath.Join(root, own), true, nil
		}
		if own == filepath.Dir(own) {
			return "", false, fmt.Errorf("the cpu controller is %w", errUnavailable)
		}
	}
}

// enclose returns a command that is in the cgroup before Go's runtime looks for a quota.
func (c cgroup) enclose(args []string) []string {
	if c == "" {
		return args
	}
	return append([]string{"/bin/sh", "-c", `echo $$ >"$0/cgroup.procs" && exec "$@"`, string(c)}, args...)
}

func (c cgroup) remove() error {
	if c == "" {
		return nil
	}
	return os.Remove(string(c))
}
