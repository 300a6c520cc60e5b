package sdpwire

import (
	"encoding/hex"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func unhex(t testing.TB, s string) []byte {
	b, err := hex.DecodeString(strings.ReplaceAll(s, " ", ""))
	require.NoError(t, err)
	return b
}

// These bytes are version 1 of the wire format. They never change.
const (
	goldenHello  = "00 00 000c 0000002c 00000000 00000000 00040000 00 00 0000 0000000000000000 5344504e 01 01 00 00 00000000"
	goldenProbe  = "00 00 0000 0000002c 00000000 00000000 00000000 00 00 0000 0000000000000000 5344504e 01 01 01 00 00000000"
	goldenDeep   = "00 00 000c 0000002c 00000000 00000000 00040000 00 00 0400 0000000000000000 5344504e 01 01 00 00 00000000"
	goldenMove   = "00 00 000c 00000038 00000000 00000000 00040000 00 00 0000 0000000000000000 5344504e 01 01 00 00 00000005 0102030405060708 090a0b0c"
	goldenHeader = "02 80 0014 00000020 01020304 05060708 090a0b0c 02 03 0000 000000ffe4000001"
)

func fresh() Machine {
	m := NewMachine(&Standard)
	for m.RecvsToPost() > 0 {
		m.Posted(0)
	}
	return m
}

func TestGoldenBytes(t *testing.T) {
	m := fresh()
	assert.Equal(t, unhex(t, goldenHello), m.Hello(KindHello).Bytes())
	assert.Equal(t, unhex(t, "01"+goldenHello[2:]), m.Hello(KindHelloAck).Bytes())
	assert.Equal(t, unhex(t, goldenProbe), Hello{Newest: Version, Oldest: Version, Probe: true}.Bytes())
	assert.Equal(t, []int{512, 4160, 16448, 65600},
		[]int{Class(0).BufferSize(), Class(1).BufferSize(), Class(2).BufferSize(), Class(3).BufferSize()})

	want := Header{KindDisConn, flagConfirm, 20, 32, 0x01020304, 0x05060708, 0x090a0b0c, 2, 3, 0xffe4000001}
	b := make([]byte, HeaderLen)
	want.Put(b)
	assert.Equal(t, unhex(t, goldenHeader), b)
	var got Header
	require.NoError(t, got.Parse(b))
	assert.Equal(t, want, got)
}

func TestGoldenHelloOfAPath(t *testing.T) {
	m := fresh()
	want := m.Hello(KindHello)
	want.Features, want.Token, want.Number = FeatureMTU|FeatureMove, Token{1, 2, 3, 4, 5, 6, 7, 8}, 0x090a0b0c
	b := unhex(t, goldenMove)
	assert.Equal(t, b, want.Bytes())
	got, err := ParseHello(b, KindHello)
	require.NoError(t, err)
	want.Len = movableLen
	assert.Equal(t, want, got)

	b[7] = helloLen // What follows is then padding.
	got, err = ParseHello(b, KindHello)
	require.NoError(t, err)
	assert.Zero(t, got.Token)
	assert.Zero(t, got.Number)
}

func TestHelloFromANewerPeer(t *testing.T) {
	b := append(unhex(t, goldenHello), make([]byte, 12)...)
	b[7], b[36], b[38], b[40], b[50] = 56, 9, 0xf0, 0xff, 0xaa // length, version, flags, features, a new field
	h, err := ParseHello(b, KindHello)
	require.NoError(t, err)
	assert.False(t, h.Probe)

	b[37] = 2
	_, err = ParseHello(b, KindHello)
	require.ErrorIs(t, err, ErrNoCommonVersion)
}

func TestReservedBytesAreIgnored(t *testing.T) {
	hello, err := ParseHello(unhex(t, goldenDeep), KindHello)
	require.NoError(t, err)
	m := fresh()
	m.Start(hello)
	assert.Equal(t, unhex(t, "01"+goldenHello[2:]), m.Hello(KindHelloAck).Bytes())
}

func TestGoldenSizesWithTheLargestClass(t *testing.T) {
	m := fresh()
	hello := m.Hello(KindHelloAck)
	hello.Features = FeatureLarge
	assert.Equal(t, unhex(t, "00000010"), hello.Bytes()[40:])
	m.Start(hello)
	for _, c := range []Class{4, 3, 0, 1} {
		m.Posted(c)
	}
	var p Post
	require.True(t, m.Next(&p, 0))
	assert.EqualValues(t, 0o1034_000000000000, p.Header.Sizes)
	assert.Equal(t, 262208, Class(4).BufferSize())
}

func TestAnyAbove(t *testing.T) {
	for _, f := range []*sizeFormat{&twoBits, &threeBits} {
		for at := range f.bufs {
			for class := range Class(1 << f.bits) {
				for keep := range f.top + 1 {
					sizes := uint64(keep) * f.ones &^ (f.mask(1) << (f.bits * uint(at)))
					sizes |= uint64(class) << (f.bits * uint(at))
					require.Equal(t, class > keep, f.anyAbove(sizes, keep), "%#o above %d", sizes, keep)
				}
			}
		}
	}
}

func TestBadHellos(t *testing.T) {
	for want, corrupt := range map[string]func(b []byte) []byte{
		"magic":          func(b []byte) []byte { return b[:20] },
		"magic number":   func(b []byte) []byte { b[33] = 0; return b },
		"length 200":     func(b []byte) []byte { b[7] = 200; return b },
		"message id":     func(b []byte) []byte { b[0] = 0xff; return b },
		"sequence":       func(b []byte) []byte { b[11] = 1; return b },
		"count 4 is":     func(b []byte) []byte { b[3] = 4; return b },
		"count 33 is":    func(b []byte) []byte { b[3] = 33; return b },
		"window":         func(b []byte) []byte { b[16] = 0x7f; return b },
		"buffer class 4": func(b []byte) []byte { b[20] = 4; return b },
		"large receives": func(b []byte) []byte { b[31], b[43] = 1, FeatureLarge; return b },
		"more than 21":   func(b []byte) []byte { b[3], b[43] = 22, FeatureLarge; return b },
	} {
		_, err := ParseHello(corrupt(unhex(t, goldenHello)), KindHello)
		require.ErrorIs(t, err, syscall.EPROTO, want)
		assert.ErrorContains(t, err, want)
	}
}

// pair returns an acceptor, and the first message of its dialler.
func pair() (Machine, Header) {
	dialler, acceptor := fresh(), fresh()
	acceptor.Start(dialler.Hello(KindHello))
	dialler.Start(acceptor.Hello(KindHelloAck))
	var p Post
	dialler.Next(&p, 0)
	return acceptor, p.Header
}

func TestBadMessages(t *testing.T) {
	for want, corrupt := range map[string]func(m *Machine, h *Header){
		"sequence number 2":  func(_ *Machine, h *Header) { h.Seq++ },
		"without credit":     func(m *Machine, _ *Header) { m.advertisedLimit = 0 },
		"message id 0xfe":    func(_ *Machine, h *Header) { h.Kind = 0xfe },
		"carries 1 bytes":    func(_ *Machine, h *Header) { h.Kind = KindDisConn; h.Len++ },
		"after its end":      func(m *Machine, h *Header) { m.peerEnded = true; h.Len++ },
		"overrun a window":   func(m *Machine, h *Header) { m.advertisedWindow = 3; h.Len += 4 },
		"acknowledgement 1 ": func(_ *Machine, h *Header) { h.Ack = 1 },
		"takes back":         func(_ *Machine, h *Header) { h.Bufs-- },
		"changed size":       func(_ *Machine, h *Header) { h.Sizes = 4 },
		"class above 3":      func(_ *Machine, h *Header) { h.Want = 4 },
		"class above 4":      func(m *Machine, h *Header) { m.f = &threeBits; h.Bufs++; h.Sizes = 5 << 36 },
		"22 is over 21":      func(m *Machine, h *Header) { m.f = &threeBits; h.Bufs = 22 },
		"to 262143":          func(_ *Machine, h *Header) { h.Window-- },
		"to 1073741825":      func(_ *Machine, h *Header) { h.Window = MaxWindow + 1 },
	} {
		m, h := pair()
		corrupt(&m, &h)
		before := m
		err := m.Receive(&h)
		require.ErrorIs(t, err, syscall.EPROTO, want)
		require.ErrorContains(t, err, want)
		assert.Equal(t, before, m)
	}
}

func FuzzHello(f *testing.F) {
	for _, s := range []string{goldenHello, goldenDeep, goldenProbe, goldenMove, strings.Replace(goldenMove, "00000038", "00000034", 1)} {
		f.Add(unhex(f, s))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		if h, err := ParseHello(data, KindHello); err == nil {
			again, err := ParseHello(h.Bytes(), KindHello)
			require.NoError(t, err)
			if h.Len = helloLen; h.Features&FeatureMove != 0 {
				h.Len = movableLen
			}
			require.Equal(t, h, again)
		}
	})
}

