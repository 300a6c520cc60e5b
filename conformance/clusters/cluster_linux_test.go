package clusters

import (
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
	"github.com/sdpnet/sdpnet/internal/testkit/guests"
)

// A server is a program whose copies form a cluster.
type server struct {
	program string // as the script "build" knows it
	// arguments returns a member's command line, and writes any files that it names.
	arguments func(t *testing.T, c *cluster, m *member) []string
	// checkPeers asks a member whether it is connected to each of the others.
	checkPeers func(t *testing.T, c *cluster, m *member) error
}

// A member is one copy of a server.
type member struct {
	name  string // also that of its executable, which is how the kernel's lists show it
	guest *guests.Guest
	args  []string

	client, peer, monitor netip.AddrPort // where it listens

	process *agent.Program // nil while it is down
}

// dataFolder is in the guest's memory, and outlasts the member's process.
func (m *member) dataFolder() string { return "/run/" + m.name }

// A cluster has two members on guest A, and a third on guest B beside the client.
type cluster struct {
	server
	*guests.Pair
	folder  string // has the executables and their configuration
	members []*member
	booted  time.Time
}

// wrapper starts each member. A dial that RDMA doesn't answer in time stays on TCP, and an
// emulated guest is slow. So the members wait as long as their own timeouts allow.
var wrapper = []string{"env", "SDP_DIAL_WAIT=1m", "SDP_LOG=debug"}

// A fallback is excused only if RDMA was slow to answer, which is the emulator's doing, or if the peer was starting.
var (
	fallback = regexp.MustCompile(`msg="sdp: fell back to TCP".*`)
	excuse   = regexp.MustCompile(`reason=(no-answer|unproven|no-listener) `)
)

// newCluster builds the server and boots the guests. It starts no member.
func newCluster(t *testing.T, s server) *cluster {
	guests.SkipUnlessAsked(t)
	c := &cluster{server: s, folder: t.TempDir()}
	began := time.Now()
	out, err := exec.CommandContext(t.Context(), "./build", c.folder, s.program).CombinedOutput()
	require.NoError(t, err, "%s", out)
	t.Logf("building %s took %.0f s", s.program, time.Since(began).Seconds())

	c.Pair, c.booted = guests.Boot(t), time.Now()
	for i, g := range []*guests.Guest{c.A, c.A, c.B} {
		host := map[*guests.Guest]netip.Addr{c.A: guests.A4, c.B: guests.B4}[g]
		at := func(port int) netip.AddrPort { return netip.AddrPortFrom(host, uint16(port+i)) }
		c.members = append(c.members, &member{name: fmt.Sprint("member", i), guest: g, client: at(7000), peer: at(7100), monitor: at(7200)})
	}
	// A guest remembers what it has seen of a folder, so this one is filled before any member starts.
	for _, m := range c.members {
		executable := filepath.Join(c.folder, m.name)
		require.NoError(t, os.Symlink(s.program, executable))
		m.args = slices.Concat(wrapper, []string{executable}, s.arguments(t, c, m))
	}
	return c
}

func (c *cluster) others(m *member) []*member {
	return slices.DeleteFunc(slices.Clone(c.members), func(other *member) bool { return other == m })
}

// start starts a member, and waits until it listens for its peers.
func (c *cluster) start(t *testing.T, m *member) {
	t.Helper()
	m.process = m.guest.Spawn(t, m.args...)
	testkit.Eventually(t, m.name+" to listen", func() bool {
		return m.guest.Run(t, fmt.Sprint("ss --no-header --tcp --listening --numeric sport = ", m.peer.Port())).Value != ""
	})
}

// kill kills a member, which must still be alive, and returns its log.
func (c *cluster) kill(t *testing.T, m *member) string {
	t.Helper()
	m.process.Signal(t, syscall.SIGKILL)
	ending := m.process.Wait(t)
	m.process = nil
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("%s said: %s", m.name, ending.Output)
		}
	})
	require.Equal(t, syscall.SIGKILL, ending.Status.Signal(), "%s had ended by itself", m.name)
	for _, line := range fallback.FindAllString(ending.Output, -1) {
		t.Logf("%s: %s", m.name, line)
		assert.Regexp(t, excuse, line)
	}
	return ending.Output
}

func (c *cluster) awaitMesh(t *testing.T) {
	t.Helper()
	for _, m := range c.members {
		testkit.EventuallyNoError(t, func() error {
			err := c.checkPeers(t, c, m)
			if err != nil {
				time.Sleep(time.Second) // Each page costs the member time that it needs for its dials.
			}
			return err
		})
	}
}

// page returns one of the pages on a member's monitoring port.
func (m *member) page(t *testing.T, path string) (string, error) {
	t.Helper()
	reply := httpGet.Start(m.guest, fmt.Sprint("http://", m.monitor, path)).Reply(t)
	if reply.Err != "" {
		return "", fmt.Errorf("%s: %s", m.name, reply.Err)
	}
	return reply.Value, nil
}

var httpGet = agent.Define("HTTPGet", get)

// get uses plain TCP, and leaves no connection open.
func get(url string) (string, error) {
	client := http.Client{Timeout: testkit.Timeout, Transport: &http.Transport{DisableKeepAlives: true, DisableCompression: true}}
	response, err := client.Get(url)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s: %s: %s", url, response.Status, body)
	}
	return string(body), err
}
