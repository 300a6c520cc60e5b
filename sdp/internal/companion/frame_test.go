package companion

import (
	"encoding/hex"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func frameBytes(t *testing.T, text string) [frameLen]byte {
	b, err := hex.DecodeString(strings.ReplaceAll(text, " ", ""))
	require.NoError(t, err)
	return [frameLen]byte(b)
}

func TestGoldenFrames(t *testing.T) {
	for text, want := range map[string]frame{
		"01 00 0000 00010000 0102030405060708": {kind: frameData, count: maxPayload, offset: 0x0102030405060708},
		"02 00 0000 00000000 7fffffffffffffff": {kind: frameEnd, offset: maxOffset - 1},
		"03 00 0000 01020304 0000000000000028": {kind: frameMove, count: 0x01020304, offset: 40},
		"04 00 0000 00000002 0000000000000100": {kind: frameLeave, count: 2, offset: 256},
		"05 00 0000 00000002 0000000000000100": {kind: frameClose, count: 2, offset: 256},
		"05 01 0000 00000002 0000000000000100": {kind: frameClose, reset: true, count: 2, offset: 256},
		"06 00 0000 00000000 0000000000000000": {kind: framePing},
	} {
		b := frameBytes(t, text)
		assert.Equal(t, b[:], want.append(nil))

		b[1], b[2], b[3] = b[1]|0xfe, 0xff, 0xff // A later release may use these.
		got, err := parseFrame(b)
		require.NoError(t, err)
		assert.Equal(t, want, got)
	}
}
