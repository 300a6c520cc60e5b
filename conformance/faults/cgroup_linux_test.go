package faults

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

const cgroupRoot = "/sys/fs/cgroup"

// A cgroup is a group of the memory controller's, of either version.
type cgroup struct {
	t      *testing.T
	folder string
	v1     bool
}

// ownCgroup returns the group that this process is in.
func ownCgroup(t *testing.T) cgroup {
	t.Helper()
	groups, err := os.ReadFile("/proc/self/cgroup")
	need(t, "cgroups", err)
	g := cgroup{t: t, folder: cgroupRoot}
	for line := range strings.Lines(string(groups)) {
		switch fields := strings.SplitN(strings.TrimSpace(line), ":", 3); fields[1] {
		case "memory":
			return cgroup{t, filepath.Join(cgroupRoot, "memory", fields[2]), true}
		case "":
			g.folder = filepath.Join(cgroupRoot, fields[2])
		}
	}
	return g
}

// newCgroup makes a group that lasts until the test ends.
func newCgroup(t *testing.T) cgroup {
	t.Helper()
	if inGuest {
		if err := unix.Mount("cgroup2", cgroupRoot, "cgroup2", 0, ""); err != unix.EBUSY {
			need(t, "cgroups", err)
		}
		need(t, "a memory controller", os.WriteFile(cgroupRoot+"/cgroup.subtree_control", []byte("+memory"), 0))
	}
	g := ownCgroup(t)
	// In version 2, a group that has processes can't hand memory out to children.
	for !g.v1 && g.folder != cgroupRoot {
		if controllers, _ := os.ReadFile(g.folder + "/cgroup.subtree_control"); slices.Contains(strings.Fields(string(controllers)), "memory") {
			break
		}
		g.folder = filepath.Dir(g.folder)
	}
	var err error
	g.folder, err = os.MkdirTemp(g.folder, "sdpnet-test-")
	need(t, "the right to make a cgroup", err)
	t.Cleanup(func() { eventually(t, func() error { return os.Remove(g.folder) }) })
	_, err = os.Stat(g.file("memory.limit_in_bytes", "memory.max"))
	need(t, "a memory controller", err)
	return g
}

// enter has cmd in the group before its program starts.
func (g cgroup) enter(_ *testing.T, cmd *exec.Cmd) {
	cmd.Args = append([]string{"sh", "-c", `echo $$ >"$0" && exec "$@"`, g.folder + "/cgroup.procs", cmd.Path}, cmd.Args[1:]...)
	cmd.Path = "/bin/sh"
}

func inNewCgroup(t *testing.T, cmd *exec.Cmd) { newCgroup(t).enter(t, cmd) }

func (g cgroup) file(v1, v2 string) string {
	if g.v1 {
		return filepath.Join(g.folder, v1)
	}
	return filepath.Join(g.folder, v2)
}

// limit allows no swapping either, where the kernel accounts for it.
func (g cgroup) limit(bytes int) {
	text, swap := strconv.Itoa(bytes), "0"
	if g.v1 {
		swap = text
	}
	require.NoError(g.t, os.WriteFile(g.file("memory.limit_in_bytes", "memory.max"), []byte(text), 0))
	name := g.file("memory.memsw.limit_in_bytes", "memory.swap.max")
	if _, err := os.Stat(name); !errors.Is(err, os.ErrNotExist) {
		require.NoError(g.t, os.WriteFile(name, []byte(swap), 0))
	}
}

func (g cgroup) peak() int {
	return number(g.t, g.file("memory.max_usage_in_bytes", "memory.peak"), "")
}

func (g cgroup) kills() int {
	return number(g.t, g.file("memory.oom_control", "memory.events"), "oom_kill")
}

// kernel returns the bytes of page tables, sockets and the like, and of what
// waits in Unix sockets.
func (g cgroup) kernel() int {
	if g.v1 {
		return number(g.t, g.folder+"/memory.kmem.usage_in_bytes", "")
	}
	return number(g.t, g.folder+"/memory.stat", "kernel")
}

// tcpBuffers returns the part of the usage that waits in TCP sockets. Version 1
// leaves that out.
func (g cgroup) tcpBuffers() int {
	if g.v1 {
		return 0
	}
	return number(g.t, g.folder+"/memory.stat", "sock")
}

// number returns the number that follows a label in a file, or with no label
// the first.
func number(t *testing.T, file, label string) int {
	t.Helper()
	text, err := os.ReadFile(file)
	require.NoError(t, err)
	words := strings.Fields(string(text))
	n, err := strconv.Atoi(words[slices.Index(words, label)+1])
	require.NoError(t, err, "%q in %s", label, file)
	return n
}
