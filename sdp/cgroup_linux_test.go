package sdp

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

// serveStalled echoes on its first connection, and never reads the others. It
// prints its address, and returns when the first connection ends.
func serveStalled(t *testing.T, fx *fixture, cgroup string) {
	require.NoError(t, os.WriteFile(filepath.Join(cgroup, "cgroup.procs"), []byte("0"), 0))
	ln := fx.allowing(fx.want, TCP).listen(t)
	fmt.Println(ln.Addr())
	first := must[net.Conn](t)(ln.Accept())
	go func() {
		var stalled []net.Conn
		for c, err := ln.Accept(); err == nil; c, err = ln.Accept() {
			stalled = append(stalled, c)
		}
		panic(fmt.Sprintf("Accept failed after %d connections", len(stalled)))
	}()
	must[int64](t)(io.Copy(first, first))
	syscall.Exit(0)
}

const cgroupVariable = "SDP_TEST_CGROUP"

func TestStalledReadersFitInAMemoryCgroup(t *testing.T) {
	if !testkit.InGuest() || os.Getuid() != 0 || testkit.Race() {
		t.Skip("this needs root in a guest, and no race detector, whose memory would count")
	}
	for name, tc := range map[string]struct {
		want    Transport
		allowed []Transport
		conns   int
	}{
		"rdma":      {RDMA, []Transport{RDMA}, 1000},
		"companion": {RDMA, []Transport{RDMA, TCP}, 1000},
		"rsocket":   {Rsocket, []Transport{Rsocket, TCP}, 200},
	} {
		t.Run(name, func(t *testing.T) {
			fx := deviceFixture(t, tc.want, "SDP_TEST_ADDR")
			if cgroup := os.Getenv(cgroupVariable); cgroup != "" {
				serveStalled(t, fx, cgroup)
			}
			// This is what we may take beyond TCP's needs.
			limit := tc.conns*32<<10 + 16<<20
			if tc.want == RDMA && len(tc.allowed) > 1 {
				// A companion is a TCP socket, so here those needs count. They are taken at their
				// least, with no more unread than any connection of ours must accept.
				plain := fx.allowing(TCP)
				plain.want = TCP
				limit += plain.stallReaders(t, testkit.MemoryCgroup(t), plain.dialer(), tc.conns, make([]byte, 8<<10))
			}
			cgroup, before := testkit.MemoryCgroup(t), ReadStats()
			require.NoError(t, cgroup.LimitMemory(limit))
			t.Logf("the limit is %d bytes", limit)
			fx.stallReaders(t, cgroup, fx.allowing(tc.allowed...).dialer(), tc.conns, make([]byte, 256<<10))
			assert.Equal(t, before.FailedProofs, ReadStats().FailedProofs)
		})
		testkit.Eventually(t, "the queue pairs are gone", func() bool { return len(ReadStats().Workers) == 0 })
	}
}

// stallReaders writes data on so many connections to a server in the cgroup that doesn't read
// them. It returns the peak of the server's memory.
func (fx *fixture) stallReaders(t *testing.T, cgroup testkit.Cgroup, d *Dialer, conns int, data []byte) (peak int) {
	server := exec.Command(must[string](t)(os.Executable()), "-test.run=^"+t.Name()+"$")
	server.Env, server.Stderr = append(os.Environ(), cgroupVariable+"="+cgroup.Dir), os.Stderr
	out := must[io.ReadCloser](t)(server.StdoutPipe())
	require.NoError(t, server.Start())
	defer func() {
		if t.Failed() {
			_ = server.Process.Kill()
		}
		assert.NoError(t, server.Wait())
	}()
	address := strings.TrimSpace(must[string](t)(bufio.NewReader(out).ReadString('\n')))
	c, err := fx.dialer().Dial("tcp", address)
	first := own(t, c, err, fx.want)
	defer first.Close()
	require.NoError(t, first.SetDeadline(time.Time{}))

	var writers sync.WaitGroup
	moves := ReadStats().Moves
	for range conns {
		c := must[net.Conn](t)(d.Dial("tcp", address))
		t.Cleanup(func() { _ = c.Close() })
		if TransportOf(c) == fx.want {
			writers.Go(func() { _, _ = c.Write(data) }) // which ends with the server, if not before
		} else {
			require.Equal(t, Rsocket, fx.want, "only an rsocket connection may be refused: %v", ReadStats().Fallbacks)
		}
	}
	for was, now := uint64(0), uint64(1); now != was; time.Sleep(time.Second) {
		was, now = now, ReadStats().Transports[fx.want].BytesWritten
	}
	transfer(t, first, first, 1<<20)
	assert.Equal(t, moves, ReadStats().Moves)
	must[int](t)(fmt.Sscan(string(must[[]byte](t)(os.ReadFile(filepath.Join(cgroup.Dir, "memory.peak")))), &peak))
	t.Logf("on %v the server's peak was %d bytes", fx.want, peak)
	require.NoError(t, first.Close())
	writers.Wait()
	return peak
}
