package shm

import (
	"context"
	"errors"
	"io"
	"net/netip"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// A proving is a listener whose proof is to echo one byte. It succeeds if that is 'y'.
type proving struct {
	*listener
	addr    netip.AddrPort
	started atomic.Int32
	addrs   atomic.Pointer[[2]netip.AddrPort] // of the last proof
}

func listenProving(t *testing.T, config transport.ListenConfig) *proving {
	t.Helper()
	if !config.Addr.IsValid() {
		config.Addr = reserve(t)
	}
	p := &proving{addr: config.Addr}
	config.Prove = func(ctx context.Context, ch transport.Channel, path transport.Path) (transport.Stream, error) {
		local, remote := ch.Addrs()
		p.addrs.Store(&[2]netip.AddrPort{local, remote})
		p.started.Add(1)
		b := make([]byte, 1)
		err := ch.Receive(ctx, b)
		if err == nil {
			err = ch.Send(b)
		}
		if b[0] != 'y' || path != nil || ch.Vouched() == (config.Verify == settings.VerifyRequire) {
			err = errors.Join(err, errors.New("not proved"))
		}
		return nil, err
	}
	ln, err := driver.Listen(config)
	require.NoError(t, err)
	t.Cleanup(func() {
		_ = ln.Close()
		expireAll(dialled) // A later test may count mappings.
		proofs.mu.Lock()
		defer proofs.mu.Unlock()
		clear(proofs.latest) // A later test may get the same port.
	})
	p.listener = ln.(*listener)
	return p
}

var requiring = transport.Config{Verify: settings.VerifyRequire}

func eachListenerVerify(t *testing.T, test func(*testing.T, transport.ListenConfig)) {
	t.Run("auto", func(t *testing.T) { test(t, transport.ListenConfig{}) })
	t.Run("require", func(t *testing.T) { test(t, transport.ListenConfig{Config: requiring}) })
}

func say(ctx context.Context, c transport.Claim, word byte) error {
	b := []byte{word}
	if err := c.Channel().Send(b); err != nil {
		return err
	}
	return c.Channel().Receive(ctx, b)
}

// dialProved dials as package sdp does, and reports whether that took a proof.
func dialProved(ctx context.Context, config transport.DialConfig) (s transport.Stream, proved bool, err error) {
	c, err := driver.Claim(ctx, config)
	if err != nil {
		return nil, false, err
	}
	if proved = c.Channel() != nil; proved {
		if err := say(ctx, c, 'y'); err != nil {
			c.Cancel()
			return nil, true, err
		}
	}
	s, err = c.Connect(ctx)
	return s, proved, err
}

// connects checks that a dial is the next that the listener accepts, and reports whether it took a proof.
func (p *proving) connects(t *testing.T, config transport.DialConfig) (proved bool) {
	t.Helper()
	if !config.Remote.IsValid() {
		config.Remote = p.addr
	}
	s, proved, err := dialProved(t.Context(), config)
	client, server := own(t, s, err), accept(t, p.listener)
	require.Equal(t, [2]netip.AddrPort{client.local, client.remote}, [2]netip.AddrPort{server.remote, server.local})
	send(t, client, []byte("x"))
	expect(t, server, []byte("x"))
	client.Close()
	server.Close()
	return proved
}

// age makes the kept proofs look older or, with a negative d, keeps a slow test from outliving them.
func age(d time.Duration) {
	proofs.mu.Lock()
	defer proofs.mu.Unlock()
	for _, p := range proofs.latest {
		p.start -= d
		p.expiry.Stop()
	}
}

func claimAt(t *testing.T, addr netip.AddrPort) *provingClaim {
	t.Helper()
	c, err := driver.Claim(t.Context(), transport.DialConfig{Remote: addr, Hooked: true})
	require.NoError(t, err)
	return c.(*provingClaim)
}

func TestClaimWithNoListenerAllocatesNothing(t *testing.T) {
	config := transport.DialConfig{Remote: reserve(t)}
	var err error
	require.Zero(t, testing.AllocsPerRun(100, func() { _, err = driver.Claim(context.Background(), config) }))
	require.ErrorIs(t, err, errNoListener)
}

func TestClaimOfAnOldListener(t *testing.T) {
	l, addr := listenUpTo(t, version1)
	_, _, err := dialProved(t.Context(), transport.DialConfig{Remote: addr})
	require.ErrorIs(t, err, transport.ErrOldListener)
	old := proving{listener: l, addr: addr}
	require.False(t, old.connects(t, transport.DialConfig{Config: transport.Config{Verify: settings.VerifyOff}}))
}

func TestWhichDialsNeedAProof(t *testing.T) {
	off := transport.Config{Verify: settings.VerifyOff}
	for name, tc := range map[string]struct {
		listen        transport.ListenConfig
		dial          transport.DialConfig
		first, second bool
	}{
		"auto":                    {first: true},
		"a dialler that is off":   {dial: transport.DialConfig{Config: off}},
		"a listener that is off":  {listen: transport.ListenConfig{Config: off}, first: true},
		"a dialler that requires": {dial: transport.DialConfig{Config: requiring}, first: true, second: true},
		"a listener that does":    {listen: transport.ListenConfig{Config: requiring}, first: true, second: true},
		"off against require":     {listen: transport.ListenConfig{Config: requiring}, dial: transport.DialConfig{Config: off}, first: true, second: true},
		"a hook":                  {dial: transport.DialConfig{Hooked: true}, first: true, second: true},
		"a shared port":           {listen: transport.ListenConfig{SharedPort: true}, first: true, second: true},
	} {
		t.Run(name, func(t *testing.T) {
			p := listenProving(t, tc.listen)
			require.Equal(t, tc.first, p.connects(t, tc.dial))
			age(-time.Hour)
			require.Equal(t, tc.second, p.connects(t, tc.dial))
		})
	}
}

func TestWhatAKeptProofStandsFor(t *testing.T) {
	port := reserve(t).Port()
	at := func(host string) netip.AddrPort { return netip.AddrPortFrom(netip.MustParseAddr(host), port) }
	p := listenProving(t, transport.ListenConfig{Addr: at("::")})
	plain := transport.DialConfig{Remote: at("127.0.0.1")}
	require.True(t, p.connects(t, transport.DialConfig{Remote: plain.Remote, Hooked: true}))
	require.True(t, p.connects(t, plain), "a hooked dial's proof is not kept")
	age(proofLifetime)
	require.True(t, p.connects(t, plain), "too old")
	age(-time.Hour)
	require.False(t, p.connects(t, plain))
	require.True(t, p.connects(t, transport.DialConfig{Remote: plain.Remote, Hooked: true}))
	require.True(t, p.connects(t, transport.DialConfig{Remote: plain.Remote, Config: requiring}))
	require.True(t, p.connects(t, transport.DialConfig{Remote: at("127.0.0.2")}), "another destination")
	require.True(t, p.connects(t, transport.DialConfig{Remote: plain.Remote, Local: netip.MustParseAddrPort("127.0.0.3:0")}), "another source")
	require.Equal(t, [2]netip.AddrPort{plain.Remote, netip.MustParseAddrPort("127.0.0.3:0")}, *p.addrs.Load())

	for _, successor := range []transport.Config{{}, requiring} {
		age(-time.Hour)
		require.NoError(t, p.Close())
		p = listenProving(t, transport.ListenConfig{Addr: at("::"), Config: successor})
		require.True(t, p.connects(t, plain), "a restarted listener")
	}
}

func TestListenerOnTheAddressProvesItselfBesideTheWildcard(t *testing.T) {
	addr := reserve(t)
	wildcard := listenProving(t, transport.ListenConfig{Addr: netip.AddrPortFrom(netip.IPv4Unspecified(), addr.Port())})
	require.True(t, wildcard.connects(t, transport.DialConfig{Remote: addr}))
	require.True(t, listenProving(t, transport.ListenConfig{Addr: addr}).connects(t, transport.DialConfig{}))
}

func TestConnectReachesOnlyTheListenerThatProvedItself(t *testing.T) {
	eachListenerVerify(t, func(t *testing.T, config transport.ListenConfig) {
		config.Backlog = 1
		p := listenProving(t, config)
		s, _, err := dialProved(t.Context(), transport.DialConfig{Remote: p.addr})
		own(t, s, err) // This fills the queue of a listener that requires the proof.
		c := claimAt(t, p.addr)
		require.NoError(t, say(t.Context(), c, 'y'))
		require.NoError(t, p.Close())
		config.Addr = p.addr
		next := listenProving(t, config)
		_, err = c.Connect(t.Context())
		require.Contains(t, []error{errNoListener, errNotAdmitted}, err)
		next.connects(t, transport.DialConfig{})
	})
	t.Run("another process has the instance's name", func(t *testing.T) {
		c := claimAt(t, listenProving(t, transport.ListenConfig{}).addr)
		require.NoError(t, say(t.Context(), c, 'y'))
		c.listener.cred.Pid++
		_, err := c.Connect(t.Context())
		require.ErrorIs(t, err, errOtherListener)
	})
}

func TestConcurrentDialsShareAProof(t *testing.T) {
	p := listenProving(t, transport.ListenConfig{})
	config := transport.DialConfig{Remote: p.addr}
	for _, succeeds := range []bool{false, true} {
		first, err := driver.Claim(t.Context(), config)
		require.NoError(t, err)
		age(-time.Hour)
		var others []<-chan error
		var needed atomic.Int32
		for range 20 {
			others = append(others, background(func() error {
				c, err := driver.Claim(t.Context(), config)
				if err == nil {
					if c.Channel() != nil {
						needed.Add(1)
					}
					defer c.Cancel()
				}
				return err
			}))
		}
		want := 20
		if succeeds {
			require.NoError(t, say(t.Context(), first, 'y'))
			s, err := first.Connect(t.Context())
			own(t, s, err)
			want = 0
		} else {
			first.Cancel()
		}
		for _, done := range others {
			require.NoError(t, result(done))
		}
		require.EqualValues(t, want, needed.Load())
	}
}

func TestDialsDoNotWaitLongForAnothersProof(t *testing.T) {
	p := listenProving(t, transport.ListenConfig{})
	stuck, err := driver.Claim(t.Context(), transport.DialConfig{Remote: p.addr})
	require.NoError(t, err)
	defer stuck.Cancel()
	age(0) // Its expiry would end the wait too.
	require.True(t, p.connects(t, transport.DialConfig{}))
}

func TestFailedAndCancelledProofsReachNoProgram(t *testing.T) {
	eachListenerVerify(t, func(t *testing.T, config transport.ListenConfig) {
		p := listenProving(t, config)
		before := descriptors(t)
		claimAt(t, p.addr).Cancel()
		for _, word := range []byte("yn") {
			c := claimAt(t, p.addr)
			require.NoError(t, say(t.Context(), c, word))
			c.Cancel()
		}
		testkit.Eventually(t, "the proofs to end", func() bool { return p.started.Load() >= 2 && len(p.prover.slots) == 0 })
		require.True(t, p.connects(t, transport.DialConfig{}))
		testkit.Eventually(t, "the descriptors to be closed", func() bool { return descriptors(t) == before })
	})
}

func TestProofWithAChosenSourcePort(t *testing.T) {
	eachListenerVerify(t, func(t *testing.T, config transport.ListenConfig) {
		p := listenProving(t, config)
		_, _, err := dialProved(t.Context(), transport.DialConfig{Remote: p.addr, Local: reserve(t)})
		require.ErrorIs(t, err, unix.EADDRINUSE)
		require.Zero(t, p.started.Load())
		local := netip.AddrPortFrom(loopback4.Next(), reserve(t).Port())
		s, proved, err := dialProved(t.Context(), transport.DialConfig{Remote: p.addr, Local: local})
		own(t, s, err)
		require.True(t, proved)
		require.Equal(t, local, accept(t, p.listener).remote)
	})
}

func TestProofsGoOnWhileTheBacklogIsFull(t *testing.T) {
	eachListenerVerify(t, func(t *testing.T, config transport.ListenConfig) {
		config.Backlog = 1
		p := listenProving(t, config)
		room := 2 // The kernel takes one more than the backlog.
		if p.prover.required() {
			room = 1
		}
		for range room {
			s, _, err := dialProved(t.Context(), transport.DialConfig{Remote: p.addr})
			own(t, s, err)
		}
		c := claimAt(t, p.addr)
		require.NoError(t, say(t.Context(), c, 'y'))
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
		defer cancel()
		_, err := c.Connect(ctx)
		require.ErrorIs(t, err, context.DeadlineExceeded)

		c = claimAt(t, p.addr)
		require.NoError(t, say(t.Context(), c, 'y'))
		var s transport.Stream
		done := background(func() (err error) { s, err = c.Connect(t.Context()); return err })
		for range room {
			accept(t, p.listener)
		}
		last := accept(t, p.listener)
		err = result(done)
		require.Equal(t, own(t, s, err).local, last.remote)
	})
}

func TestWithdrawnAdvertsSkipTheProof(t *testing.T) {
	p := listenProving(t, transport.ListenConfig{})
	p.withdrawAdverts(time.Hour, errMemoryShort)
	_, _, err := dialProved(t.Context(), transport.DialConfig{Remote: p.addr})
	require.ErrorIs(t, err, errAdvertWithdrawn)
}

func TestRequireTakesNoConnectionWithoutItsProof(t *testing.T) {
	p := listenProving(t, transport.ListenConfig{Config: requiring})
	_, err := dialFrom(t.Context(), netip.AddrPort{}, p.addr)
	require.ErrorIs(t, err, transport.ErrProofRequired)
	for _, name := range [][]byte{version1.appendListenName(nil, p.addr, 0), version2.appendListenName(nil, p.addr, 0), p.prover.greeting.instance.listenName()} {
		fd, err := newSocket()
		require.Equal(t, unix.ECONNREFUSED, connect(closeLater(t, fd, err), name), "%s", name)
	}
	_, err = listenAt(p.addr, false, 0)
	require.ErrorIs(t, err, unix.EADDRINUSE)

	sendAnyway := func(t *testing.T, c *provingClaim, src string) {
		t.Helper()
		t.Cleanup(c.Cancel)
		h := hello{version: version2, src: netip.MustParseAddrPort(src), dst: p.addr}
		require.Zero(t, bind(c.fd, h.appendDialName(nil)))
		_ = sendHello(c.fd, h, memfdWith(t, version2.fileSize(), seals)) // The listener may have hung up.
		p.connects(t, transport.DialConfig{})
		testkit.Eventually(t, "the client to be dropped", func() bool { return hungUp(c.fd) })
	}
	t.Run("in place of the proof", func(t *testing.T) { sendAnyway(t, claimAt(t, p.addr), "127.0.0.1:2000") })
	t.Run("after a failed proof", func(t *testing.T) {
		c := claimAt(t, p.addr)
		require.NoError(t, say(t.Context(), c, 'n'))
		sendAnyway(t, c, "127.0.0.1:2000")
	})
	t.Run("from another address than was proved", func(t *testing.T) {
		c := claimAt(t, p.addr)
		require.NoError(t, say(t.Context(), c, 'y'))
		require.NoError(t, c.Receive(t.Context(), make([]byte, 1)))
		sendAnyway(t, c, "127.0.0.2:2000")
	})
}

func TestProvedClientThatStallsMakesWay(t *testing.T) {
	p := listenProving(t, transport.ListenConfig{Config: requiring, Backlog: 1})
	stalled := claimAt(t, p.addr)
	defer stalled.Cancel()
	require.NoError(t, say(t.Context(), stalled, 'y'))
	require.NoError(t, stalled.Receive(t.Context(), make([]byte, 1)))
	p.mu.Lock()
	p.pending[0].expires = time.Now()
	p.mu.Unlock()
	p.connects(t, transport.DialConfig{})
	require.True(t, hungUp(stalled.fd))
}

func dialProofSocket(t *testing.T, addr netip.AddrPort) int {
	t.Helper()
	fd, err := newSocket()
	require.Zero(t, connect(closeLater(t, fd, err), proofName(version2.appendListenName(nil, addr, 0))))
	return fd
}

func TestBadRequestsGetNoProof(t *testing.T) {
	p := listenProving(t, transport.ListenConfig{})
	request := func(src string, dst netip.AddrPort) []byte {
		b := hello{version: version2, src: netip.MustParseAddrPort(src), dst: dst}.encode()
		return b[:]
	}
	good := request("127.0.0.1:2000", p.addr)
	write := func(b []byte) func(*testing.T, int) {
		return func(t *testing.T, fd int) { require.NoError(t, unix.Sendto(fd, b, 0, nil)) }
	}
	for name, ask := range map[string]func(*testing.T, int){
		"rubbish":        write(make([]byte, helloSize)),
		"foreign source": write(request("198.51.100.1:2000", p.addr)),
		"other port":     write(request("127.0.0.1:2000", netip.AddrPortFrom(loopback4, p.addr.Port()^1))),
		"a descriptor": func(t *testing.T, fd int) {
			require.NoError(t, unix.Sendmsg(fd, good, unix.UnixRights(memfdWith(t, 1, 0)), nil, 0))
		},
	} {
		t.Run(name, func(t *testing.T) {
			fd := dialProofSocket(t, p.addr)
			ask(t, fd)
			testkit.Eventually(t, "the client to be dropped", func() bool { return hungUp(fd) })
			require.True(t, nothingUnread(fd))
			require.Zero(t, p.started.Load())
		})
	}
}

func TestDescriptorPassedDuringAProofBlocksNobody(t *testing.T) {
	p := listenProving(t, transport.ListenConfig{})
	c := claimAt(t, p.addr)
	defer c.Cancel()
	passLingering(t, c.fd, []byte("y"), 0)
	require.ErrorIs(t, c.Receive(t.Context(), make([]byte, 1)), io.ErrUnexpectedEOF)
	returns(t, func() { _ = p.Close() })
}

func TestStalledProofs(t *testing.T) {
	t.Run("are bounded, and end with the listener", func(t *testing.T) {
		addr := reserve(t)
		goroutines, before := goleak.IgnoreCurrent(), descriptors(t)
		p := listenProving(t, transport.ListenConfig{Addr: addr})
		var claims []*provingClaim
		for i := range maxProofs + 10 {
			claims = append(claims, claimAt(t, addr))
			if i < maxProofs {
				_, err := claims[i].greeting(t.Context())
				require.NoError(t, err)
			}
		}
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
		defer cancel()
		waiting := claims[maxProofs]
		require.ErrorIs(t, say(ctx, waiting, 'y'), context.DeadlineExceeded)
		claims[0].Cancel()
		require.NoError(t, waiting.Receive(t.Context(), make([]byte, 1)), "a later call works")
		require.NoError(t, p.Close())
		for _, c := range claims[1:] {
			require.True(t, hungUp(c.fd))
			c.Cancel()
		}
		require.Equal(t, before, descriptors(t))
		goleak.VerifyNone(t, goroutines)
	})
	t.Run("time out", func(t *testing.T) {
		addr := reserve(t)
		l, err := newListener(transport.ListenConfig{Addr: addr, Prove: func(ctx context.Context, _ transport.Channel, _ transport.Path) (transport.Stream, error) {
			<-ctx.Done()
			return nil, ctx.Err()
		}})
		require.NoError(t, err)
		defer l.Close() //nolint:errcheck // only a second Close fails
		l.timeout = 20 * time.Millisecond
		c, silent := claimAt(t, addr), dialProofSocket(t, addr)
		defer c.Cancel()
		l.prover.start()
		testkit.Eventually(t, "both to be dropped", func() bool { return hungUp(silent) && hungUp(c.fd) })
	})
}
