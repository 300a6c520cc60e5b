package inspect

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/conntable"
	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/internal/testkit"
)

// show gives this process a table with the bytes.
func show(t *testing.T, content []byte) {
	fd, err := unix.MemfdCreate(conntable.FileName, unix.MFD_CLOEXEC)
	require.NoError(t, err)
	file := os.NewFile(uintptr(fd), "")
	t.Cleanup(func() { _ = file.Close() })
	_, err = file.Write(content)
	require.NoError(t, err)
}

// A child has its parent's table between fork and exec.
func TestAnotherProcessesTableIsPassedOver(t *testing.T) {
	show(t, tableWith(os.Getpid()+1, ""))
	_, err := One(os.Getpid())
	require.ErrorIs(t, err, ErrNoTable)
}

func TestTheCommandStaysText(t *testing.T) {
	show(t, tableWith(os.Getpid(), ""))
	name, err := os.ReadFile("/proc/self/comm")
	require.NoError(t, err)
	require.NoError(t, os.WriteFile("/proc/self/comm", []byte("\x1b[2J\nTgid:\t1"), 0))
	defer func() { assert.NoError(t, os.WriteFile("/proc/self/comm", name[:len(name)-1], 0)) }()

	p, err := One(os.Getpid())
	require.NoError(t, err)
	assert.Equal(t, `?[2J\nTgid:?1`, p.Command)
	assert.Equal(t, os.Getpid(), p.PID)
}

// The descriptor may have been replaced since its name was read. To open a pipe could wait for ever.
func TestOnlyAMemfdIsOpened(t *testing.T) {
	r, w, err := os.Pipe()
	require.NoError(t, errors.Join(err, w.Close()))
	defer r.Close()
	descriptors, err := os.Open("/proc/self/fd")
	require.NoError(t, err)
	defer descriptors.Close()
	_, err = openMemfd(descriptors, fmt.Sprint(r.Fd()))
	require.ErrorIs(t, err, os.ErrNotExist)
}

func TestALookThatHangsIsGivenUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, err := within(patience, 42, func(int) (*table, error) {
			<-t.Context().Done()
			return nil, ErrNoTable
		})
		require.EqualError(t, err, "process 42: the kernel has not shown its descriptors after 10s")
	})
}

func TestRowsAreWholeWhileConnectionsComeAndGo(t *testing.T) {
	var table conntable.Table
	defer table.RemoveListener(table.AddListener(netip.AddrPort{}, settings.TCP.Only(), []string{""}))
	var (
		churning sync.WaitGroup
		done     atomic.Bool
	)
	defer churning.Wait()
	defer done.Store(true)
	churning.Go(func() {
		var open []*conntable.Row
		for port := uint16(0); !done.Load(); port++ {
			addr := netip.AddrPortFrom(netip.IPv6Loopback(), port)
			row := table.Add(conntable.Conn{Kind: conntable.Dialed, Transport: settings.RDMA, Local: addr, Remote: addr, Reason: fmt.Sprint(port)})
			row.Read.Add(1)
			if open = append(open, row); len(open) > 100 {
				table.Remove(open[0])
				open = open[1:]
			}
		}
		for _, row := range open {
			table.Remove(row)
		}
	})
	var total uint64
	for seen, end := 0, time.Now().Add(testkit.Timeout); seen < 10_000 || total < 100_000; {
		require.True(t, time.Now().Before(end), "only %d rows have been seen", seen)
		p, err := One(os.Getpid())
		require.NoError(t, err)
		for _, c := range p.Conns {
			require.Equal(t, c.Local, c.Remote)
			require.Equal(t, fmt.Sprint(c.Local.Port()), c.Reason)
		}
		require.GreaterOrEqual(t, p.Totals.BytesRead["rdma"], total, "a counter has fallen")
		seen, total = seen+len(p.Conns), p.Totals.BytesRead["rdma"]
	}
}

func TestProcNetAgreesWithSockDiag(t *testing.T) {
	namespace, err := os.Open("/proc/self/ns/net")
	require.NoError(t, err)
	defer namespace.Close()
	var stat unix.Stat_t
	require.NoError(t, unix.Fstat(int(namespace.Fd()), &stat))

	for _, address := range []string{"127.0.0.1:0", "[::1]:0"} {
		ln, err := net.Listen("tcp", address)
		require.NoError(t, err)
		defer ln.Close()
		client, err := net.Dial("tcp", ln.Addr().String())
		require.NoError(t, err)
		defer client.Close()
		server, err := ln.Accept()
		require.NoError(t, err)
		defer server.Close()
		_, err = client.Write(make([]byte, 100))
		require.NoError(t, err)
		_, err = io.ReadFull(server, make([]byte, 30))
		require.NoError(t, err)

		// The kernel may skip a socket while others come and go.
		find := func(list func() ([]socket, error)) (found socket) {
			testkit.Eventually(t, "the socket to be listed", func() bool {
				sockets, err := list()
				require.NoError(t, err)
				i := slices.IndexFunc(sockets, func(s socket) bool { return s.local.String() == ln.Addr().String() })
				if i >= 0 {
					found = sockets[i]
				}
				return i >= 0
			})
			return found
		}
		want := find(func() ([]socket, error) { return readProcNet(os.Getpid()) })
		assert.EqualValues(t, 70, want.unread)
		assert.Equal(t, client.LocalAddr().String(), want.remote.String())
		want.counted, want.received = true, 100
		assert.Equal(t, want, find(func() ([]socket, error) { return askSockDiag(namespace, stat.Ino) }))
	}
}

func TestALookReadsABoundedNumberOfEachUsersRows(t *testing.T) {
	show(t, tableWith(os.Getpid(), "")) // which has two rows
	budget := newRowBudget()
	budget.taken[fmt.Sprint(os.Getuid())] = rowsPerUser - 3
	first, err := budget.openTable(os.Getpid())
	require.NoError(t, err)
	first.close()

	_, err = budget.openTable(os.Getpid())
	require.ErrorContains(t, err, "more than 1048576 rows in all")
	require.NoError(t, budget.take(fmt.Sprint(os.Getuid()+1), 1<<40), "another user's, of which only MaxRows are read")
}
