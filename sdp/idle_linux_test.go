package sdp

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
)

// useOnce has one connection come and go on a new listener at host.
func (fx *fixture) useOnce(t *testing.T, host string) net.Listener {
	ln := must[net.Listener](t)(fx.listenConfig().Listen(context.Background(), "tcp", net.JoinHostPort(host, "0")))
	t.Cleanup(func() { _ = ln.Close() })
	c, err := fx.dialer().Dial("tcp", net.JoinHostPort(fx.host, strconv.Itoa(portOf(ln.Addr()))))
	own(t, c, err, fx.want)
	s, err := ln.Accept()
	transfer(t, c, own(t, s, err, fx.want), 1<<20)
	closeAll(t, c, s)
	return ln
}

func TestAWildcardListenerKeepsAnIDToHearOfRemoval(t *testing.T) {
	t.Parallel()
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA)
	idsAre := func(n int) {
		testkit.Eventually(t, strconv.Itoa(n)+" ids and nothing else", func() bool {
			return assert.ObjectsAreEqual(fake.Resources{IDs: n, Managers: 2}, fx.server.fake.Live()) // with the channel for handshakes
		})
	}
	fx.useOnce(t, "")
	idsAre(2)
	specific := fx.listen(t) // its own id hears of a removal, so it needs no other
	idsAre(2)
	closeAll(t, specific)
	idsAre(2)
	fx.server.fake.RemoveDevice("fake0")
	idsAre(1)
}

// contextSwitches counts the times that any thread of a process has gone to sleep.
func contextSwitches(t *testing.T, pid int) (total int) {
	for _, path := range must[[]string](t)(filepath.Glob(fmt.Sprintf("/proc/%d/task/*/status", pid))) {
		_, rest, _ := strings.Cut(string(must[[]byte](t)(os.ReadFile(path))), "\nvoluntary_ctxt_switches:")
		var n int
		must[int](t)(fmt.Sscan(rest, &n))
		total += n
	}
	return total
}

func TestAnIdleRDMAServerDoesNotWake(t *testing.T) {
	const variable = "SDP_TEST_ALONE"
	for name, host := range map[string]string{"specific": os.Getenv("SDP_TEST_ADDR"), "wildcard": ""} {
		t.Run(name, func(t *testing.T) {
			fx := deviceFixture(t, RDMA, "SDP_TEST_ADDR")
			if os.Getenv(variable) != "" {
				fx.withCompanion(t).useOnce(t, host)
				fmt.Println("idle")
				time.Sleep(time.Hour)
			}
			server := exec.Command(must[string](t)(os.Executable()), "-test.run=^"+t.Name()+"$")
			server.Env = append(os.Environ(), variable+"=1")
			out := must[io.ReadCloser](t)(server.StdoutPipe())
			require.NoError(t, server.Start())
			defer func() { _, _ = server.Process.Kill(), server.Wait() }()
			require.Equal(t, "idle\n", must[string](t)(bufio.NewReader(out).ReadString('\n')))

			// The timers that the connection left behind have to run out first.
			woke := -1
			for tries := 0; woke != 0 && tries < 5; tries++ {
				before := contextSwitches(t, server.Process.Pid)
				time.Sleep(2500 * time.Millisecond)
				woke = contextSwitches(t, server.Process.Pid) - before
			}
			assert.Zero(t, woke)
		})
	}
}
