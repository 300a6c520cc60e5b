package shm

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

// rawDial connects, and leaves the hello to the caller.
func rawDial(addr netip.AddrPort) (int, hello, error) {
	fd, err := newSocket()
	if err != nil {
		return -1, hello{}, err
	}
	d := dial{fd: fd, remote: addr}
	if err = d.findAdvert(); err == nil {
		err = d.chooseSource()
	}
	if err == nil {
		err = d.connectSocket(context.Background())
	}
	return fd, d.hello, err
}

func sendHello(fd int, h hello, files ...int) error {
	b := h.encode()
	return unix.Sendmsg(fd, b[:], unix.UnixRights(files...), nil, unix.MSG_NOSIGNAL)
}

func closeLater(t *testing.T, fd int, err error) int {
	t.Helper()
	require.NoError(t, err)
	t.Cleanup(func() { _ = unix.Close(fd) })
	return fd
}

// stalledClient connects and sends nothing. It returns its socket and the hello that it owes.
func stalledClient(t *testing.T, addr netip.AddrPort) (int, hello) {
	t.Helper()
	fd, h, err := rawDial(addr)
	return closeLater(t, fd, err), h
}

func memfdWith(t *testing.T, size int64, seals int) int {
	t.Helper()
	fd, err := unix.MemfdCreate("test", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	closeLater(t, fd, err)
	require.NoError(t, unix.Ftruncate(fd, size))
	_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, seals)
	require.NoError(t, err)
	return fd
}

// expectNext checks that the listener's next connection is a new one.
func expectNext(t *testing.T, l *listener, addr netip.AddrPort) {
	t.Helper()
	a := dialTo(t, addr)
	b := accept(t, l)
	require.Equal(t, a.local, b.remote)
	a.Close()
	b.Close()
}

func TestBadMemoryIsDropped(t *testing.T) {
	good := memfdWith(t, version2.fileSize(), seals)
	plain, err := unix.Open(t.TempDir()+"/file", unix.O_RDWR|unix.O_CREAT|unix.O_CLOEXEC, 0o600)
	require.NoError(t, unix.Ftruncate(closeLater(t, plain, err), version2.fileSize()))
	for name, files := range map[string][]int{
		"none":                {},
		"two":                 {good, good},
		"many":                {good, good, good, good, good},
		"plain file":          {plain},
		"unsealed":            {memfdWith(t, version2.fileSize(), 0)},
		"shrinkable":          {memfdWith(t, version2.fileSize(), seals&^unix.F_SEAL_SHRINK)},
		"read-only":           {memfdWith(t, version2.fileSize(), seals|unix.F_SEAL_WRITE)},
		"short":               {memfdWith(t, pageSize, seals)},
		"the other version's": {memfdWith(t, version1.fileSize(), seals)},
		"long":                {memfdWith(t, 2*version2.fileSize(), seals)},
	} {
		t.Run(name, func(t *testing.T) {
			l, addr := listen(t)
			fd, h := stalledClient(t, addr)
			before := descriptors(t)
			require.NoError(t, sendHello(fd, h, files...))
			expectNext(t, l, addr)
			require.True(t, hungUp(fd))
			require.Equal(t, before, descriptors(t))
		})
	}
}

