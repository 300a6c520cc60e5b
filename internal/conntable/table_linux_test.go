package conntable

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"runtime"
	"sync/atomic"
	"syscall"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/internal/testkit"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var shm = Conn{Kind: Dialed, Transport: settings.SharedMemory}

func listen(table *Table) []*Row {
	return table.AddListener(netip.MustParseAddrPort("127.0.0.1:80"), settings.TCP.Only(), []string{""})
}

func awaitClosed(t *testing.T, table *Table) {
	t.Helper()
	testkit.Eventually(t, "the table to close", func() bool {
		runtime.GC()
		return table.Descriptor() < 0
	})
}

// An installed sdpctl reads the tables of programs that were built with other releases.
func TestLayoutOfVersion1(t *testing.T) {
	var (
		h Header
		r Row
	)
	assert.Equal(t, []uintptr{8, 12, 16, 64, 32, 56}, []uintptr{
		unsafe.Offsetof(h.Version), unsafe.Offsetof(h.PID), unsafe.Offsetof(h.Unlisted), unsafe.Offsetof(h.Totals),
		unsafe.Offsetof(h.Totals[0].Label), unsafe.Offsetof(h.Totals[0].Value),
	})
	assert.Equal(t, []uintptr{4, 5, 6, 8, 16, 34, 50, 68, 72, 76, 92, 160, 192, 200, 204, 256, 264, 320}, []uintptr{
		unsafe.Offsetof(r.Kind), unsafe.Offsetof(r.Transport), unsafe.Offsetof(r.OnTCP), unsafe.Offsetof(r.Serial),
		unsafe.Offsetof(r.Local), unsafe.Offsetof(r.Zone), unsafe.Offsetof(r.Remote), unsafe.Offsetof(r.PeerPort),
		unsafe.Offsetof(r.FD), unsafe.Offsetof(r.Reason), unsafe.Offsetof(r.Device), unsafe.Offsetof(r.Start),
		unsafe.Offsetof(r.Read), unsafe.Offsetof(r.State), unsafe.Offsetof(r.Moves),
		unsafe.Offsetof(r.Written), unsafe.Offsetof(r.Companion), unsafe.Offsetof(r.Stream),
	})
}

func TestRowsStayWhereTheyAreAndAreUsedAgain(t *testing.T) {
	var table Table
	defer table.RemoveListener(listen(&table))
	for range 2 {
		rows := make([]*Row, 5000)
		for i := range rows {
			rows[i] = table.Add(shm)
			rows[i].Read.Add(i)
		}
		for i, r := range rows {
			require.EqualValues(t, i, r.Read.Load()-r.Start[BytesRead])
			table.Remove(r)
		}
		assert.Len(t, table.rows, 1+len(rows))
	}
}

func TestTheLastListenerTakesTheFileWithIt(t *testing.T) {
	var table Table
	rows := listen(&table)
	table.Remove(table.Add(shm))
	require.GreaterOrEqual(t, table.Descriptor(), 0)
	table.RemoveListener(rows)
	assert.Equal(t, -1, table.Descriptor())
}

func TestTotalsOutlastTheFile(t *testing.T) {
	var dialed atomic.Uint64
	table := Table{Totals: func() []Total { return []Total{{TotalDialed, "shm", &dialed}} }}
	for range 2 {
		dialed.Add(1)
		r := table.Add(shm)
		r.Written.Add(100)
		table.Remove(r)
		awaitClosed(t, &table)
	}
	defer table.RemoveListener(listen(&table))
	shown := map[string]uint64{}
	for i := range table.header.Totals {
		if total := &table.header.Totals[i]; total.Value.Load() > 0 {
			shown[Text(total.Name[:])+" "+Text(total.Label[:])] = total.Value.Load()
		}
	}
	assert.Equal(t, map[string]uint64{"dialed shm": 2, "bytes_written shm": 200}, shown)
}

func TestAnOpenTCPConnectionKeepsTheFile(t *testing.T) {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer ln.Close()
	c, err := net.DialTCP("tcp", nil, ln.Addr().(*net.TCPAddr))
	require.NoError(t, err)
	raw, err := c.SyscallConn()
	require.NoError(t, err)

	var table Table
	require.NoError(t, raw.Control(func(fd uintptr) {
		table.AddTCP(Conn{
			Kind: Dialed, Transport: settings.TCP,
			Local: c.LocalAddr().(*net.TCPAddr).AddrPort(), Remote: c.RemoteAddr().(*net.TCPAddr).AddrPort(),
		}, int(fd))
	}))
	table.RemoveListener(listen(&table))
	assert.GreaterOrEqual(t, table.Descriptor(), 0)
	require.NoError(t, c.Close())
	awaitClosed(t, &table)
}

func TestAFullTableCountsWhatItLeavesOut(t *testing.T) {
	var table Table
	defer table.RemoveListener(listen(&table))
	table.rows = table.rows[:1:2]
	last := table.Add(shm)
	require.NotNil(t, last)
	defer table.Remove(last)
	assert.Nil(t, table.Add(shm))
	assert.Nil(t, listen(&table))
	assert.EqualValues(t, 2, table.header.Unlisted.Load())
}

func TestAReaderCannotChangeTheFile(t *testing.T) {
	var table Table
	defer table.RemoveListener(listen(&table))
	file, err := os.OpenFile(fmt.Sprint("/proc/self/fd/", table.Descriptor()), os.O_RDWR, 0)
	require.NoError(t, err)
	defer file.Close()
	require.ErrorIs(t, file.Truncate(0), syscall.EPERM)
	_, err = file.WriteString("x")
	require.ErrorIs(t, err, syscall.EPERM)
}
