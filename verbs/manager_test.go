//go:build linux && cgo

package verbs

import (
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

func TestDevices(t *testing.T) {
	ip := deviceAddr(t, "SDP_TEST_ADDR")
	_, client, _ := pair(t)
	infos := must(Devices())(t)
	i := slices.IndexFunc(infos, func(info DeviceInfo) bool { return info.Name == client.Device().Name() })
	require.GreaterOrEqual(t, i, 0)
	info := infos[i]
	require.NoError(t, info.Err)
	assert.Equal(t, client.qp.Inline(), info.Inline)
	assert.GreaterOrEqual(t, info.Limits.QPDepth, depth)
	assert.True(t, slices.ContainsFunc(info.Ports, func(p PortInfo) bool { return p.State == "active" && slices.Contains(p.Addrs, ip) }), "%+v", info)
	if testkit.InGuest() {
		assert.Equal(t, []any{"rxe", true, false, ""}, []any{info.Driver, info.Software, info.IWARP, info.OnCard})
		port := info.Ports[0]
		assert.Equal(t, []any{"Ethernet", "eth0", 4096}, []any{port.LinkLayer, port.Interface, port.MTU})
		assert.GreaterOrEqual(t, info.Inline, wantInline)
	}
}

func TestConnect(t *testing.T) {
	for _, tc := range []struct{ name, variable, bind string }{
		{"IPv4", "SDP_TEST_ADDR", ""}, {"IPv6", "SDP_TEST_ADDR6", ""},
		{"wildcard", "SDP_TEST_ADDR", "0.0.0.0"}, {"dual stack", "SDP_TEST_ADDR", "::"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			ip := deviceAddr(t, tc.variable)
			bind := ip
			if tc.bind != "" {
				bind = netip.MustParseAddr(tc.bind)
			}
			m := own(Open())(t)
			listener := listen(t, m, bind)
			assert.Equal(t, tc.bind != "", listener.Device() == nil)
			client, server := connect(t, m, listener, ip)
			assert.Same(t, client.Device(), server.Device())
			assert.Equal(t, netip.AddrPortFrom(ip, listener.LocalAddr().Port()), client.RemoteAddr())
			assert.Equal(t, client.RemoteAddr(), server.LocalAddr())
			assert.Equal(t, client.LocalAddr(), server.RemoteAddr())
			require.NoError(t, server.Notify())
			exchange(t, client, server)

			require.NoError(t, server.qp.PostRecv([]RecvRequest{{ID: 9}}))
			require.NoError(t, client.Disconnect())
			require.Same(t, server.ID, await(t, m, EventDisconnected).ID)
			require.NoError(t, server.Disconnect())
			require.Equal(t, []Completion{{ID: 9, Status: StatusFlushed}}, server.completions(t, 1))
		})
	}
}

func TestBindErrors(t *testing.T) {
	ip := deviceAddr(t, "SDP_TEST_ADDR")
	m := own(Open())(t)
	bind := func(ip netip.Addr, port uint16) error {
		return own(m.NewID())(t).Bind(netip.AddrPortFrom(ip, port), false)
	}
	both := []netip.Addr{ip, netip.IPv4Unspecified()}
	for _, first := range both {
		port := listen(t, m, first).LocalAddr().Port()
		for _, second := range both {
			assert.ErrorIs(t, bind(second, port), unix.EADDRINUSE, "%v after %v", second, first)
		}
	}
	assert.ErrorIs(t, bind(netip.MustParseAddr("198.51.100.9"), 4000), unix.EADDRNOTAVAIL)
	assert.ErrorContains(t, bind(netip.IPv6Loopback(), 0), "address of an RDMA interface")
	assert.ErrorIs(t, bind(netip.Addr{}, 0), unix.EINVAL)
}

func TestReject(t *testing.T) {
	ip := deviceAddr(t, "SDP_TEST_ADDR")
	m := own(Open())(t)
	client := request(t, m, listen(t, m, ip).LocalAddr())
	id := own(await(t, m, EventConnectRequest).ID, nil)(t)
	require.ErrorIs(t, id.Reject(make([]byte, maxRejectData+1)), unix.EINVAL)
	require.NoError(t, id.Reject([]byte("no")))
	event := await(t, m, EventRejected)
	require.Same(t, client.ID, event.ID)
	require.Equal(t, "no", string(event.PrivateData[:2]))
}

// forget does the first half of Close, which is all that a racing fetch sees.
func forget(id *ID) {
	id.manager.mu.Lock()
	defer id.manager.mu.Unlock()
	delete(id.manager.ids, id.handle)
}

func TestEventsOfClosedIDs(t *testing.T) {
	ip := deviceAddr(t, "SDP_TEST_ADDR")
	m := own(Open())(t)
	listener, closing := listen(t, m, ip), own(m.NewID())(t)
	forget(listener)
	forget(closing)
	require.NoError(t, closing.ResolveAddr(netip.AddrPort{}, listener.LocalAddr(), testkit.Timeout))
	client := request(t, m, listener.LocalAddr())
	require.Same(t, client.ID, await(t, m, EventRejected).ID)
	require.Len(t, m.ids, 1, "the request's id must be gone")
}

