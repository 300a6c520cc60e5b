package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/verbs"
)

func needGuest(t *testing.T) {
	t.Helper()
	if !testkit.InGuest() {
		t.Skip("needs a guest: go test -exec conformance/guest/run")
	}
}

func sh(t *testing.T, script string) {
	t.Helper()
	out, err := exec.Command("sh", "-ec", script).CombinedOutput()
	require.NoError(t, err, "%s: %s", script, out)
}

// change alters the guest until the test ends.
func change(t *testing.T, do, undo string) {
	t.Helper()
	sh(t, do)
	t.Cleanup(func() { sh(t, undo) })
}

// hide moves the one file that matches a pattern away, until the test ends.
func hide(t *testing.T, pattern string) {
	t.Helper()
	found, _ := filepath.Glob(pattern)
	require.Len(t, found, 1)
	away := filepath.Join(t.TempDir(), "hidden")
	change(t, "mv "+found[0]+" "+away, "mv "+away+" "+found[0])
}

func (r doctorReport) named(t *testing.T, name string) check {
	t.Helper()
	i := slices.IndexFunc(r.Checks, func(c check) bool { return c.Name == name })
	require.GreaterOrEqual(t, i, 0, name)
	return r.Checks[i]
}

// assertCause checks that a run of doctor --json blames one check alone, and returns it.
func assertCause(t *testing.T, got outcome, name, detail, fix string) check {
	t.Helper()
	assert.Equal(t, exitFailed, got.status, got)
	r := decode[doctorReport](t, got.stdout)
	assert.False(t, r.OK)
	for _, c := range r.Checks {
		assert.Equal(t, c.Name == name, c.Status == statusFail, "%+v", c)
	}
	c := r.named(t, name)
	assert.Contains(t, c.Detail, detail)
	assert.Contains(t, strings.Join(c.Fix, "\n"), fix)
	return c
}

func runDoctor(t *testing.T, wrapper ...string) outcome {
	t.Helper()
	return complete(t, program(t, wrapper, "doctor", "--json"))
}

func assertHealthy(t *testing.T, wrapper ...string) doctorReport {
	t.Helper()
	got := runDoctor(t, wrapper...)
	assert.Equal(t, exitOK, got.status, got)
	r := decode[doctorReport](t, got.stdout)
	assert.True(t, r.OK)
	assert.Contains(t, r.named(t, "connection").Detail, "echoed 256 KiB over rdma")
	return r
}

// applyFix runs the commands that doctor gave. The guest's user is root already.
func applyFix(t *testing.T, c check) {
	t.Helper()
	sh(t, strings.NewReplacer("sudo modprobe", "# built in:", "sudo ", "", "ADDRESS/PREFIX", "198.51.100.1/24").Replace(strings.Join(c.Fix, "\n")))
}

func TestDoctorWithoutCgo(t *testing.T) {
	if testkit.InGuest() || runtime.GOOS != "linux" {
		t.Skip("compiles for Linux, which a guest is too slow for")
	}
	binary := filepath.Join(t.TempDir(), "sdpctl")
	build := exec.CommandContext(t.Context(), "go", "build", "-buildvcs=false", "-o", binary, ".")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	built := complete(t, build)
	require.Zero(t, built.status, built.stderr)
	assertCause(t, complete(t, exec.Command(binary, "doctor", "--json")), "build", "without cgo", "CGO_ENABLED=1")
}

func TestDoctorPassesOnADevice(t *testing.T) {
	rdmaAddr(t)
	got := sdpctl(t, "doctor")
	assert.Equal(t, exitOK, got.status)
	assert.Regexp(t, `(?s)\n(ok|warn) +connection .*\nRDMA works.\n$`, got.stdout)
}

