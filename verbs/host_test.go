//go:build linux && cgo

package verbs

import (
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func fakeHost(t *testing.T, files map[string]string) host {
	t.Helper()
	h := host{class: t.TempDir(), nodes: t.TempDir()}
	for name, text := range files {
		path := filepath.Join(h.class, name)
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
		require.NoError(t, os.WriteFile(path, []byte(text+"\n"), 0o600))
	}
	return h
}

// lower sets a soft limit until restore is called or the test ends.
func lower(t *testing.T, resource int, to uint64) (restore func()) {
	t.Helper()
	var old unix.Rlimit
	require.NoError(t, unix.Getrlimit(resource, &old))
	require.NoError(t, unix.Setrlimit(resource, &unix.Rlimit{Cur: min(to, old.Max), Max: old.Max}))
	restore = func() { require.NoError(t, unix.Setrlimit(resource, &old)) }
	t.Cleanup(restore)
	return restore
}

func TestNoDeviceIsNotRemembered(t *testing.T) {
	h := fakeHost(t, nil)
	_, _, err := h.openManager()
	require.ErrorIs(t, err, ErrNoDevice)
	require.ErrorContains(t, err, "rdma link add")

	require.NoError(t, os.MkdirAll(filepath.Join(h.class, "infiniband", "late0"), 0o700))
	infos, err := h.devices()
	require.Error(t, err, "the library cannot know a made-up device")
	require.Len(t, infos, 1)
	require.Equal(t, "late0", infos[0].Name)
	require.Equal(t, err, infos[0].Err)
}

func TestDiagnosis(t *testing.T) {
	h := fakeHost(t, map[string]string{"infiniband_verbs/uverbs3/ibdev": "card0"})
	require.ErrorIs(t, h.checkDevice("card1", false), ErrNoDevice)

	err := h.checkDevice("card0", false)
	require.ErrorIs(t, err, ErrPermission)
	require.ErrorContains(t, err, "uverbs3 is missing")

	node := filepath.Join(h.nodes, "uverbs3")
	require.NoError(t, os.WriteFile(node, nil, 0o600))
	require.NoError(t, h.checkDevice("card0", true))
	err = h.checkDevice("card0", false)
	require.ErrorIs(t, err, ErrNoProvider)
	require.ErrorContains(t, err, "ibverbs-providers")

	if os.Geteuid() != 0 {
		require.NoError(t, os.Chmod(node, 0))
		err = h.checkDevice("card0", true)
		require.ErrorIs(t, err, ErrPermission)
		require.ErrorContains(t, err, "chmod")
	}
}

func TestNoDescriptorsIsNotNoDevice(t *testing.T) {
	h := fakeHost(t, map[string]string{"infiniband/card0/node_type": "1: CA"})
	restore := lower(t, unix.RLIMIT_NOFILE, 0)
	_, _, openErr := h.openManager()
	errs := []error{openErr, Load(), h.checkDevice("card0", false)}
	restore()
	for _, err := range errs {
		require.ErrorIs(t, err, unix.EMFILE)
		require.NotErrorIs(t, err, ErrNoDevice)
		require.ErrorContains(t, err, "ulimit -n")
	}
	if err := Load(); !errors.Is(err, ErrNoLibrary) {
		require.NoError(t, err)
	}
}

func TestDescribe(t *testing.T) {
	h := fakeHost(t, map[string]string{
		"infiniband/mlx5_0/node_type":                 "1: CA",
		"infiniband/mlx5_0/ports/1/state":             "4: ACTIVE",
		"infiniband/mlx5_0/ports/1/link_layer":        "Ethernet",
		"infiniband/mlx5_0/ports/1/gid_attrs/ndevs/2": "fake0",
		"infiniband/mlx5_0/ports/2/state":             "1: DOWN",
		"infiniband/mlx5_0/ports/2/link_layer":        "InfiniBand",
		"infiniband/mlx5_0/device/net/fake0/dev_port": "0",
		"infiniband/mlx5_0/device/net/fake1/dev_port": "1",
		"infiniband/odd/parent":                       "fake0",
		"infiniband/odd/ports/1/state":                "4: ACTIVE",
		"infiniband/soft/node_type":                   "4: RNIC",
		"infiniband/soft/node_desc":                   "Software iWARP stack",
		"infiniband/soft/ports/1/state":               "4: ACTIVE",
		"infiniband/soft/ports/1/gid_attrs/ndevs/0":   "fake2",
	})
	require.NoError(t, os.Symlink("../drivers/mlx5_core", filepath.Join(h.class, "infiniband/mlx5_0/device/driver")))
	require.Equal(t, []DeviceInfo{
		{Name: "mlx5_0", Driver: "mlx5_core", Ports: []PortInfo{
			{Number: 1, LinkLayer: "Ethernet", State: "active", Interface: "fake0"},
			{Number: 2, LinkLayer: "InfiniBand", State: "down", Interface: "fake1"},
		}},
		{Name: "odd", Driver: "rxe", Software: true, OnCard: "mlx5_0", Ports: []PortInfo{{Number: 1, State: "active", Interface: "fake0"}}},
		{Name: "soft", Driver: "siw", Software: true, IWARP: true, Ports: []PortInfo{{Number: 1, State: "active", Interface: "fake2"}}},
	}, h.describe([]string{"mlx5_0", "odd", "soft"}))
}

func TestSockaddr(t *testing.T) {
	for in, want := range map[string]string{
		"192.0.2.1:258": "192.0.2.1:258", "[::ffff:192.0.2.1]:1": "192.0.2.1:1", "[::]:0": "[::]:0",
		"[2001:db8::1]:65535": "[2001:db8::1]:65535", "[fe80::1%lo]:7": "[fe80::1%lo]:7", "[fe80::1%99999]:7": "[fe80::1%99999]:7",
	} {
		raw, err := encodeSockaddr(netip.MustParseAddrPort(in))
		require.NoError(t, err)
		assert.Equal(t, want, decodeSockaddr(raw).String())
	}
	for _, bad := range []string{"[fe80::1]:7", "[fe80::1%nowhere]:7"} {
		_, err := encodeSockaddr(netip.MustParseAddrPort(bad))
		assert.ErrorContains(t, err, "zone")
	}
}
