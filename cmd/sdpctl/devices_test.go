package main

import (
	"errors"
	"net/netip"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/verbs"
)

// assertOutput holds a report to its text, and to the JSON that scripts rely on.
func assertOutput(t *testing.T, r report, text, json string) {
	t.Helper()
	var gotText, gotJSON strings.Builder
	require.NoError(t, (&output{stdout: &gotText}).finish(r, true))
	require.NoError(t, (&output{stdout: &gotJSON, json: true}).finish(r, true))
	assert.Equal(t, strings.TrimPrefix(text, "\n"), gotText.String())
	assert.JSONEq(t, json, gotJSON.String())
}

func TestDevicesOutput(t *testing.T) {
	addrs := []netip.Addr{netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("fe80::1%eth0")}
	assertOutput(t, newDevicesReport([]verbs.DeviceInfo{
		{Name: "mlx5_0", Driver: "mlx5_core", Inline: 236, Ports: []verbs.PortInfo{
			{Number: 1, LinkLayer: "Ethernet", State: "active", Interface: "eth0", Addrs: addrs, MTU: 1024},
			{Number: 2, LinkLayer: "InfiniBand", State: "down"},
		}},
		{Name: "siw0", Driver: "siw", Software: true, IWARP: true, OnCard: "mlx5_0", Err: errors.New("no provider"),
			Ports: []verbs.PortInfo{{Number: 1, LinkLayer: "Ethernet", State: "active", Interface: "eth0"}}},
	}, nil), `
DEVICE  DRIVER     KIND      PORT  LINK            STATE   INTERFACE  MTU   INLINE  ADDRESSES
mlx5_0  mlx5_core  card      1     Ethernet        active  eth0       1024  236     192.0.2.1
mlx5_0  mlx5_core  card      2     InfiniBand      down    -          -     236     -
siw0    siw        software  1     Ethernet/iWARP  active  eth0       -     -       -

siw0 is a software device on a port of the card mlx5_0, and may take the card's traffic

siw0 can't be used: no provider
`, `{"devices": [
	{"name": "mlx5_0", "driver": "mlx5_core", "software": false, "iwarp": false, "inline_bytes": 236, "ports": [
		{"number": 1, "link_layer": "Ethernet", "state": "active", "interface": "eth0", "addresses": ["192.0.2.1", "fe80::1%eth0"], "mtu": 1024},
		{"number": 2, "link_layer": "InfiniBand", "state": "down", "interface": "", "addresses": [], "mtu": 0}]},
	{"name": "siw0", "driver": "siw", "software": true, "on_card": "mlx5_0", "iwarp": true, "inline_bytes": 0, "error": "no provider", "ports": [
		{"number": 1, "link_layer": "Ethernet", "state": "active", "interface": "eth0", "addresses": [], "mtu": 0}]}]}`)

	assertOutput(t, newDevicesReport(nil, verbs.ErrNoDevice), "no RDMA device\n", `{"devices": [], "error": "no RDMA device"}`)
}

func TestDevicesWithoutRDMA(t *testing.T) {
	infos, err := verbs.Devices()
	if len(infos) > 0 {
		t.Skip("this host has an RDMA device")
	}
	assert.Equal(t, outcome{stdout: err.Error() + "\n", status: exitFailed}, sdpctl(t, "devices"))
	got := sdpctl(t, "--json", "devices")
	assert.Equal(t, exitFailed, got.status)
	assert.Equal(t, devicesReport{Devices: []device{}, Error: err.Error()}, decode[devicesReport](t, got.stdout))
}

func TestDevicesInAGuest(t *testing.T) {
	needGuest(t)
	got := sdpctl(t, "devices")
	assert.Equal(t, exitOK, got.status)
	assert.Regexp(t, `\nrxe0 +rxe +software +1 +Ethernet +active +eth0 +4096 +[1-9]\d+ +192.0.2.1 2001:db8::1\n$`, got.stdout)

	r := decode[devicesReport](t, sdpctl(t, "devices", "-json").stdout)
	require.Len(t, r.Devices, 1)
	assert.GreaterOrEqual(t, r.Devices[0].Inline, 236)
	assert.Contains(t, r.Devices[0].Ports[0].Addresses, netip.MustParseAddr(rdmaAddr(t)))
}