func TestDoctorInAGuest(t *testing.T) {
	needGuest(t)
	t.Run("unprivileged", func(t *testing.T) {
		c := assertHealthy(t, "unprivileged").named(t, "memlock")
		assert.Equal(t, statusWarn, c.Status)
		assert.Contains(t, c.Detail, "limit is 8 MiB (hard limit: 8 MiB), and the budget for buffers is 6 MiB")
	})
	t.Run("no libraries", func(t *testing.T) {
		hide(t, "/usr/lib/*/librdmacm.so.1")
		assertCause(t, runDoctor(t), "libraries", "librdmacm.so.1", "apt install libibverbs1 librdmacm1")
	})
	t.Run("no provider", func(t *testing.T) {
		hide(t, "/usr/lib/*/libibverbs/librxe-*.so")
		assertCause(t, runDoctor(t), "provider", "no provider library drives the RDMA device rxe0", "apt install ibverbs-providers")
	})
	for _, node := range []string{"uverbs0", "rdma_cm"} {
		t.Run("no permission for "+node, func(t *testing.T) {
			change(t, "chmod 600 "+nodes+"/"+node, "chmod 666 "+nodes+"/"+node)
			applyFix(t, assertCause(t, runDoctor(t, "unprivileged"), "permissions", node+": permission denied", "chmod"))
			assertHealthy(t, "unprivileged")
		})
	}
	t.Run("no nodes", func(t *testing.T) {
		change(t, "mount -t tmpfs none "+nodes, "umount "+nodes)
		assertCause(t, runDoctor(t), "permissions", "uverbs0 is missing", "--device /dev/infiniband")
	})
	t.Run("little locked memory", func(t *testing.T) {
		assertCause(t, runDoctor(t, "unprivileged", "--memlock", "64K"), "memlock", "limit is 64 KiB", "LimitMEMLOCK=infinity")
		got := complete(t, program(t, []string{"unprivileged", "--memlock", "16K"}, "doctor"))
		assert.Equal(t, exitFailed, got.status)
		assert.Contains(t, got.stdout, "\nRDMA has memory for only about 1 idle connection, and the rest get TCP. Mend: memlock.\n")
	})
	t.Run("a budget beyond the limit", func(t *testing.T) {
		t.Setenv("SDP_MAX_PINNED", "64M")
		assertCause(t, runDoctor(t, "unprivileged", "--memlock", "16K"), "memlock", "whatever SDP_MAX_PINNED allows", "prlimit")
		assertCheck(t, assertHealthy(t, "prlimit", "--memlock=16384").named(t, "memlock"), statusOK, "CAP_IPC_LOCK lifts", "")
	})
	t.Run("a container's network", func(t *testing.T) {
		assertCause(t, runDoctor(t, "unshare", "--net"), "address", "no interface in this network namespace", "--network host")
	})
	t.Run("settings", func(t *testing.T) {
		assertCause(t, runDoctor(t, "env", "SDP_DEVICE=mlx5_0"), "device", "names none", "SDP_DEVICE=rxe0")
		assertCause(t, runDoctor(t, "env", "SDP_TRANSPORTS=shm,tcp"), "settings", "rules rdma out", "unset SDP_TRANSPORTS")
	})
	t.Run("port down, then no address", func(t *testing.T) {
		change(t, "ip link add second type dummy; rdma link add rxe1 type rxe netdev second", "rdma link delete rxe1; ip link delete second")
		assert.Equal(t, statusWarn, assertHealthy(t).named(t, "port").Status, "the other device works")

		t.Setenv("SDP_DEVICE", " RXE1 ")
		applyFix(t, assertCause(t, runDoctor(t), "port", "rxe1/1 is down", "ip link set second up"))
		applyFix(t, assertCause(t, runDoctor(t), "address", "no IP address on second", "ip address add"))
		assert.Equal(t, "rxe1/1 echoed 256 KiB over rdma at 198.51.100.1", assertHealthy(t).named(t, "connection").Detail)
	})
	t.Run("no device", func(t *testing.T) {
		change(t, "rdma link delete rxe0", "[ -e /sys/class/infiniband/rxe0 ] || rdma link add rxe0 type rxe netdev eth0; chmod 666 "+nodes+"/*")
		applyFix(t, assertCause(t, runDoctor(t), "device", "no RDMA device", "rdma link add rxe0 type rxe netdev eth0"))
		assertHealthy(t)
	})
	t.Run("all is as it was", func(t *testing.T) {
		r := assertHealthy(t)
		for _, c := range r.Checks {
			assert.Equal(t, statusOK, c.Status, "%+v", c)
		}
		assert.Regexp(t, `^rdma-core \d\d+\.\d+$`, r.named(t, "version").Detail)
		assert.Regexp(t, `^rxe0 takes [1-9].*s for a queue pair and [1-9].*s to register 64 KiB$`, r.named(t, "commands").Detail)
	})
}

