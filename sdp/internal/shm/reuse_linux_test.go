package shm

import (
	"encoding/binary"
	"errors"
	"io"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// expireAll does what the cache's timer would do once all its mappings are due.
func expireAll(mc *memoryCache) {
	mc.mu.Lock()
	for i := range mc.kept {
		mc.kept[i].expires = 0
	}
	mc.mu.Unlock()
	mc.expire()
}

func (mc *memoryCache) size() int {
	mc.mu.Lock()
	defer mc.mu.Unlock()
	return len(mc.kept)
}

// listenReusing returns a listener that has a kept proof. Closed connections' memory is kept for d.
func listenReusing(t *testing.T, d time.Duration) *proving {
	t.Helper()
	was := keepTime
	keepTime = d
	t.Cleanup(func() { keepTime = was })
	p := listenProving(t, transport.ListenConfig{})
	require.True(t, p.connects(t, transport.DialConfig{}))
	require.Zero(t, p.kept.size(), "a lone dial leaves nothing behind")
	age(-time.Hour)
	// The prover closes its socket in its own time, and a test may count descriptors.
	testkit.Eventually(t, "the proof to end", func() bool { return len(p.prover.slots) == 0 })
	return p
}

func (p *proving) dial(t *testing.T) *conn {
	t.Helper()
	s, _, err := dialProved(t.Context(), transport.DialConfig{Remote: p.addr})
	return own(t, s, err)
}

func sameMapping(a, b *conn) bool { return &a.mem[0] == &b.mem[0] }

func TestTheNextConnectionGetsTheMemoryWiped(t *testing.T) {
	p := listenReusing(t, time.Hour)
	fds, maps := descriptors(t), mappings(t)
	a, b := p.dial(t), accept(t, p.listener)
	for i, end := range []func(*conn){(*conn).Close, (*conn).Abort, (*conn).Close} {
		data := testkit.Pattern(i, firstBytes)
		send(t, a, data)
		send(t, b, data)
		expect(t, b, data)
		expect(t, a, data)
		a.Tune(transport.Tuning{ReadBuffer: 1})
		end(a)
		end(b)
		require.Equal(t, p.kept.kept[0].ticket, binary.NativeEndian.Uint64(a.mem[10240+280:]))
		require.Equal(t, fds, descriptors(t))

		nextA := p.dial(t)
		require.Equal(t, pageSize, resident(t, nextA)/max(unix.Getpagesize()/pageSize, 1))
		require.Equal(t, make([]byte, pageSize), []byte(nextA.mem[8192:][:pageSize]))
		nextB := accept(t, p.listener)
		require.True(t, sameMapping(a, nextA) && sameMapping(b, nextB))
		require.Equal(t, maps+2, mappings(t))
		a, b = nextA, nextB
	}
	// It is as good as new for a connection that needs all of it.
	fillUp(t, a)
	expect(t, b, make([]byte, version2.capacity()))
}

func TestMemoryIsNotReusedWhileEitherEndMayTouchIt(t *testing.T) {
	for name, end := range map[string]func(t *testing.T, a, b *conn){
		"the acceptor is open": func(_ *testing.T, a, _ *conn) { a.Close() },
		"the dialler is open":  func(_ *testing.T, _, b *conn) { b.Close() },
		"a loan is out": func(t *testing.T, a, b *conn) {
			send(t, a, []byte("lent"))
			loan, err := b.Peek()
			require.NoError(t, err)
			a.Close()
			b.Close()
			t.Cleanup(func() {
				assert.Equal(t, "lent", string(loan))
				b.Consume(0)
			})
		},
	} {
		t.Run(name, func(t *testing.T) {
			p := listenReusing(t, time.Hour)
			a, b := p.dial(t), accept(t, p.listener)
			end(t, a, b)
			require.False(t, sameMapping(a, p.dial(t)))
			require.False(t, sameMapping(b, accept(t, p.listener)))
		})
	}
}

func TestOnlyMemoryOfOnePageIsKept(t *testing.T) {
	p := listenReusing(t, time.Hour)
	for _, size := range []int{firstBytes + 1, 2 * smallSize} {
		a, b := p.dial(t), accept(t, p.listener)
		send(t, b, make([]byte, size))
		expect(t, a, make([]byte, size))
		a.Close()
		b.Close()
		require.Zero(t, dialled.size()+p.kept.size())
	}
}

func TestMemoryGoesToNoOtherListener(t *testing.T) {
	p, other := listenReusing(t, time.Hour), listenReusing(t, time.Hour)
	p.connects(t, transport.DialConfig{})
	other.connects(t, transport.DialConfig{})
	require.Equal(t, 2, dialled.size())
}

func TestKeptMemoryIsBoundedAndGoes(t *testing.T) {
	p := listenReusing(t, time.Hour)
	maps := mappings(t)
	var all []*conn
	for range maxKept + 2 {
		all = append(all, p.dial(t), accept(t, p.listener))
	}
	late := all[len(all)-1]
	for _, c := range all[:len(all)-1] {
		c.Close()
	}
	require.Equal(t, maps+2*maxKept+1, mappings(t))
	require.NoError(t, p.Close())
	late.Close()
	expireAll(dialled)
	require.Equal(t, maps, mappings(t))

	p = listenReusing(t, time.Millisecond)
	p.connects(t, transport.DialConfig{})
	testkit.Eventually(t, "the timers to unmap it", func() bool { return mappings(t) == maps })
}

func TestWhoeverTakesTheTicketDecides(t *testing.T) {
	t.Run("the listener", func(t *testing.T) {
		p := listenReusing(t, time.Hour)
		p.connects(t, transport.DialConfig{})
		expireAll(&p.kept)
		require.Zero(t, p.kept.size())
		p.connects(t, transport.DialConfig{})
		require.Equal(t, 2, dialled.size(), "the second had new memory")
	})
	t.Run("a dialler that waits for Accept", func(t *testing.T) {
		p := listenReusing(t, time.Hour)
		p.connects(t, transport.DialConfig{})
		a := p.dial(t)
		require.Zero(t, dialled.size())
		send(t, a, []byte("early"))
		a.Close()
		expireAll(&p.kept)
		expireAll(dialled)
		b := accept(t, p.listener)
		expect(t, b, []byte("early"))
		expectEnd(t, b, io.EOF)
	})
	t.Run("a dialler that stalls and gives up", func(t *testing.T) {
		p := listenReusing(t, time.Hour)
		p.connects(t, transport.DialConfig{})
		fd, _ := stalledClient(t, p.addr)
		require.True(t, dialled.kept[0].mem.takeTicket(p.kept.kept[0].ticket))
		expectNext(t, p.listener, p.addr) // This makes it pending.
		expireAll(&p.kept)
		require.Equal(t, 1, p.kept.size())
		shutdown(fd)
		expectNext(t, p.listener, p.addr)
		expireAll(&p.kept)
		require.Zero(t, p.kept.size())
	})
}

func TestFalseTicketsAreDropped(t *testing.T) {
	p := listenReusing(t, time.Hour)
	p.connects(t, transport.DialConfig{})
	ticket := p.kept.kept[0].ticket
	for name, tc := range map[string]struct {
		change func(*hello)
		want   error
	}{
		"another number":    {func(h *hello) { h.ticket ^= 2 }, errBadTicket},
		"the other version": {func(h *hello) { h.version = version1 }, errBadMemory},
		"a false address":   {func(h *hello) { h.src = h.dst }, errBadAddress},
	} {
		fd, h := stalledClient(t, p.addr)
		h.ticket = ticket
		tc.change(&h)
		require.NoError(t, sendTicket(fd, h))
		expectNext(t, p.listener, p.addr)
		require.True(t, hungUp(fd), name)
		require.ErrorIs(t, p.lastFailure, tc.want, name)
	}
	for _, first := range []bool{true, false} {
		fd, h := stalledClient(t, p.addr)
		h.ticket = ticket
		require.NoError(t, sendTicket(fd, h))
		if first {
			require.Equal(t, h.src, accept(t, p.listener).remote)
		}
		expectNext(t, p.listener, p.addr)
		require.Equal(t, !first, hungUp(fd), "a ticket is good for one connection")
	}
}

func sendTicket(fd int, h hello) error {
	b := h.encode()
	return unix.Sendmsg(fd, b[:], nil, nil, unix.MSG_NOSIGNAL)
}

// The memory is kept for about as long as a connection takes, so that dials race with the timers.
func TestReuseRacesWithExpiry(t *testing.T) {
	p := listenReusing(t, 300*time.Microsecond)
	maps := mappings(t)
	var servers, clients sync.WaitGroup
	servers.Go(func() {
		for {
			s, err := p.Accept()
			if err != nil {
				return
			}
			servers.Go(func() {
				defer s.Close()
				_, _ = io.Copy(rw(s), rw(s))
			})
		}
	})
	for client := range 3 {
		clients.Go(func() {
			for i := range 200 {
				s, _, err := dialProved(t.Context(), transport.DialConfig{Remote: p.addr})
				if !assert.NoError(t, err) {
					return
				}
				data := testkit.Pattern(client<<8|i, 1+i)
				_, err = rw(s).Write(data)
				err = errors.Join(err, s.CloseWrite())
				got, readErr := io.ReadAll(rw(s))
				s.Close()
				if !assert.NoError(t, errors.Join(err, readErr)) || !assert.Equal(t, data, got) {
					return
				}
			}
		})
	}
	clients.Wait()
	require.NoError(t, p.Close())
	servers.Wait()
	expireAll(dialled)
	require.Equal(t, maps, mappings(t))
}
