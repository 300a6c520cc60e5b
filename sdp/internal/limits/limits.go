// Package limits reads what the host allows this process: memory, processor
// time and ports. It also keeps the account of buffer memory that all
// transports share.
//
// A limit that can't be read, as on systems other than Linux, is taken to be absent.
package limits

import (
	"io/fs"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
)

// A tree is a root file system, with /proc and /sys.
type tree struct {
	files  fs.FS
	mounts *atomic.Pointer[string] // the cgroup lines of mountinfo, once they have been read
}

func newTree(files fs.FS) tree { return tree{files, new(atomic.Pointer[string])} }

var host = newTree(os.DirFS("/"))

// text returns a file's contents, or nothing if it can't be read.
func (t tree) text(path string) string {
	b, _ := fs.ReadFile(t.files, strings.TrimPrefix(path, "/"))
	return string(b)
}

// numbers returns a file's fields, or none unless they all are numbers.
func (t tree) numbers(path string) []int64 {
	var numbers []int64
	for field := range strings.FieldsSeq(t.text(path)) {
		n, err := strconv.ParseInt(field, 10, 64)
		if err != nil {
			return nil
		}
		numbers = append(numbers, n)
	}
	return numbers
}

// number returns the one number that a file holds, or 0.
func (t tree) number(path string) int64 {
	if n := t.numbers(path); len(n) == 1 {
		return n[0]
	}
	return 0
}

// field returns the number that follows key in a table such as /proc/meminfo, or 0.
func field(table, key string) int64 {
	for line := range strings.Lines(table) {
		if rest, ok := strings.CutPrefix(line, key+" "); ok {
			value, _, _ := strings.Cut(strings.TrimSpace(rest), " ")
			n, _ := strconv.ParseInt(value, 10, 64)
			return n
		}
	}
	return 0
}

// Numbers returns the numbers in a file under /proc, or none if it can't be read.
func Numbers(path string) []int64 { return host.numbers(path) }

// EphemeralPorts returns the range from which the kernel picks source ports.
func EphemeralPorts() (low, high uint16) {
	if r := Numbers("/proc/sys/net/ipv4/ip_local_port_range"); len(r) == 2 {
		return uint16(r[0]), uint16(r[1])
	}
	return 32768, 60999 // Linux's default
}

// Limits can change while a process runs, and it can be moved to another cgroup.
// So they are read again when they are next wanted, and never from a timer.
const (
	// unconfinedAge is how long it is trusted that there is no limit.
	unconfinedAge = time.Second
	// confinedAge is how long a reading is trusted if there is one, since it includes
	// what is used. A reading takes about 100 µs, which this keeps to a fraction of a percent.
	confinedAge = 50 * time.Millisecond
)

// A reading caches the result of read, which also says whether it found a limit.
type reading[T Quota | memory] struct {
	read    func(tree) (value T, confined bool)
	mu      sync.Mutex // held by the goroutine that reads
	value   atomic.Pointer[T]
	expires atomic.Int64 // on realtime's clock
}

func (r *reading[T]) get() T {
	if realtime.Now() >= time.Duration(r.expires.Load()) {
		r.refresh()
	}
	return *r.value.Load()
}

func (r *reading[T]) refresh() {
	old := r.value.Load()
	if old == nil {
		r.mu.Lock()
	} else if !r.mu.TryLock() {
		return // the old value will do meanwhile
	}
	defer r.mu.Unlock()
	if r.value.Load() != old {
		return
	}
	age := confinedAge
	// With no descriptor free every file seems to be missing, which must not lift a limit.
	if readable := host.text("/proc/self/cgroup") != ""; readable || old == nil {
		value, confined := r.read(host)
		r.value.Store(&value)
		if readable && !confined {
			age = unconfinedAge
		}
	}
	r.expires.Store(int64(realtime.Now() + age))
}