func TestDoctorNamesABadVariable(t *testing.T) {
	t.Setenv("SDP_SPIN", "fast")
	got := runDoctor(t)
	assert.Equal(t, exitFailed, got.status)
	r := decode[doctorReport](t, got.stdout)
	assert.Equal(t, []string{"unset SDP_SPIN"}, r.named(t, "settings").Fix)

	var names []string
	for _, c := range r.Checks {
		names = append(names, c.Name)
	}
	assert.Equal(t, strings.Fields("settings build libraries version device permissions provider port address inline iwarp ibacm bond memlock capacity commands connection"), names)
}

func fixedMemlock(limit uint64) memlock { return memlock{soft: limit, hard: limit} }

func TestChecksOfWhatAGuestLacks(t *testing.T) {
	infiniBand := func(state string) devicePort {
		return devicePort{"mlx5_0", verbs.PortInfo{Number: 1, LinkLayer: "InfiniBand", State: state}}
	}
	for _, test := range []struct {
		got  check
		want status
		fix  string
	}{
		{checkPort(infiniBand("init")), statusFail, "opensm"},
		{checkPort(infiniBand("down")), statusFail, "cable"},
		{checkPortAddress(infiniBand("active")), statusFail, "ib_ipoib"},
		{checkDevice(verbs.DeviceInfo{Name: "rxe0", Software: true, OnCard: "mlx5_0"}), statusWarn, "rdma link delete rxe0"},
		{checkMemlock(fixedMemlock(0), 0), statusFail, "prlimit"},
		{checkMemlock(fixedMemlock(512<<10), 128<<10), statusFail, "prlimit"}, // the budget with 64 KiB pages
		{checkMemlock(memlock{soft: 64 << 10, lifted: true}, 1<<30), statusOK, ""},
		{checkMemlock(fixedMemlock(16<<10), 64<<20), statusFail, "only root can raise a hard limit"},
		{checkMemlock(fixedMemlock(64<<20), 1<<30), statusWarn, "limits.conf"},
		{checkMemlock(memlock{soft: 16 << 10, hard: noLimit}, 12<<10), statusFail, "ulimit -S"},
	} {
		assert.Equal(t, test.want, test.got.Status, test.got.Detail)
		assert.Contains(t, strings.Join(test.got.Fix, "\n"), test.fix)
	}
	t.Setenv("SDP_MAX_PINNED", "16K")
	assertCheck(t, checkMemlock(unlimitedMemlock, 16<<10), statusFail, "too little", "unset SDP_MAX_PINNED")
}

func TestDoctorOutput(t *testing.T) {
	assertOutput(t, doctorReport{Checks: []check{
		{"build", statusOK, "with cgo", nil},
		{"device", statusFail, "none", []string{"add one", "or two"}},
		{"port", statusSkip, "", nil},
	}}, `
ok    build   with cgo
FAIL  device  none
                add one
                or two
skip  port

RDMA does not work. Mend: device.
`, `{"ok": false, "checks": [
	{"name": "build", "status": "ok", "detail": "with cgo"},
	{"name": "device", "status": "fail", "detail": "none", "fix": ["add one", "or two"]},
	{"name": "port", "status": "skip", "detail": ""}]}`)
}
