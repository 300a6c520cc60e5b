package shm

import (
	"context"
	"fmt"
	"io"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

const benchSpin = 20000

// serveChild takes one client at a time. Its first byte says what to do.
func serveChild(addr netip.AddrPort) {
	l, err := listenAt(addr, false, 0)
	must(err)
	fmt.Println("listening")
	for buf := make([]byte, 64<<10); ; {
		s, err := l.Accept()
		must(err)
		c, job := blocking{s, benchSpin}, make([]byte, 1)
		_, err = c.Read(job)
		if job[0] == 'p' {
			c.spin = 0
		}
		for n := 0; err == nil; {
			if n, err = c.Read(buf); n > 0 && job[0] != 'd' {
				_, err = c.Write(buf[:n])
			}
		}
		s.Close()
	}
}

func benchServer(b *testing.B) netip.AddrPort {
	b.Helper()
	addr := reserve(b)
	require.Equal(b, "listening", startChild(b, "serve", addr).line(b))
	b.ReportAllocs()
	return addr
}

func roundTrip(c blocking, buf []byte) {
	_, err := c.Write(buf)
	must(err)
	for n, k := 0, 0; n < len(buf); n += k {
		k, err = c.Read(buf[n:])
		must(err)
	}
}

func BenchmarkRoundTrip(b *testing.B) {
	for job, spin := range map[string]int{"spinning": benchSpin, "parking": 0} {
		b.Run(job, func(b *testing.B) {
			c, buf := blocking{dialTo(b, benchServer(b)), spin}, make([]byte, 64)
			send(b, c.s, []byte(job[:1]))
			for b.Loop() {
				roundTrip(c, buf)
			}
		})
	}
}

func BenchmarkOneWay(b *testing.B) {
	for _, size := range []int{64, 4 << 10, 64 << 10, 4 << 20} {
		b.Run(fmt.Sprint(size), func(b *testing.B) {
			c, buf := blocking{dialTo(b, benchServer(b)), benchSpin}, testkit.Pattern(6, size)
			send(b, c.s, []byte("d"))
			b.SetBytes(int64(size))
			for b.Loop() {
				_, err := c.Write(buf)
				must(err)
			}
			require.NoError(b, c.s.CloseWrite())
			expectEnd(b, c.s, io.EOF)
		})
	}
}

func BenchmarkConnect(b *testing.B) {
	addr, buf := benchServer(b), make([]byte, 64)
	for b.Loop() {
		s := childDial(addr)
		send(b, s, []byte("p"))
		roundTrip(rw(s), buf)
		s.Close()
	}
}

func BenchmarkFailingDial(b *testing.B) {
	addr := reserve(b)
	b.ReportAllocs()
	var s transport.Stream
	var err error
	for b.Loop() {
		s, err = dialFrom(context.Background(), netip.AddrPort{}, addr)
	}
	require.Nil(b, s)
	require.ErrorIs(b, err, errNoListener)
}
