package faults

import (
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
)

// inCgroup has a process join g before its program starts.
func inCgroup(g testkit.Cgroup) agent.Option {
	return func(_ *testing.T, cmd *exec.Cmd) {
		cmd.Args = g.Command(cmd.Args)
		cmd.Path = cmd.Args[0]
	}
}

func inNewCgroup(t *testing.T, cmd *exec.Cmd) { inCgroup(testkit.MemoryCgroup(t))(t, cmd) }

func peakMemory(t *testing.T, g testkit.Cgroup) int {
	return number(t, g.File("memory.max_usage_in_bytes", "memory.peak"), "")
}

func oomKills(t *testing.T, g testkit.Cgroup) int {
	return number(t, g.File("memory.oom_control", "memory.events"), "oom_kill")
}

// kernelMemory returns the bytes of page tables, sockets and the like, including
// the data that is queued in Unix sockets.
func kernelMemory(t *testing.T, g testkit.Cgroup) int {
	if g.V1 {
		return number(t, g.Dir+"/memory.kmem.usage_in_bytes", "")
	}
	return number(t, g.Dir+"/memory.stat", "kernel")
}

// tcpMemory returns the part of the usage that is queued in TCP sockets. Version 1
// does not count that as usage.
func tcpMemory(t *testing.T, g testkit.Cgroup) int {
	if g.V1 {
		return 0
	}
	return number(t, g.Dir+"/memory.stat", "sock")
}

// number returns the number that follows a label in a file. With no label it
// returns the first number.
func number(t *testing.T, file, label string) int {
	t.Helper()
	text, err := os.ReadFile(file)
	require.NoError(t, err)
	words := strings.Fields(string(text))
	n, err := strconv.Atoi(words[slices.Index(words, label)+1])
	require.NoError(t, err, "%q in %s", label, file)
	return n
}
