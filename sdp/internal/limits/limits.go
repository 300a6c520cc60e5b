// Package limits reads what the host allows this process: memory, processor
// time and ports. It also keeps the account of buffer memory that all
// transports share.
//
// A limit that can't be read, as on systems other than Linux, is taken to be absent.
package limits

import (
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
)

// A rootFS is a root file system, with /proc and /sys.
type rootFS struct {
	files  fs.FS
	mounts atomic.Pointer[string] // the cgroup lines of mountinfo, once they have been read
}

var host = &rootFS{files: os.DirFS("/")}

// text returns a file's contents, or nothing if it can't be read.
func (root *rootFS) text(path string) string {
	b, _ := fs.ReadFile(root.files, strings.TrimPrefix(path, "/"))
	return string(b)
}

// parseNumbers returns the fields of text, or none unless they all are numbers.
func parseNumbers(text string) []int64 {
	var numbers []int64
	for field := range strings.FieldsSeq(text) {
		n, err := strconv.ParseInt(field, 10, 64)
		if err != nil {
			return nil
		}
		numbers = append(numbers, n)
	}
	return numbers
}

// number returns the one number that a file holds, or else fallback.
func (root *rootFS) number(path string, fallback int64) int64 {
	if n := parseNumbers(root.text(path)); len(n) == 1 {
		return n[0]
	}
	return fallback
}

// field returns the number that follows key in a table such as /proc/meminfo, or 0.
func field(table, key string) (n int64) {
	_, rest, _ := strings.Cut("\n"+table, "\n"+key+" ")
	_, _ = fmt.Sscan(rest, &n) // If there is no number, n stays 0.
	return n
}

// Numbers returns the numbers in a file under /proc, or none if it can't be read.
func Numbers(path string) []int64 { return parseNumbers(host.text(path)) }

// Number returns the one number in a file under /proc, or fallback if it can't be read.
func Number(path string, fallback int64) int64 { return host.number(path, fallback) }

// AllUsersMapped reports whether the process's user namespace maps every user ID, as the
// initial namespace does. The error says that the map can't be read. An empty map is no
// error: it is that of a new namespace, which maps nobody.
func AllUsersMapped() (bool, error) { return host.allUsersMapped() }

func (root *rootFS) allUsersMapped() (bool, error) {
	text, err := fs.ReadFile(root.files, "proc/self/uid_map")
	m := parseNumbers(string(text))
	return len(m) == 3 && m[2] == 1<<32-1, err
}

// Limits can change while a process runs, and it can be moved to another cgroup.
// So they are read again when they are next wanted, and never from a timer.
const (
	// unconfinedAge is how long the absence of a limit is cached. Limits are seldom added to a
	// running process.
	unconfinedAge = time.Second
	// confinedAge is how long a value is cached if there is a limit, since it depends on the
	// current usage. Reading the files takes about 100 µs, which this keeps to a fraction of a
	// percent of the time.
	confinedAge = 50 * time.Millisecond
)

// A cached holds the latest result of read, which also says whether it found a limit.
type cached[T Quota | memory | [2]uint16] struct {
	read    func(*rootFS) (value T, confined bool)
	mu      sync.Mutex // held by the goroutine that reads
	value   atomic.Pointer[T]
	expires atomic.Int64 // on realtime's clock
}

func (c *cached[T]) get() T {
	if realtime.Now() >= time.Duration(c.expires.Load()) {
		c.refresh()
	}
	return *c.value.Load()
}

func (c *cached[T]) refresh() {
	old := c.value.Load()
	if old == nil {
		c.mu.Lock()
	} else if !c.mu.TryLock() {
		return // Another goroutine is reading, and the old value will do meanwhile.
	}
	defer c.mu.Unlock()
	if c.value.Load() != old {
		return
	}
	age := confinedAge
	// With no descriptor free every file seems to be missing, which must not lift a limit.
	if readable := host.text("/proc/self/cgroup") != ""; readable || old == nil {
		value, confined := c.read(host)
		c.value.Store(&value)
		if readable && !confined {
			age = unconfinedAge
		}
	}
	c.expires.Store(int64(realtime.Now() + age))
}
