package shm

import (
	"net"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

func TestDrainServesALateHelloAndDropsASilentClient(t *testing.T) {
	before := descriptors(t)
	t.Run("drain", func(t *testing.T) {
		l, addr := listen(t)
		queued := dialTo(t, addr)
		late, h := stalledClient(t, addr)
		silent, _ := stalledClient(t, addr)
		l.Drain()
		successor := listenOn(t, addr, false, 0)
		require.NoError(t, sendHello(late, h, memfdWith(t, version2.fileSize(), seals)))
		require.Equal(t, queued.local, accept(t, l).remote)
		require.Equal(t, h.src, accept(t, l).remote)
		_, err := l.Accept()
		require.ErrorIs(t, err, net.ErrClosed)
		require.True(t, hungUp(silent))
		require.NoError(t, l.Close())
		expectNext(t, successor, addr)
	})
	testkit.Eventually(t, "the descriptors to be closed", func() bool { return descriptors(t) <= before })
}

func TestDrainWithoutDescriptorsKeepsTheBacklog(t *testing.T) {
	l, addr := listen(t)
	clients := []*conn{dialTo(t, addr), dialTo(t, addr)}
	var limit unix.Rlimit
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	require.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Max: limit.Max}))
	l.Drain()
	require.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &limit))
	require.Empty(t, l.pending)

	for _, c := range clients {
		require.Equal(t, c.local, accept(t, l).remote)
	}
	_, err := l.Accept()
	require.ErrorIs(t, err, net.ErrClosed)
	listenOn(t, addr, false, 0)
}
