package sdp

import (
	"fmt"
	"io"
	"net"
	"os"
	"runtime"
	"testing"
	"weak"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/conntable"
	"github.com/sdpnet/sdpnet/internal/inspect"
	"github.com/sdpnet/sdpnet/internal/testkit"
)

// shown reads the node's table, which must have a row.
func (n node) shown(t *testing.T) inspect.Process {
	t.Helper()
	file := must[*os.File](t)(os.Open(fmt.Sprint("/proc/self/fd/", n.table.Descriptor())))
	defer file.Close()
	return must[inspect.Process](t)(inspect.Parse(file))
}

// awaitShown waits until the node's only connection is described so.
func (n node) awaitShown(t *testing.T, want string) {
	t.Helper()
	testkit.EventuallyNoError(t, func() error {
		conns := n.shown(t).Conns
		require.Len(t, conns, 1)
		c := conns[0]
		got := fmt.Sprintf("%s(%s%s) moves %d read %d unread %d pinned %t",
			c.Transport, c.Device, c.Reason, c.Moves, *c.BytesRead, *c.ReceiveQueue, c.PinnedBytes > 0)
		if got != want {
			return fmt.Errorf("the table shows %q, not %q", got, want)
		}
		return nil
	})
}

func TestListingFollowsMoves(t *testing.T) {
	fx := fakeSetup{device: ordinary}.movable(t)
	ln := fx.listen(t)
	write := func(c net.Conn, n int) { must[int](t)(c.Write(make([]byte, n))) }
	c, err := fx.dialer().Dial("tcp", ln.Addr().String())
	client := own(t, c, err, RDMA)
	write(client, 1000) // before Accept
	c, err = ln.Accept()
	server := own(t, c, err, RDMA)
	must[int](t)(io.ReadFull(server, make([]byte, 700)))
	fx.server.awaitShown(t, "rdma(fake0) moves 0 read 700 unread 300 pinned true")

	restore := fx.keepOnTCP(t, client, server)
	write(client, 1000)
	fx.client.awaitShown(t, "tcp(device) moves 1 read 0 unread 0 pinned false")
	fx.server.awaitShown(t, "tcp(peer) moves 1 read 700 unread 1300 pinned false")

	restore()
	awaitTransport(t, RDMA, client, server)
	write(client, 1000)
	fx.server.awaitShown(t, "rdma(fake0) moves 2 read 700 unread 2300 pinned true")
	must[int](t)(io.ReadFull(server, make([]byte, 2300)))
	fx.server.awaitShown(t, "rdma(fake0) moves 2 read 3000 unread 0 pinned true")
}

func TestListingOfAConnectionThatMovedBeforeAccept(t *testing.T) {
	fx := fakeSetup{device: ordinary}.movable(t)
	ln := fx.listen(t)
	c, err := fx.dialer().Dial("tcp", ln.Addr().String())
	client := own(t, c, err, RDMA)
	must[int](t)(client.Write(make([]byte, 1000)))
	fx.client.fake.RemoveDevice("fake0")
	awaitTransport(t, TCP, client)
	must[int](t)(client.Write(make([]byte, 500)))
	testkit.Eventually(t, "the server's end to move", func() bool { return fx.server.stats().Moves["peer"] == 1 })
	c, err = ln.Accept()
	own(t, c, err, TCP)
	fx.server.awaitShown(t, "tcp(peer) moves 1 read 0 unread 1500 pinned false")
}

func TestListingAgreesWithStats(t *testing.T) {
	for _, want := range []Transport{SharedMemory, RDMA, Rsocket} {
		t.Run(want.String(), func(t *testing.T) {
			t.Parallel()
			fx := fakeSetup{device: ordinary}.fixture(t, want)
			fx.client.table.Totals = fx.client.counters.totals
			fx.client.listenOnTCP(t) // which keeps the table open
			ln := fx.listen(t)
			var stalls uint64
			for range 2 { // The second connection gets the first one's row.
				c, server := fx.connect(t, ln, want)
				client := c.(*Conn)
				transfer(t, server, client, 1234)
				written := make(chan error, 1)
				go func() {
					_, err := client.Write(make([]byte, 16<<20))
					written <- err
				}()
				testkit.Eventually(t, "a stall", func() bool { return client.Stats().CreditStalls > 0 })
				must[int64](t)(io.CopyN(io.Discard, server, 16<<20))
				require.NoError(t, <-written)

				conns, stats := fx.client.shown(t).Conns, client.Stats()
				require.Len(t, conns, 1)
				assert.Equal(t, []uint64{1234, 16 << 20, stats.CreditStalls}, []uint64{*conns[0].BytesRead, *conns[0].BytesWritten, conns[0].CreditStalls})
				require.NoError(t, client.Close())
				assert.EqualValues(t, 16<<20, client.Stats().BytesWritten, "after Close")
				stalls += stats.CreditStalls
			}
			shown, name := fx.client.shown(t), want.String()
			assert.Empty(t, shown.Conns)
			assert.Equal(t, []uint64{2, 2 * 1234, 32 << 20, stalls},
				[]uint64{shown.Totals.Dialed[name], shown.Totals.BytesRead[name], shown.Totals.BytesWritten[name], shown.Totals.CreditStalls[name]})
		})
	}
}

func (n node) listenOnTCP(t *testing.T) *Listener {
	return (&fixture{server: n, host: "127.0.0.1", allowed: []Transport{TCP}}).listen(t)
}

func TestTheTableHasRoomForEveryTotal(t *testing.T) {
	const fastTransports = 3
	assert.LessOrEqual(t, len(new(counters).totals())+fastTransports*len(conntable.TrafficTotals), len(conntable.Header{}.Totals))
}

func TestListingFollowsAListenersDevice(t *testing.T) {
	fx := fakeSetup{device: ordinary}.movable(t)
	fx.listen(t)
	lacksRDMA := func() bool { return fx.server.shown(t).Listeners[0].Lacks["rdma"] != "" }
	require.False(t, lacksRDMA())
	fx.server.fake.RemoveDevice("fake0")
	testkit.Eventually(t, "the listener to lack rdma", lacksRDMA)
	fx.server.fake.RestoreDevice("fake0")
	testkit.Eventually(t, "the listener to have rdma", func() bool { return !lacksRDMA() })
}

func TestListingKeepsNoTCPConnectionAlive(t *testing.T) {
	ln := must[net.Listener](t)(net.Listen("tcp", "127.0.0.1:0"))
	defer ln.Close()
	n := node{stack: &stack{}}
	dropped := func() weak.Pointer[net.TCPConn] {
		c := must[net.Conn](t)((&Dialer{stack: n.stack}).Dial("tcp", ln.Addr().String()))
		require.IsType(t, &net.TCPConn{}, c)
		runtime.GC()
		require.Len(t, n.shown(t).Conns, 1)

		sc := must[scope](t)(newScope(n.stack, overrides{}))
		assert.Zero(t, testing.AllocsPerRun(100, func() { sc.listTCP(c, conntable.Dialed, reasonTCPOnly) }))
		return weak.Make(c.(*net.TCPConn))
	}()
	testkit.Eventually(t, "the connection to be collected, and the table to close", func() bool {
		runtime.GC()
		return dropped.Value() == nil && n.table.Descriptor() < 0
	})
}
