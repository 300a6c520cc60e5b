package shm

import (
	"encoding/hex"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

var goldenHello = hello{
	version:  version1,
	features: 0x01020304,
	src:      netip.MustParseAddrPort("127.0.0.1:61000"),
	dst:      netip.MustParseAddrPort("127.0.0.2:8080"),
}

func TestGoldenHello(t *testing.T) {
	b := goldenHello.encode()
	require.Equal(t, "5344504d"+"0001"+"0000"+"01020304"+"ee48"+"1f90"+
		"00000000000000000000ffff7f000001"+"00000000000000000000ffff7f000002"+
		"00000000"+"000000000000000000000000", hex.EncodeToString(b[:]))
	b[6], b[63] = 1, 1 // reserved bytes are ignored
	got, err := parseHello(b[:])
	require.NoError(t, err)
	require.Equal(t, goldenHello, got)

	got.version, b[5], b[6], b[63] = version2, 2, 0, 0
	require.Equal(t, b, got.encode(), "version 2 differs only in its number")

	got.ticket = 0x0102030405060708
	b = got.encode()
	require.Equal(t, "0102030405060708"+"00000000", hex.EncodeToString(b[52:]))
	again, err := parseHello(b[:])
	require.NoError(t, err)
	require.Equal(t, got, again)
	b[5] = 1
	again, err = parseHello(b[:])
	require.NoError(t, err)
	require.Equal(t, goldenHello, again, "version 1 has no ticket")
	require.Equal(t, 1, featureReuse)
}

var goldenGreeting = greeting{proofRequired | portShared, instance{0: 0xab, 15: 0xcd}}

func TestGoldenGreeting(t *testing.T) {
	b := goldenGreeting.encode()
	require.Equal(t, "53445047"+"00000003"+"ab0000000000000000000000000000cd", hex.EncodeToString(b[:]))
	require.EqualValues(t, 1, proofRequired)
}

func TestGoldenNames(t *testing.T) {
	require.Equal(t, "\x00sdpnet/1/127.0.0.2:8080", string(version1.appendListenName(nil, goldenHello.dst, 0)))
	require.Equal(t, "\x00sdpnet/1/[fe80::1]:80%3", string(version1.appendListenName(nil, netip.MustParseAddrPort("[fe80::1]:80"), 3)))
	require.Equal(t, "\x00sdpnet/1/127.0.0.1:61000>127.0.0.2:8080", string(goldenHello.appendDialName(nil)))
	require.Equal(t, "\x00sdpnet/1/127.0.0.2:8080?", string(advertName(version1.appendListenName(nil, goldenHello.dst, 0))))
	require.Equal(t, "\x00sdpnet/2/127.0.0.2:8080", string(version2.appendListenName(nil, goldenHello.dst, 0)))
	require.Equal(t, "\x00sdpnet/2/127.0.0.2:8080!", string(proofName(version2.appendListenName(nil, goldenHello.dst, 0))))
	require.Equal(t, "\x00sdpnet/2/#ab0000000000000000000000000000cd", string(goldenGreeting.instance.listenName()))
	longest := netip.MustParseAddrPort("[1111:2222:3333:4444:5555:6666:7777:8888]:65535")
	require.LessOrEqual(t, len(hello{src: longest, dst: longest}.appendDialName(nil)), maxName)
}

func TestGoldenLayout(t *testing.T) { eachVersion(t, testGoldenLayout) }

func testGoldenLayout(t *testing.T, v version) {
	a, b := pairOf(t, v)
	require.Len(t, a.mem, 544768)
	for _, end := range []struct {
		from, to             *conn
		header, small, large int
		state                string
	}{{a, b, 9728, 8192, 20480, "02"}, {b, a, 10240, 10752, 282624, "03"}} {
		big := testkit.Pattern(5, 0x3000)
		send(t, end.from, []byte("hi"))
		send(t, end.from, big)
		expect(t, end.to, append([]byte("hi"), big...))
		send(t, end.from, big[1:])
		require.NoError(t, end.from.CloseWrite())
		end.from.arm(1)
		at := func(offset, n int) string { return hex.EncodeToString(a.mem[offset:][:n]) }
		require.Equal(t, "6869", at(end.small, 2))
		require.Equal(t, hex.EncodeToString(big[1:9]), at(end.large, 8))
		require.Equal(t, "02000000"+"ff5f0000"+"00300000", at(end.header, 12))
		require.Equal(t, "02000000"+"00300000", at(9728+10240-end.header+128, 8))
		require.Equal(t, end.state+"000000"+"00000000"+"01000000", at(end.header+256, 12))
	}
}

func TestGoldenOverflow(t *testing.T) {
	require.EqualValues(t, 544768, version1.fileSize())
	require.EqualValues(t, 8409088, version2.fileSize())
	a, b := pair(t)
	for _, end := range []struct {
		from, to         *conn
		header, overflow int
	}{{a, b, 9728, 544768}, {b, a, 10240, 4476928}} {
		data := testkit.Pattern(7, 0x48000)
		send(t, end.from, data)
		expect(t, end.to, data[:0x8000])
		send(t, end.from, []byte("hi")) // into block 0, which has just come free
		end.from.Tune(transport.Tuning{ReadBuffer: 0x123456})
		end.from.arm(transport.Out)
		at := func(offset, n int) string { return hex.EncodeToString(end.from.out.overflow.view[offset:][:n]) }
		require.Equal(t, "00000300"+"56341200", at(end.header+268, 8))
		require.Equal(t, "000102030405060708"+"00", at(end.header+384, 10))
		require.Equal(t, hex.EncodeToString(data[0x40000:][:8]), at(end.overflow, 8))
		expect(t, end.to, append(data[0x8000:], "hi"...))
	}
}

func TestVersion1LeavesTheNewFieldsAlone(t *testing.T) {
	a, b := pairOf(t, version1)
	fillUp(t, a)
	a.Tune(transport.Tuning{ReadBuffer: 1})
	a.arm(transport.Out)
	require.Equal(t, make([]byte, 512-268), []byte(b.mem[9728+268:10240]))
}

func FuzzHello(f *testing.F) {
	golden := goldenHello.encode()
	f.Add(golden[:])
	f.Add(golden[:20])
	f.Fuzz(func(t *testing.T, b []byte) {
		h, err := parseHello(b)
		if err != nil {
			return
		}
		again := h.encode()
		require.Equal(t, b[:6], again[:6])
		require.Equal(t, b[8:52], again[8:52])
		require.Equal(t, h.src.Addr().BitLen(), h.dst.Addr().BitLen())
		require.GreaterOrEqual(t, h.src.Port(), uint16(firstUnprivilegedPort))
	})
}

func FuzzGreeting(f *testing.F) {
	golden := goldenGreeting.encode()
	f.Add(golden[:])
	f.Add(golden[:10])
	f.Add(make([]byte, greetingSize))
	f.Fuzz(func(t *testing.T, b []byte) {
		g, err := parseGreeting(b)
		if err != nil {
			require.ErrorIs(t, err, errBadGreeting)
			return
		}
		again := g.encode()
		require.Equal(t, b, again[:])
		require.Regexp(t, "^\x00sdpnet/2/#[0-9a-f]{32}$", string(g.instance.listenName()))
	})
}

func FuzzFindAttr(f *testing.F) {
	f.Add(appendAttr(appendAttr(nil, 1, []byte("skip")), 2, []byte("want")))
	f.Fuzz(func(t *testing.T, b []byte) {
		require.Contains(t, string(b), string(findAttr(b, 2)))
	})
}