func TestFalseAddressesAreDropped(t *testing.T) {
	addr := reserve(t)
	l := listenOn(t, addr, false, 0)
	at := netip.MustParseAddrPort
	for name, c := range map[string]struct {
		h                 hello
		unnamed, accepted bool
	}{
		"true, with unknown features": {h: hello{version: version2, features: 1 << 31, src: at("127.0.0.1:2000"), dst: addr}, accepted: true},
		"unknown version":             {h: hello{version: 3, src: at("127.0.0.1:2003"), dst: addr}},
		"pair not reserved":           {h: hello{version: version2, src: at("127.0.0.1:2001"), dst: addr}, unnamed: true},
		"foreign source":              {h: hello{version: version2, src: at("198.51.100.1:2000"), dst: addr}},
		"privileged source":           {h: hello{version: version2, src: at("127.0.0.1:1023"), dst: addr}},
		"mixed families":              {h: hello{version: version2, src: at("[::1]:2000"), dst: addr}},
		"needless zone":               {h: hello{version: version2, src: at("127.0.0.1:2002"), dst: addr, zone: 1}},
		"other address":               {h: hello{version: version2, src: at("127.0.0.1:2000"), dst: netip.AddrPortFrom(loopback4.Next(), addr.Port())}},
		"other port":                  {h: hello{version: version2, src: at("127.0.0.1:2000"), dst: netip.AddrPortFrom(loopback4, addr.Port()^1)}},
	} {
		t.Run(name, func(t *testing.T) {
			fd := sendClaim(t, addr, c.h, !c.unnamed)
			if c.accepted {
				require.Equal(t, c.h.src, accept(t, l).remote)
			}
			expectNext(t, l, addr)
			require.Equal(t, !c.accepted, hungUp(fd))
		})
	}
}

// sendClaim sends any hello to the abstract name of addr.
func sendClaim(t *testing.T, addr netip.AddrPort, h hello, named bool) int {
	t.Helper()
	fd, err := newSocket()
	require.Zero(t, connect(closeLater(t, fd, err), version2.appendListenName(nil, addr, 0)))
	if named {
		require.Zero(t, bind(fd, h.appendDialName(nil)))
	}
	require.NoError(t, sendHello(fd, h, memfdWith(t, version2.fileSize(), seals)))
	return fd
}

func TestUnknownVersionIsNotFound(t *testing.T) {
	addr := reserve(t)
	fd, err := newSocket()
	require.Zero(t, bind(closeLater(t, fd, err), []byte("\x00sdpnet/3/"+addr.String())))
	require.NoError(t, unix.Listen(fd, 1))
	advert, err := unixSocket(unix.SOCK_DGRAM)
	require.Zero(t, bind(closeLater(t, advert, err), []byte("\x00sdpnet/3/"+addr.String()+"?")))
	_, err = dialFrom(t.Context(), netip.AddrPort{}, addr)
	require.ErrorIs(t, err, errNoListener)
}

func TestFailingDialLeavesNoTrace(t *testing.T) {
	addr, before := reserve(t), descriptors(t)
	var err error
	require.Zero(t, testing.AllocsPerRun(100, func() { _, err = dialFrom(context.Background(), netip.AddrPort{}, addr) }))
	require.ErrorIs(t, err, errNoListener)
	require.Equal(t, before, descriptors(t))
}

func TestStalledClients(t *testing.T) {
	t.Run("are bounded and delay nobody", func(t *testing.T) {
		l, addr := listen(t)
		l.timeout = time.Hour
		oldest, _ := stalledClient(t, addr)
		for i := range maxPending + 10 {
			stalledClient(t, addr)
			if i%100 == 0 { // somaxconn may be small
				expectNext(t, l, addr)
			}
		}
		slow, h := stalledClient(t, addr)
		expectNext(t, l, addr)
		require.Len(t, l.pending, maxPending)
		require.True(t, hungUp(oldest))
		require.NoError(t, sendHello(slow, h, memfdWith(t, version2.fileSize(), seals)))
		require.Equal(t, h.src, accept(t, l).remote)
	})
	t.Run("time out", func(t *testing.T) {
		l, addr := listen(t)
		l.timeout = 10 * time.Millisecond
		done := background(func() error { _, err := l.Accept(); return err })
		for range 2 {
			fd, _ := stalledClient(t, addr)
			testkit.Eventually(t, "the stalled client to be dropped", func() bool { return hungUp(fd) })
		}
		require.NoError(t, l.Close())
		require.ErrorIs(t, result(done), net.ErrClosed)
	})
}

