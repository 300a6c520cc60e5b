package inspect

import (
	"bytes"
	"encoding/json"
	"net/netip"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/sdpnet/sdpnet/internal/conntable"
	"github.com/sdpnet/sdpnet/internal/settings"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// tableWith returns a table of a listener and a connection, with the text in every field that holds some.
func tableWith(pid int, text string) []byte {
	h := &conntable.Header{Version: conntable.Version, PID: uint32(pid)}
	copy(h.Magic[:], conntable.Magic)
	conntable.SetText(h.Totals[0].Name[:], conntable.TotalFallbacks)
	conntable.SetText(h.Totals[0].Label[:], text)
	rows := make([]conntable.Row, 2)
	for i, kind := range []conntable.Kind{conntable.Listener, conntable.Dialed} {
		r := &rows[i]
		r.Kind, r.Transport, r.Serial = kind, uint8(settings.RDMA), uint64(i)
		r.Local = conntable.Address{IP: netip.MustParseAddr("fe80::1").As16(), Port: 80}
		conntable.SetText(r.Zone[:], text)
	}
	conntable.SetText(rows[0].Note(), text)
	conntable.SetText(rows[1].Reason[:], text)
	conntable.SetText(rows[1].Device[:], text)
	return slices.Concat(h.Bytes(), conntable.RowBytes(rows))
}

const controls = "a\x1b[2J\n\u009b\u202eb"

func TestTextStaysText(t *testing.T) {
	p, err := Parse(bytes.NewReader(tableWith(1, controls)))
	require.NoError(t, err)
	const want = "a?[2J???b"
	c, l := p.Conns[0], p.Listeners[0]
	for _, got := range []string{c.Reason, c.Device, c.Local.Addr().Zone(), l.Address.Addr().Zone(), l.Lacks["rdma"]} {
		assert.Equal(t, want, got)
	}
	assert.Contains(t, p.Totals.Fallbacks, want)
}

func TestDamagedTables(t *testing.T) {
	good := tableWith(1, "")
	for want, file := range map[string][]byte{
		"no listener or connection": nil,
		"does not start with":       []byte("something else"),
		"cut short":                 good[:100],
		"use the sdpctl of":         slices.Concat(good[:8], []byte{9, 9, 9, 9}, good[12:]),
	} {
		_, err := Parse(bytes.NewReader(file))
		assert.ErrorContains(t, err, want)
	}
}

func TestARowThatStaysHalfChangedIsLeftOut(t *testing.T) {
	file := tableWith(1, "")
	copy(file[conntable.HeaderSize+conntable.RowSize:], []byte{1, 1, 1, 1})
	p, err := Parse(bytes.NewReader(file))
	require.NoError(t, err)
	assert.Len(t, p.Listeners, 1)
	assert.Empty(t, p.Conns)
}

// An endlessFile has zeros after its bytes.
type endlessFile []byte

func (f endlessFile) ReadAt(p []byte, offset int64) (int, error) {
	clear(p[copy(p, f[min(offset, int64(len(f))):]):])
	return len(p), nil
}

func TestAnEndlessTableEnds(t *testing.T) {
	p, err := Parse(endlessFile(tableWith(1, "")))
	require.NoError(t, err)
	assert.Len(t, p.Conns, 1)
}

// FuzzParse takes the header's start and the rows apart, since most of a header is padding.
func FuzzParse(f *testing.F) {
	for _, text := range []string{"", "no-listener", controls} {
		file := tableWith(1, text)
		f.Add(file[:128], file[conntable.HeaderSize:])
	}
	f.Fuzz(func(t *testing.T, header, rows []byte) {
		file := append(make([]byte, conntable.HeaderSize), rows...)
		copy(file, header)
		p, err := Parse(bytes.NewReader(file))
		if err != nil {
			require.Regexp(t, `^[ -~]+$`, err.Error())
			return
		}
		require.LessOrEqual(t, len(p.Conns)+len(p.Listeners), len(rows)/conntable.RowSize)
		// JSON has all the text, and an escape for each control character.
		var text bytes.Buffer
		encoder := json.NewEncoder(&text)
		encoder.SetEscapeHTML(false)
		require.NoError(t, encoder.Encode(p))
		require.Regexp(t, `^([ -\[\]-~]|\\["\\])+\n$`, text.String())
	})
}
