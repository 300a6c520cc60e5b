package clusters

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
	"github.com/sdpnet/sdpnet/sdp"
)

// A store is a client's connection to one member. It reconnects by itself.
type store interface {
	// put returns nil once the cluster has acknowledged the write. It may be repeated.
	put(ctx context.Context, key string, value []byte) error
	// contents returns all that has been written.
	contents(ctx context.Context) (map[string][]byte, error)
}

// A Member tells the client how to reach one.
type Member struct{ Program, Name, Client, Monitor string }

func (m Member) open() (store, error) {
	if m.Program == etcdServer.program {
		return openEtcd(m)
	}
	return openNATS(m)
}

// dialer is the client's. So the servers meet a program that was ported by hand, as well as each other.
var dialer = sdp.Dialer{DialWait: testkit.Timeout}

const (
	valueSize = 8 << 10

	// writePause leaves an emulated guest some time for other things.
	writePause = 100 * time.Millisecond
	// writeTimeout ends a write that a dead member or a change of leader has swallowed.
	writeTimeout = 5 * time.Second
)

func valueOf(key string) []byte {
	return testkit.Pattern(int(crc32.ChecksumIEEE([]byte(key))), valueSize)
}

// A writer writes numbered keys through one member, and repeats each until it is acknowledged.
type writer struct {
	store
	name         string
	acknowledged atomic.Int64
	failure      atomic.Pointer[error] // the latest
}

func (w *writer) key(n int64) string { return fmt.Sprint(w.name, ".", n) }

func (w *writer) run() {
	for ; ; time.Sleep(writePause) {
		key := w.key(w.acknowledged.Load())
		ctx, cancel := context.WithTimeout(context.Background(), writeTimeout)
		err := w.put(ctx, key, valueOf(key))
		cancel()
		if err != nil {
			w.failure.Store(&err)
		} else if w.acknowledged.Add(1); client.stop.Load() {
			return // Stopping only here leaves no write in doubt.
		}
	}
}

// client is the state of guest B's agent.
var client struct {
	writers []*writer
	stop    atomic.Bool
	running sync.WaitGroup
}

var startWriter = agent.DefineAction("StartWriter", func(m Member) error {
	s, err := m.open()
	if err != nil {
		return err
	}
	w := &writer{store: s, name: m.Name}
	client.writers = append(client.writers, w)
	client.running.Go(w.run)
	return nil
})

var stopWriters = agent.DefineAction("StopWriters", func(agent.None) error {
	client.stop.Store(true)
	client.running.Wait()
	return nil
})

// Progress is how far a writer has got.
type Progress struct {
	Acknowledged int
	LastFailure  string
}

var progress = agent.Define("WritersProgress", func(agent.None) (all []Progress, _ error) {
	for _, w := range client.writers {
		p := Progress{Acknowledged: int(w.acknowledged.Load())}
		if err := w.failure.Load(); err != nil {
			p.LastFailure = (*err).Error()
		}
		all = append(all, p)
	}
	return all, nil
})

// checkContents requires that a member has every acknowledged write, intact, and nothing else.
var checkContents = agent.Define("CheckContents", func(member int) (keys int, _ error) {
	ctx, cancel := context.WithTimeout(context.Background(), testkit.Timeout)
	defer cancel()
	got, err := client.writers[member].contents(ctx)
	if err != nil {
		return 0, err
	}
	for _, w := range client.writers {
		for n := range w.acknowledged.Load() {
			keys++
			if key := w.key(n); !bytes.Equal(got[key], valueOf(key)) {
				return 0, fmt.Errorf("%s was acknowledged, and is lost or changed: it has %d bytes", key, len(got[key]))
			}
		}
	}
	if len(got) != keys {
		return 0, fmt.Errorf("there are %d keys, and %d were written", len(got), keys)
	}
	return keys, nil
})

func (c *cluster) startWriting(t *testing.T) {
	t.Helper()
	for _, m := range c.members {
		startWriter.Call(t, c.B, Member{Program: c.program, Name: m.name, Client: m.client.String(), Monitor: m.monitor.String()})
	}
}

// awaitWrites waits for some more writes through each member that is up, and returns their size.
func (c *cluster) awaitWrites(t *testing.T) (written int) {
	t.Helper()
	const each = 10
	before := progress.Call(t, c.B, agent.None{})
	testkit.EventuallyNoError(t, func() (err error) {
		written = 0
		for i, now := range progress.Call(t, c.B, agent.None{}) {
			n := now.Acknowledged - before[i].Acknowledged
			if written += n * valueSize; n < each && c.members[i].process != nil {
				err = errors.Join(err, fmt.Errorf("%s has taken %d more writes of %d: %s", c.members[i].name, n, each, now.LastFailure))
			}
		}
		return err
	})
	return written
}

// measureWrites is awaitWrites, and also returns the bytes that TCP carried meanwhile.
func (c *cluster) measureWrites(t *testing.T) (overTCP, written int) {
	t.Helper()
	before := c.tcpBytes(t)
	written = c.awaitWrites(t)
	for s, n := range c.tcpBytes(t) {
		overTCP += n - before[s]
	}
	return overTCP, written
}

func (c *cluster) stopWritingAndCheck(t *testing.T) {
	t.Helper()
	stopWriters.Call(t, c.B, agent.None{})
	for i, m := range c.members {
		// A majority acknowledges a write, so one member may still be catching up.
		var reply agent.Reply[int]
		testkit.EventuallyNoError(t, func() error {
			if reply = checkContents.Start(c.B, i).Reply(t); reply.Err != "" {
				return fmt.Errorf("%s: %s", m.name, reply.Err)
			}
			return nil
		})
		require.Positive(t, reply.Value)
		t.Logf("%s has all %d acknowledged writes", m.name, reply.Value)
	}
}