func TestCloseRacesWithEvents(t *testing.T) {
	ip := deviceAddr(t, "SDP_TEST_ADDR")
	dialler, acceptor := own(Open())(t), own(Open())(t)
	listener := listen(t, acceptor, ip)
	var clients []*end
	for range 12 {
		clients = append(clients, newEnd(t, resolve(t, dialler, listener.LocalAddr()), 1))
	}
	var wg sync.WaitGroup
	for _, m := range []*Manager{dialler, acceptor} {
		wg.Go(func() {
			for {
				event, err := m.Next()
				if err != nil {
					assert.ErrorIs(t, err, os.ErrClosed)
					return
				}
				if event.Type == EventConnectRequest {
					assert.NoError(t, event.ID.Close())
				}
			}
		})
	}
	for i, client := range clients {
		require.NoError(t, client.Connect(ConnParams{}))
		if i == len(clients)/2 {
			require.NoError(t, listener.Close())
		}
		client.close(t)
	}
	require.NoError(t, dialler.Close())
	require.NoError(t, acceptor.Close())
	wg.Wait()
	assert.Empty(t, dialler.ids)
	assert.Empty(t, acceptor.ids)
}

func TestMisuse(t *testing.T) {
	m, client, server := pair(t)
	bare := own(m.NewID())(t)
	assert.ErrorIs(t, bare.Connect(ConnParams{}), unix.EINVAL)
	assert.ErrorIs(t, bare.Accept(ConnParams{}), unix.EINVAL)
	assert.ErrorIs(t, bare.ResolveRoute(testkit.Timeout), unix.EINVAL)
	assert.ErrorIs(t, bare.Disconnect(), unix.EINVAL)
	assert.ErrorContains(t, client.Connect(ConnParams{PrivateData: make([]byte, 57)}), "56 fit")
	_, err := bare.NewQP(client.pd, client.cq, QPConfig{1, 1})
	assert.ErrorIs(t, err, unix.EINVAL)
	_, err = resolve(t, m, server.LocalAddr()).NewQP(client.pd, client.cq, QPConfig{1 << 30, 1})
	assert.ErrorContains(t, err, "depths")
	_, err = client.channel.NewCQ(1<<30, 0, 1)
	assert.ErrorContains(t, err, "size")
	assert.ErrorIs(t, client.qp.PostSend([]SendRequest{{Op: 9}}), unix.EINVAL)

	assert.ErrorIs(t, client.Close(), unix.EBUSY)
	assert.ErrorIs(t, client.cq.Close(), unix.EBUSY)
	assert.ErrorIs(t, client.pd.Close(), unix.EBUSY)
	exchange(t, client, server)

	client.close(t)
	_, registerErr := client.pd.Register(client.mem, AccessLocal)
	_, cqErr := client.channel.NewCQ(1, 0, 1)
	_, nextErr := client.channel.Next(make([]uint64, 1))
	_, pollErr := client.cq.Poll(make([]Completion, 1))
	for _, err := range []error{
		registerErr, cqErr, nextErr, pollErr, client.cq.Arm(), client.Disconnect(),
		client.qp.PostSend(nil), client.qp.PostRecv(nil), client.qp.Close(), client.mr.Close(), client.Close(),
	} {
		assert.ErrorIs(t, err, os.ErrClosed)
	}
}

func TestChildrenInheritNothing(t *testing.T) {
	_, client, _ := pair(t)
	own(client.Device().Watch())(t)
	listing := string(must(exec.Command("ls", "-l", "/proc/self/fd/").Output())(t))
	require.Contains(t, listing, "pipe:")
	require.NotRegexp(t, "infiniband|anon_inode", listing)
}

func TestNothingLeaks(t *testing.T) {
	deviceAddr(t, "SDP_TEST_ADDR")
	cycle := func(t *testing.T) {
		_, client, _ := pair(t)
		own(client.Device().Watch())(t)
		must(Devices())(t)
	}
	t.Run("warm-up", cycle)
	before := must(os.ReadDir("/proc/self/fd"))(t)
	t.Run("again", cycle)
	require.Len(t, must(os.ReadDir("/proc/self/fd"))(t), len(before))
}

func TestMigrateTakesAWaitingEventAlong(t *testing.T) {
	ip := deviceAddr(t, "SDP_TEST_ADDR")
	from, to := own(Open())(t), own(Open())(t)
	listener := listen(t, from, ip)
	id := own(from.NewID())(t)
	got := make(chan Event, 1)
	go func() {
		defer closeAtTimeout(to.events)()
		event, _ := to.Next()
		got <- event
	}()
	require.NoError(t, id.ResolveAddr(netip.AddrPort{}, listener.LocalAddr(), testkit.Timeout))
	testkit.Eventually(t, "the event to wait", func() bool {
		n, _ := unix.Poll([]unix.PollFd{{Fd: int32(from.fd), Events: unix.POLLIN}}, 0)
		return n > 0
	})
	require.NoError(t, id.Migrate(to))
	assert.Equal(t, Event{Type: EventAddrResolved, ID: id}, <-got)

	// The id no longer needs the manager that made it.
	require.NoError(t, listener.Close())
	require.NoError(t, from.Close())
	require.ErrorIs(t, id.Migrate(from), os.ErrClosed)
	require.NoError(t, id.ResolveRoute(testkit.Timeout))
	await(t, to, EventRouteResolved)
}

func TestRelaxedOrderingIsHarmlessWhereThereIsNone(t *testing.T) {
	_, client, server := pair(t)
	server.mr = own(server.pd.Register(server.mem, AccessLocalRelaxed))(t)
	exchange(t, client, server)
}
