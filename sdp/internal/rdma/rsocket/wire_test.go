package rsocket

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"math"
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

// librdmacmBytes is laid out as librdmacm's hello is, with its default sizes.
const librdmacmBytes = "01 02 0180 000000 00  0000556677889900 00000a0b 00000002  00007f0102030000 00000c0d 00010000"

var librdmacmHello = hello{credits: 384, table: entry{0x556677889900, 0xa0b, 2}, first: entry{0x7f0102030000, 0xc0d, 65536}}

func TestHelloBytes(t *testing.T) {
	h, err := parseHello(unhex(t, librdmacmBytes))
	require.NoError(t, err)
	assert.Equal(t, librdmacmHello, h)

	h.ours, h.bigEndian = true, true
	assert.Equal(t, unhex(t, "01 81"+librdmacmBytes[5:]), h.bytes())
}

func TestUnknownFlagsAndPaddingAreIgnored(t *testing.T) {
	b := append(unhex(t, librdmacmBytes), bytes.Repeat([]byte{0xee}, 156)...)
	b[1] = 0x7e
	copy(b[4:8], "junk")
	h, err := parseHello(b)
	require.NoError(t, err)
	assert.Equal(t, librdmacmHello, h)
}

func TestBadHellos(t *testing.T) {
	with := func(change func(*hello)) []byte {
		h := librdmacmHello
		change(&h)
		return h.bytes()
	}
	for want, b := range map[string][]byte{
		"hello of 0 bytes":      nil,
		"hello of 39 bytes":     librdmacmHello.bytes()[:39],
		"version 2":             unhex(t, "02"+librdmacmBytes[2:]),
		"no credits":            with(func(h *hello) { h.credits = 0 }),
		"table of 1 entries":    with(func(h *hello) { h.table.length = 1 }),
		"table of 2 entries":    with(func(h *hello) { h.table.addr = math.MaxUint64 - 20 }),
		"buffer of 0 bytes":     with(func(h *hello) { h.first.length = 0 }),
		"buffer of 65536 bytes": with(func(h *hello) { h.first.addr = math.MaxUint64 - 20 }),
	} {
		_, err := parseHello(b)
		assert.ErrorIs(t, err, syscall.EPROTO)
		assert.ErrorContains(t, err, want)
	}
}

func TestEntryAndMessageBytes(t *testing.T) {
	for bigEndian, want := range map[bool]string{
		false: "00000302017f0000 0d0c0000 00000100",
		true:  "00007f0102030000 00000c0d 00010000",
	} {
		b := make([]byte, entryLen)
		librdmacmHello.first.put(b, byteOrder(bigEndian))
		assert.Equal(t, unhex(t, want), b)
	}
	l := newLedger(librdmacmHello)
	l.taken = math.MaxUint16 - 27
	assert.Equal(t, []message{0x80000064, 0xe0000000, 0xe0000002}, []message{l.grant(), msgDisconnect, msgShutdown})
}

func FuzzHello(f *testing.F) {
	f.Add(unhex(f, librdmacmBytes))
	f.Fuzz(func(t *testing.T, b []byte) {
		h, err := parseHello(b)
		if err != nil {
			require.ErrorIs(t, err, syscall.EPROTO)
			return
		}
		again, err := parseHello(h.bytes())
		require.NoError(t, err)
		require.Equal(t, h, again)
		require.Equal(t, b[8:helloLen], h.bytes()[8:])
		l := newLedger(h)
		require.Positive(t, l.room())
	})
}

// A step is a message, the length of its write, what the peer puts in the table,
// and how much we then read and write.
const stepLen = 8 + entryLen + 4

func step(m message, written uint32, e entry) []byte {
	b := make([]byte, stepLen)
	binary.BigEndian.PutUint32(b, uint32(m))
	binary.BigEndian.PutUint32(b[4:], written)
	e.put(b[8:], binary.NativeEndian)
	copy(b[8+entryLen:], "\xff\xff\xff\xff")
	return b
}

// Whatever the peer says, the unread bytes stay within the ring, and we write
// only within what it advertised.
func FuzzMessages(f *testing.F) {
	f.Add(bytes.Join([][]byte{
		step(100, 100, entry{}), step(halfSize-100, halfSize-100, entry{}),
		step(opGrant|385, entryLen, entry{4096, 7, 10}), step(msgShutdown, 0, entry{}), step(msgDisconnect, 0, entry{}),
	}, nil))
	f.Fuzz(func(t *testing.T, steps []byte) {
		l, table, offered := newLedger(librdmacmHello), make([]byte, tableSlots*entryLen), []entry{librdmacmHello.first}
		for ; len(steps) >= stepLen; steps = steps[stepLen:] {
			m, written := message(binary.BigEndian.Uint32(steps)), binary.BigEndian.Uint32(steps[4:])
			copy(table, bytes.Repeat(steps[8:][:entryLen], tableSlots))
			if err := l.receive(m, written, table); err != nil {
				require.ErrorIs(t, err, syscall.EPROTO)
				return
			}
			if m>>29 == 4 && written > 0 {
				offered = append(offered, parseEntry(steps[8:], binary.NativeEndian))
			}
			require.LessOrEqual(t, l.received, l.advertised)
			require.LessOrEqual(t, l.advertised, l.read+ringSize)
			require.LessOrEqual(t, l.credits(), int(librdmacmHello.credits))

			l.read += uint64(min(l.Unread(), int(binary.BigEndian.Uint16(steps[stepLen-4:]))))
			if l.grantDue() {
				if l.grant(); l.halfFree() {
					l.advertise()
				}
			}
			if n := min(l.room(), int(binary.BigEndian.Uint16(steps[stepLen-2:]))); n > 0 {
				addr, rkey := l.spend(n)
				e := &offered[0]
				require.Equal(t, entry{e.addr, e.rkey, 0}, entry{addr, rkey, 0})
				require.LessOrEqual(t, uint32(n), e.length)
				if e.addr, e.length = e.addr+uint64(n), e.length-uint32(n); e.length == 0 {
					offered = offered[1:]
				}
			}
		}
	})
}

func TestCreditIsEnforcedAcrossTheWrap(t *testing.T) {
	l := newLedger(librdmacmHello)
	for range 3 << 16 {
		require.NoError(t, l.receive(1, 1, nil))
		l.read++
		if l.grantDue() {
			if l.grant(); l.halfFree() {
				l.advertise()
			}
		}
	}
	l.grant()
	for range ourCredits {
		require.NoError(t, l.receive(1, 1, nil))
	}
	require.ErrorContains(t, l.receive(1, 1, nil), "without a credit")
}

func TestUnreadBytesAreNeverAdvertised(t *testing.T) {
	l := newLedger(librdmacmHello)
	l.advertise()
	require.NoError(t, l.receive(halfSize, halfSize, nil))
	require.NoError(t, l.receive(halfSize, halfSize, nil))
	l.read = halfSize - 1
	require.False(t, l.halfFree())
	require.ErrorContains(t, l.receive(1, 1, nil), "room for 0")
}

// librdmacm adds in 32 bits, so its limit can have bit 16 set.
func TestThePeersLimitWraps(t *testing.T) {
	l := newLedger(librdmacmHello)
	l.sent, l.limit = math.MaxUint16-9, math.MaxUint16
	require.NoError(t, l.receive(opGrant|(math.MaxUint16-9+384), 0, nil))
	require.Equal(t, 384-8, l.credits())
}