// FuzzMessages feeds a machine a run of headers while its program writes.
func FuzzMessages(f *testing.F) {
	_, first := pair()
	seed := make([]byte, 2*HeaderLen)
	first.Put(seed)
	first.Seq, first.Ack, first.Len = 2, 1, 100
	first.Put(seed[HeaderLen:])
	f.Add(seed, false)
	f.Add(seed, true)
	f.Fuzz(func(t *testing.T, data []byte, large bool) {
		m, _ := pair()
		if large {
			m.f = &threeBits
		}
		for ; len(data) >= HeaderLen; data = data[HeaderLen:] {
			message := make([]byte, max(data[7], HeaderLen))
			copy(message, data[:HeaderLen])
			var h Header
			if h.Parse(message) != nil || m.Receive(&h) != nil {
				return
			}
			m.Posted(0)
			require.GreaterOrEqual(t, m.Available(), 0)
			if n := m.Available(); n > 0 {
				m.Append(min(n, 100), 0, false)
			}
			for p := (Post{}); m.Next(&p, 64); {
				require.GreaterOrEqual(t, m.credit(), 1, "the credit for the end was spent")
				require.LessOrEqual(t, ahead(m.seq, m.acked), MaxBufs)
				m.Completed(p.ID)
			}
		}
	})
}
