package clusters

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
	"github.com/sdpnet/sdpnet/internal/testkit/guests"
)

func TestMain(m *testing.M) {
	agent.Main()
	goleak.VerifyTestMain(m)
}

func TestNATS(t *testing.T) { testCluster(t, natsServer) }
func TestEtcd(t *testing.T) { testCluster(t, etcdServer) }

// testCluster has a client write through every member, and then finds all its writes in each.
func testCluster(t *testing.T, s server) {
	c := newCluster(t, s)
	// The short form restarts the one member that has dialled over both transports.
	restarted, outage := c.members[1:2], time.Duration(0)
	if testkit.Long() {
		restarted, outage = c.members, 30*time.Second
	}

	for _, m := range c.members {
		c.start(t, m)
	}
	c.redialPlainLinks(t, c.members, nil)
	c.startWriting(t)
	c.requireFast(t, "at the start")

	for _, m := range restarted {
		c.kill(t, m)
		c.awaitWrites(t)
		old := c.tcpBytes(t)
		c.start(t, m)
		c.redialPlainLinks(t, c.everyone(), old)
		c.requireFast(t, "after the restart of "+m.name)
	}

	old, began := c.tcpBytes(t), time.Now()
	mendA := c.A.Nft(t, "filter hook prerouting", guests.RoCE+" drop")
	mendB := c.B.Nft(t, "filter hook prerouting", guests.RoCE+" drop")
	for ok := true; ok; ok = time.Since(began) < outage {
		overTCP, written := c.measureWrites(t)
		require.Greater(t, overTCP, written/2, "while RDMA is cut, TCP should carry the writes")
	}
	mendA()
	mendB()
	c.redialPlainLinks(t, c.everyone(), old)
	c.requireFast(t, "after the cut")

	c.stopWritingAndCheck(t)
	// These show that connections lived through the cut, and were not just replaced.
	for _, m := range c.members {
		log := c.kill(t, m)
		require.Contains(t, log, "sdp: moved to TCP", m.name)
		require.Contains(t, log, "sdp: moved back to RDMA", m.name)
	}
}

// requireFast requires a full mesh on the fast transports, and that they carry the writes.
func (c *cluster) requireFast(t *testing.T, when string) {
	t.Helper()
	c.awaitMesh(t)
	c.awaitWrites(t)
	var now links
	testkit.EventuallyNoError(t, func() error {
		now = c.links(t)
		return now.check(c.everyone())
	})
	overTCP, written := c.measureWrites(t)
	t.Logf("%s, %.0f s in: TCP carried %d bytes while %d were written, over %v", when, time.Since(c.booted).Seconds(), overTCP, written, now)
	require.Less(t, overTCP, written/10, "%s, TCP should be all but idle", when)
}
