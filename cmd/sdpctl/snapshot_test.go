package main

import (
	"bytes"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"
	"unicode"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/sdp"
	"github.com/sdpnet/sdpnet/verbs"
)

func TestSnapshotOfACard(t *testing.T) {
	const dir = deviceClass + "/mlx5_0/"
	h := files{
		"proc/sys/kernel/osrelease": "6.8.0-40", "proc/self/maps": mapped("1.3.44.0"),
		dir + "fw_ver": "22.39.1002", dir + "board_id": "MT_0000000359", dir + "device/vendor": "0x15b3", dir + "device/device": "0x101d",
		dir + "device/driver/module/version": "24.04-0.6.6", dir + "ports/1/rate": "100 Gb/sec (2X HDR)",
		dir + "ports/1/hw_counters/packet_seq_err": "12", dir + "ports/1/counters/link_downed": "1", dir + "ports/1/counters/odd": "N/A",
	}.host()
	card := mlx5
	card.Ports = []verbs.PortInfo{{Number: 1, Addrs: []netip.Addr{netip.MustParseAddr("192.0.2.1")}}}
	facts := h.facts([]verbs.DeviceInfo{card})
	assert.Empty(t, h.snapshot(facts, nil).Port)

	var wire bytes.Buffer
	require.NoError(t, h.snapshot(facts, &net.TCPAddr{IP: net.ParseIP("192.0.2.1"), Port: 80}).write(&wire))
	s, err := readSnapshot(&wire)
	require.NoError(t, err)
	assert.Equal(t, "link_downed 1, packet_seq_err 12", s.Counters.group("port"))
	for _, want := range []string{
		"kernel 6.8.0-40", "44.0 (libibverbs.so.1.14.44.0, librdmacm.so.1.3.44.0)", "port in use  mlx5_0/1",
		"driver mlx5_core 24.04-0.6.6, firmware 22.39.1002, PCI id 15b3:101d, board MT_0000000359, rate 100 Gb/sec (2X HDR)",
	} {
		assert.Contains(t, textOf(&s), want)
	}
}

func TestQualifyJSON(t *testing.T) {
	host := &snapshot{
		hostFacts: hostFacts{
			Sdpnet: "v1", Go: "go1", System: "linux/arm64", Kernel: "6", CPUs: 2, PageSize: 65536, RDMACore: "44.0", Libraries: []string{"lib"},
			Settings: map[string]string{"SDP_TOS": "106"}, Doctor: doctorReport{OK: true},
			Devices: []deviceFacts{{device{Name: "d"}, "15b3:101d", "board", "fw", "1.0", []string{"fast"}}},
		},
		Port: "d/1", Usage: usage{1, 2, 3, 4, 5}, Counters: counters{"moves.stall": 1}, Listening: []listening{{sdp.RDMA, true, ""}}, Errors: []string{"oops"},
	}
	var got strings.Builder
	r := qualifyReport{true, "192.0.2.1:80", sdp.RDMA, time.Unix(0, 0).UTC(), hosts{Client: host}, []check{{Name: "churn", Status: statusOK}}, nil}
	require.NoError(t, (&output{stdout: &got, json: true}).finish(r, true))
	assert.JSONEq(t, `{"ok": true, "address": "192.0.2.1:80", "transport": "rdma", "start": "1970-01-01T00:00:00Z", "server": null,
	"parts": [{"name": "churn", "status": "ok", "detail": ""}],
	"client": {"sdpnet": "v1", "go": "go1", "system": "linux/arm64", "kernel": "6", "cpus": 2, "page_size_bytes": 65536,
		"rdma_core": "44.0", "libraries": ["lib"], "settings": {"SDP_TOS": "106"}, "doctor": {"ok": true, "checks": null},
		"devices": [{"name": "d", "driver": "", "software": false, "iwarp": false, "inline_bytes": 0, "ports": null,
			"pci_id": "15b3:101d", "board": "board", "firmware": "fw", "driver_version": "1.0", "rates": ["fast"]}],
		"port": "d/1", "usage": {"connections": 1, "queue_pairs": 2, "descriptors": 3, "goroutines": 4, "pinned_bytes": 5},
		"counters": {"moves.stall": 1}, "listening": [{"transport": "rdma", "ok": true}], "errors": ["oops"]}}`, got.String())
}

const hostileSnapshot = `{"kernel": "a\u001b[2Jb\nok  forged\\n\"", "errors": ["` + "\u009b\u202e\x7f\xff" + `"], "counters": {"x\r": 1},
	"devices": [{"name": "\t", "ports": [{"addresses": ["2001:db8::1%\u0007"]}]}], "doctor": {"checks": [{"status": "\f", "fix": ["\b"]}]}}`

func TestPeerTextStaysText(t *testing.T) {
	s, err := readSnapshot(strings.NewReader(hostileSnapshot))
	require.NoError(t, err)
	assert.Equal(t, `a [2Jb ok  forged\n"`, s.Kernel)

	_, err = readSnapshot(strings.NewReader(`{"kernel": "` + strings.Repeat("x", maxSnapshot) + `"}`))
	assert.ErrorContains(t, err, "over 256 KiB")

	wide := `{"doctor": {"checks": [{"name": "` + strings.Repeat("x", 10000) + `"}` + strings.Repeat(`,{"detail": "x"}`, 1000) + `]}}`
	s, err = readSnapshot(strings.NewReader(wide))
	require.NoError(t, err)
	assert.Less(t, len(textOf(&s)), 100<<10, "one long name must not widen every row")
}

func FuzzSnapshot(f *testing.F) {
	f.Add(hostileSnapshot)
	f.Add(`{"listening": [{"transport": "\u001b"}], "settings": null}`)
	f.Fuzz(func(t *testing.T, text string) {
		s, err := readSnapshot(strings.NewReader(text))
		printed := strings.ReplaceAll(textOf(&s), "\n", "") + explain(err)
		assert.Equal(t, -1, strings.IndexFunc(printed, func(r rune) bool { return !unicode.IsPrint(r) }), "%q", printed)
	})
}
