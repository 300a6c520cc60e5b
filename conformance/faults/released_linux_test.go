package faults

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
	"github.com/sdpnet/sdpnet/sdp"
)

// A release is a commit that today's code must still talk to. Its peer is today's
// agent, without the commands that this package adds, built on that commit's library.
type release struct {
	commit   string
	capacity int64 // of its large shared-memory ring
}

var releases = []release{{"2782d9b9e98b95dfce1c8b55023e3abec0471801", 256 << 10}}

// peer is the option that has spawn start the release's peer.
func (r release) peer(t *testing.T, cmd *exec.Cmd) { cmd.Path = r.build(t) }

var building sync.Mutex

// agentVersion returns a hash of the agent's source.
func agentVersion(t *testing.T) string {
	hash, source := sha256.New(), os.DirFS("../../internal/testkit")
	require.NoError(t, fs.WalkDir(source, ".", func(name string, _ fs.DirEntry, err error) error {
		if err != nil || filepath.Ext(name) != ".go" {
			return err
		}
		text, err := fs.ReadFile(source, name)
		hash.Write(text)
		return err
	}))
	return fmt.Sprintf("%.6x", hash.Sum(nil))
}

// build returns the path of the release's peer. It is kept in the user's cache,
// so that guests, which are too slow to compile it, find it there.
func (r release) build(t *testing.T) string {
	building.Lock()
	defer building.Unlock()
	cache, err := os.UserCacheDir()
	testkit.Need(t, "a cache folder", err)
	cache = filepath.Join(cache, "sdpnet", "released")
	binary := filepath.Join(cache, fmt.Sprint(r.commit, "-", agentVersion(t), "-", runtime.Version(), "-", runtime.GOARCH))
	if _, err := os.Stat(binary); err == nil {
		return binary
	}
	testkit.Need(t, "the released peer", unless(!inGuest, "run this test outside a guest first"))
	_, err = agent.Output("git cat-file -e " + r.commit)
	testkit.Need(t, "the project's history", err)

	testkit.Need(t, "a cache folder", os.MkdirAll(cache, 0o755))
	source, err := os.MkdirTemp(cache, "build")
	require.NoError(t, err)
	defer os.RemoveAll(source)
	// CGO_ENABLED is unset so that the peer has RDMA wherever there is a C compiler.
	out, err := exec.Command("sh", "-ec", `git -C ../.. archive "$0" | tar -xC "$1" --exclude=internal/testkit
		mkdir -p "$1/internal"; cp -r ../../internal/testkit "$1/internal"; cd "$1"; unset CGO_ENABLED
		GOWORK=off go build -buildvcs=false -o peer ./internal/testkit/agent/standalone; mv peer "$2"`, r.commit, source, binary).CombinedOutput()
	require.NoError(t, err, "%s", out)
	return binary
}

func TestReleasedPeer(t *testing.T) {
	t.Parallel()
	for _, r := range releases {
		on(t, func(t *testing.T, tr sdp.Transport) {
			together(t, map[string]string{r.commit[:7] + "_listens": "listener", r.commit[:7] + "_dials": "dialler"},
				func(t *testing.T, role string) { r.talk(spawn(t, r.peer), role, tr) })
		}, sdp.SharedMemory, sdp.RDMA, sdp.Rsocket)
	}
}

func (r release) talk(p *process, role string, tr sdp.Transport) {
	t := p.t
	f := p.connectAs(role, alone(tr))
	busy := func() {
		for _, n := range []int64{1, 100, 5000, 8 << 10, buffered, burst, 5 << 20, 1} {
			p.sendEachWay(f, n)
		}
	}
	busy()

	// Each end in turn stops reading.
	before := f.Sent()
	if tr == sdp.SharedMemory {
		require.NoError(t, f.Send(r.capacity))
	}
	require.ErrorIs(t, f.SendWithin(agent.Forever, 100*time.Millisecond), os.ErrDeadlineExceeded)
	ours, theirs := f.Sent()-before, p.fill()-f.Received()
	if tr == sdp.SharedMemory {
		require.LessOrEqual(t, max(ours, theirs), r.capacity+8<<10)
	}

	p.receive(ours)
	require.NoError(t, f.Receive(theirs/2))
	// Idle memory is given back meanwhile, but not that of bytes that are unread.
	if !reduced() {
		time.Sleep(idleAfter / 2)
	}
	require.NoError(t, f.Receive(theirs-theirs/2))
	busy()

	require.NoError(t, errors.Join(f.Send(buffered), f.Conn.(*sdp.Conn).CloseWrite()))
	require.Equal(t, f.Sent(), p.drain())
	before = f.Received()
	drained := background(t, f.Drain)
	p.SendAndExit(burst, agent.CloseAndExit)
	require.NoError(t, drained())
	require.EqualValues(t, burst, f.Received()-before)
}

// In every other round, both ends call CloseWrite.
func TestReleasedPeerClosesWithUs(t *testing.T) {
	t.Parallel()
	for _, r := range releases {
		onFast(t, func(t *testing.T, tr sdp.Transport) { spawn(t, r.peer).closeTogether(alone(tr), 20) })
	}
}
