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

func TestStalledReadersFitInAMemoryCgroup(t *testing.T) {
	const variable = "SDP_TEST_CGROUP"
	if !testkit.InGuest() || os.Getuid() != 0 || testkit.Race() {
		t.Skip("this needs root in a guest, and no race detector, whose memory would count")
	}
	for want, conns := range map[Transport]int{RDMA: 1000, Rsocket: 200} {
		t.Run(want.String(), func(t *testing.T) {
			fx := deviceFixture(t, want, "SDP_TEST_ADDR")
			if cgroup := os.Getenv(variable); cgroup != "" {
				serveStalled(t, fx, cgroup)
			}
			// This is what we may take beyond TCP's needs, with nothing for those.
			limit := conns*32<<10 + 16<<20
			cgroup := testkit.MemoryCgroup(t)
			require.NoError(t, cgroup.LimitMemory(limit))
			server := exec.Command(must[string](t)(os.Executable()), "-test.run=^"+t.Name()+"$")
			server.Env, server.Stderr = append(os.Environ(), variable+"="+cgroup.Dir), os.Stderr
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
			first := own(t, c, err, want)
			defer first.Close()
			require.NoError(t, first.SetDeadline(time.Time{}))

			// An rdma connection must be had. An rsocket one may be refused.
			d := fx.dialer()
			if want == Rsocket {
				d = fx.allowing(Rsocket, TCP).dialer()
			}
			var writers sync.WaitGroup
			data := make([]byte, 256<<10)
			for range conns {
				c := must[net.Conn](t)(d.Dial("tcp", address))
				t.Cleanup(func() { _ = c.Close() })
				if TransportOf(c) == want {
					writers.Go(func() { _, _ = c.Write(data) }) // which ends with the server, if not before
				}
			}
			for was, now := uint64(0), uint64(1); now != was; time.Sleep(time.Second) {
				was, now = now, ReadStats().Transports[want].BytesWritten
			}
			transfer(t, first, first, 1<<20)
			peak, _ := os.ReadFile(filepath.Join(cgroup.Dir, "memory.peak"))
			t.Logf("%d connections on %v; the server's peak was %s bytes of %d", ReadStats().Transports[want].Open, want, strings.TrimSpace(string(peak)), limit)
			require.NoError(t, first.Close())
			writers.Wait()
		})
	}
}