func TestListenerClose(t *testing.T) {
	l, addr := listen(t)
	a, b := dialTo(t, addr), accept(t, l)
	queued := dialTo(t, addr)
	require.NoError(t, l.Close())
	require.ErrorIs(t, l.Close(), net.ErrClosed)
	_, err := l.Accept()
	require.ErrorIs(t, err, net.ErrClosed)
	expectEnd(t, queued, unix.ECONNRESET)
	_, err = dialFrom(t.Context(), netip.AddrPort{}, addr)
	require.ErrorIs(t, err, errNoListener)
	expectNext(t, listenOn(t, addr, false, 0), addr)
	send(t, a, payload)
	expect(t, b, payload)
}

func TestFullBacklogMakesDialWait(t *testing.T) {
	addr := reserve(t)
	l := listenOn(t, addr, false, 1)
	first := dialTo(t, addr)
	send(t, first, payload)
	first.Close()
	dialTo(t, addr)

	before := descriptors(t)
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	_, err := dialFrom(ctx, netip.AddrPort{}, addr)
	require.ErrorIs(t, err, context.DeadlineExceeded)
	require.Equal(t, before, descriptors(t))

	done := background(func() error {
		s, err := dialFrom(t.Context(), netip.AddrPort{}, addr)
		if err == nil {
			s.Close()
		}
		return err
	})
	time.Sleep(5 * time.Millisecond)
	require.Empty(t, done)
	c := accept(t, l)
	expect(t, c, payload)
	expectEnd(t, c, io.EOF)
	require.NoError(t, result(done))
}

// exhaust uses up the descriptors, and returns a function that frees one.
func exhaust(t *testing.T) (free func()) {
	t.Helper()
	var old unix.Rlimit
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &old))
	require.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: uint64(descriptors(t) + 32), Max: old.Max}))
	var held []int
	free = func() {
		closeSocket(held[0])
		held = held[1:]
	}
	t.Cleanup(func() {
		for len(held) > 0 {
			free()
		}
		require.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &old))
	})
	sweeper.running.Lock() // A descriptor that a sweep had open would be free afterwards.
	defer sweeper.running.Unlock()
	for {
		fd, err := newSocket()
		if errors.Is(err, unix.EMFILE) {
			return free
		}
		require.NoError(t, err)
		held = append(held, fd)
	}
}

func TestOutOfDescriptors(t *testing.T) {
	t.Run("Accept keeps the connection", func(t *testing.T) {
		l, addr := listen(t)
		send(t, dialTo(t, addr), payload)
		free := exhaust(t)
		for range 2 { // for the socket, and then for the memfd
			for range 2 {
				_, err := l.Accept()
				require.ErrorIs(t, err, unix.EMFILE)
			}
			free()
		}
		expect(t, accept(t, l), payload)
	})
	t.Run("stalled clients make way", func(t *testing.T) {
		l, addr := listen(t)
		stalledClient(t, addr)
		stalledClient(t, addr)
		expectNext(t, l, addr)
		a := dialTo(t, addr)
		exhaust(t)
		require.Equal(t, a.local, accept(t, l).remote)
	})
	t.Run("Dial", func(t *testing.T) {
		l, addr := listen(t)
		free := exhaust(t)
		for range 2 {
			_, err := dialFrom(t.Context(), netip.AddrPort{}, addr)
			require.ErrorIs(t, err, unix.EMFILE)
			free()
		}
		free()
		expectNext(t, l, addr)
	})
	t.Run("the spare socket makes way for Accept", func(t *testing.T) {
		l, addr := listen(t)
		free := exhaust(t)
		for range 3 { // the spare socket, the connection's, and the memfd
			free()
		}
		c, err := dialWithFallback(t.Context(), addr)
		require.NoError(t, err)
		defer c.Close()
		require.Equal(t, c.(*conn).local, accept(t, l).remote)
	})
}
