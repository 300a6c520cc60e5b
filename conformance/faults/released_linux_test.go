package faults

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/sdp"
)

// A release is a commit that today's code must still talk to. Its peer is its
// own build of these tests, so it has only the methods that Peer had then.
type release struct {
	commit   string
	capacity int64 // of its large shared-memory ring
}

var releases = []release{{"2782d9b9e98b95dfce1c8b55023e3abec0471801", 256 << 10}}

// peer is the option that has launch start the release's peer.
func (r release) peer(t *testing.T, cmd *exec.Cmd) { cmd.Path = r.build(t) }

var building sync.Mutex

// build returns the path of the release's peer. It is kept in the user's cache,
// where guests find it too: they are too slow to compile.
func (r release) build(t *testing.T) string {
	building.Lock()
	defer building.Unlock()
	cache, err := os.UserCacheDir()
	need(t, "a cache folder", err)
	cache = filepath.Join(cache, "sdpnet", "released")
	binary := filepath.Join(cache, fmt.Sprint(r.commit, "-", runtime.Version(), "-", runtime.GOARCH))
	if _, err := os.Stat(binary); err == nil {
		return binary
	}
	need(t, "the released peer", unless(!inGuest, "run this test outside a guest first"))
	_, err = run("git cat-file -e " + r.commit)
	need(t, "the project's history", err)

	need(t, "a cache folder", os.MkdirAll(cache, 0o755))
	source, err := os.MkdirTemp(cache, "build")
	require.NoError(t, err)
	defer os.RemoveAll(source)
	// With no CGO_ENABLED of the caller's, it has RDMA wherever there is a compiler.
	out, err := exec.Command("sh", "-ec", `git -C ../.. archive "$0" | tar -xC "$1"; cd "$1"; unset CGO_ENABLED
		GOWORK=off go test -c -vet=off -o peer ./conformance/faults; mv peer "$2"`, r.commit, source, binary).CombinedOutput()
	require.NoError(t, err, "%s", out)
	return binary
}

func TestReleasedPeer(t *testing.T) {
	t.Parallel()
	for _, r := range releases {
		on(t, func(t *testing.T, tr sdp.Transport) {
			together(t, map[string]string{r.commit[:7] + "_listens": "listener", r.commit[:7] + "_dials": "dialler"},
				func(t *testing.T, role string) { r.talk(launch(t, r.peer), role, tr) })
		}, sdp.SharedMemory, sdp.RDMA, sdp.Rsocket)
	}
}

func (r release) talk(p *process, role string, tr sdp.Transport) {
	t := p.t
	f := p.connectAs(role, local(tr))
	busy := func() {
		for _, n := range []int64{1, 100, 5000, 8 << 10, lastWords, burst, 5 << 20, 1} {
			p.converse(f, n)
		}
	}
	busy()

	// Each end in turn stops reading.
	before := f.sent.Load()
	if tr == sdp.SharedMemory {
		require.NoError(t, f.send(r.capacity))
	}
	require.ErrorIs(t, f.write(forever, 100*time.Millisecond), os.ErrDeadlineExceeded)
	ours, theirs := f.sent.Load()-before, ask[int64](p, "Fill", none)-f.received.Load()
	if tr == sdp.SharedMemory {
		require.LessOrEqual(t, max(ours, theirs), r.capacity+8<<10)
	}

	tell(p, "Receive", ours)
	require.NoError(t, f.receive(theirs/2))
	// Idle memory is given back meanwhile, but not that of bytes that are unread.
	if !reduced() {
		time.Sleep(idleAfter / 2)
	}
	require.NoError(t, f.receive(theirs-theirs/2))
	busy()

	require.NoError(t, errors.Join(f.send(lastWords), f.Conn.(*sdp.Conn).CloseWrite()))
	require.Equal(t, f.sent.Load(), ask[int64](p, "Drain", none))
	before = f.received.Load()
	drained := background(t, f.drain)
	p.exit(Farewell{Send: burst, Close: true})
	require.NoError(t, drained())
	require.EqualValues(t, burst, f.received.Load()-before)
}

// In every other round, both ends call CloseWrite.
func TestReleasedPeerClosesWithUs(t *testing.T) {
	t.Parallel()
	for _, r := range releases {
		onOurs(t, func(t *testing.T, tr sdp.Transport) { launch(t, r.peer).closeTogether(tr, 20) })
	}
}
