package limits

import (
	"fmt"
	"maps"
	"strings"
	"testing"
	"testing/fstest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const mib = 1 << 20

type files map[string]string

var (
	version1 = files{
		"proc/self/cgroup": "4:memory:/pod/app\n2:cpu,cpuacct:/pod/app\n0::/\n",
		"proc/self/mountinfo": "22 1 8:1 / / rw - ext4 /dev/vda rw\n" +
			"30 25 0:26 / /cg/unified rw - cgroup2 cgroup2 rw\n" +
			"31 25 0:27 / /cg/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct\n" +
			"32 25 0:28 / /cg/memory rw - cgroup cgroup rw,memory\n",
	}
	version2 = files{
		"proc/self/cgroup":    "0::/pod/app\n",
		"proc/self/mountinfo": "30 25 0:26 / /cg rw - cgroup2 cgroup2 rw,nsdelegate\n",
	}
)

// with returns a host of 8 GiB that has the files of f and of more.
func (f files) with(more files) *rootFS {
	all := files{"proc/meminfo": "MemTotal:        8388608 kB\nCommitLimit:     4194304 kB\nCommitted_AS:    4185088 kB\n"}
	maps.Copy(all, f)
	maps.Copy(all, more)
	root := fstest.MapFS{}
	for name, text := range all {
		root[name] = &fstest.MapFile{Data: []byte(text)}
	}
	return &rootFS{files: root}
}

func inMiB(n int) string { return fmt.Sprintln(n * mib) }

func TestCgroupsAreFound(t *testing.T) {
	for name, c := range map[string]struct {
		host *rootFS
		want []string
	}{
		"version 1":          {version1.with(nil), []string{"/cg/memory/pod/app", "/cg/memory/pod", "/cg/memory"}},
		"version 2":          {version2.with(nil), []string{"/cg/pod/app", "/cg/pod", "/cg"}},
		"a cgroup namespace": {version2.with(files{"proc/self/cgroup": "0::/\n"}), []string{"/cg"}},
		"a mounted subtree": {
			version2.with(files{"proc/self/mountinfo": "30 25 0:26 /pod/app /cg ro - cgroup2 cgroup rw\n"}), []string{"/cg"},
		},
		"another subtree": {version2.with(files{"proc/self/mountinfo": "30 25 0:26 /pod/a /cg ro - cgroup2 cgroup rw\n"}), nil},
		"no /proc":        {&rootFS{files: fstest.MapFS{}}, nil},
	} {
		got, _ := c.host.cgroups("memory")
		assert.Equal(t, c.want, got, name)
	}
}

func TestMemoryLimits(t *testing.T) {
	for name, c := range map[string]struct {
		host     *rootFS
		limit    int64
		confined bool
	}{
		"no limit":     {version2.with(files{"cg/pod/memory.max": "max\n"}), 512 * mib, false},
		"a large host": {version2.with(files{"proc/meminfo": "MemTotal: 999999999 kB\n"}), maxLimit, false},
		"no /proc":     {&rootFS{files: fstest.MapFS{}}, maxLimit, false},
		"version 1, unlimited": {
			version1.with(files{"cg/memory/pod/memory.limit_in_bytes": "9223372036854771712\n"}), 512 * mib, false,
		},
		"version 1": {version1.with(files{"cg/memory/pod/memory.limit_in_bytes": inMiB(4096)}), minLimit, true},
		"version 1, nearly full": {version1.with(files{
			"cg/memory/pod/memory.limit_in_bytes": inMiB(100), "cg/memory/pod/memory.usage_in_bytes": inMiB(99),
			"cg/memory/pod/memory.stat": "active_file 0\ntotal_active_file " + inMiB(2) + "total_inactive_file " + inMiB(3),
		}), 3 * mib, true},
		"version 2, half free but for the page cache": {version2.with(files{
			"cg/pod/memory.max": inMiB(800), "cg/pod/memory.current": inMiB(800), "cg/pod/memory.stat": "inactive_file " + inMiB(400),
		}), 100 * mib, true},
		"version 2, mostly used": {version2.with(files{"cg/pod/memory.max": inMiB(800), "cg/pod/memory.current": inMiB(401)}), minLimit, true},
		"version 2, full":        {version2.with(files{"cg/pod/memory.max": inMiB(800), "cg/pod/memory.current": inMiB(800)}), 0, true},
		"the tightest ancestor":  {version2.with(files{"cg/pod/app/memory.max": inMiB(800), "cg/memory.high": inMiB(160)}), 20 * mib, true},
		"strict overcommit":      {version2.with(files{"proc/sys/vm/overcommit_memory": "2\n"}), 6 * mib, true},
		"strict overcommit, nearly full": {version2.with(files{
			"proc/sys/vm/overcommit_memory": "2\n", "proc/meminfo": "MemTotal: 8388608 kB\nCommitLimit: 8192 kB\nCommitted_AS: 3072 kB\n",
		}), 2 * mib, true},
	} {
		assert.Equal(t, memory{c.limit, c.confined}, c.host.memory(mib), name)
	}
}

func TestQuotas(t *testing.T) {
	const ms = time.Millisecond
	for name, c := range map[string]struct {
		host *rootFS
		want Quota
	}{
		"version 1, none": {version1.with(files{"cg/cpu,cpuacct/pod/cpu.cfs_quota_us": "-1\n"}), Quota{}},
		"version 2, none": {version2.with(files{"cg/pod/cpu.max": "max 100000\n"}), Quota{}},
		"version 1": {version1.with(files{
			"cg/cpu,cpuacct/pod/cpu.cfs_quota_us": "50000\n", "cg/cpu,cpuacct/pod/cpu.cfs_period_us": "100000\n",
			"cg/cpu,cpuacct/pod/cpu.stat": "nr_periods 9\nnr_throttled 3\n",
		}), Quota{50 * ms, 100 * ms, 3}},
		"the tightest ancestor": {
			version2.with(files{"cg/pod/app/cpu.max": "20000 10000\n", "cg/pod/cpu.max": "150000 100000\n"}), Quota{150 * ms, 100 * ms, 0},
		},
	} {
		got, confined := c.host.quota()
		assert.Equal(t, c.want, got, name)
		assert.Equal(t, c.want != Quota{}, confined, name)
	}
}

func TestUsageSumsTheAllowedProcessors(t *testing.T) {
	got := files{"proc/stat": "cpu  9 9 9 9 9 9 9 9 0 0\ncpu0 1 2 3 40 50 6 7 800 900 0\ncpu1 9 9 9 9 9 9 9 9 0 0\n" +
		"cpu12 1 0 0 10 0 0 0 0 0 0\nintr 5 5 5\n"}.with(nil).usage(func(cpu int) bool { return cpu != 1 })
	assert.Equal(t, Usage{User: 40 * time.Millisecond, Idle: time.Second}, got)
}

func TestTheAccountKeepsToItsLimit(t *testing.T) {
	defer func(was *rootFS) { host = was; allowed.expires.Store(0) }(host)
	host = version1.with(files{"cg/memory/pod/memory.limit_in_bytes": inMiB(4096)})
	allowed.expires.Store(0)
	require.True(t, Memory.Take(minLimit-1))
	require.False(t, Memory.Take(2))
	require.True(t, Memory.Take(1))

	host = &rootFS{files: fstest.MapFS{}} // as if descriptors had run out
	allowed.expires.Store(0)
	require.False(t, Memory.Take(1))
	require.True(t, Memory.Confined())
	Memory.Return(minLimit)
	require.Zero(t, Memory.Taken())
}

func FuzzCgroups(f *testing.F) {
	for _, host := range []files{version1, version2} {
		f.Add(host["proc/self/cgroup"], host["proc/self/mountinfo"])
	}
	f.Fuzz(func(t *testing.T, cgroup, mountinfo string) {
		dirs, _ := files{"proc/self/cgroup": cgroup, "proc/self/mountinfo": mountinfo}.with(nil).cgroups("memory")
		for _, dir := range dirs {
			require.True(t, strings.HasPrefix(dir, dirs[len(dirs)-1]), "%q is outside the mount", dir)
		}
	})
}

func TestOnlyAMissingUserMapIsUnknown(t *testing.T) {
	for text, want := range map[string]bool{
		"         0          0 4294967295\n": true,
		"         0       1000          1\n": false,
		"":                                   false, // unshare -U
	} {
		all, err := files{"proc/self/uid_map": text}.with(nil).allUsersMapped()
		require.NoError(t, err, "%q", text)
		assert.Equal(t, want, all, "%q", text)
	}
	all, err := files{}.with(nil).allUsersMapped()
	require.Error(t, err)
	assert.False(t, all)
}
