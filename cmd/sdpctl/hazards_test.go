package main

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"testing/fstest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/sdpnet/sdpnet/verbs"
)

type files map[string]string

func (f files) host() host {
	root := fstest.MapFS{}
	for name, text := range f {
		root[name] = &fstest.MapFile{Data: []byte(text + "\n")}
	}
	return host{root, 4 << 10}
}

// doctorOf plays a host on which each device has a port that works.
func doctorOf(f files, devices ...verbs.DeviceInfo) *doctor {
	d := &doctor{host: f.host(), devices: devices}
	for _, device := range devices {
		d.ports = append(d.ports, devicePort{device: device.Name})
	}
	return d
}

var (
	mlx5     = verbs.DeviceInfo{Name: "mlx5_0", Driver: "mlx5_core", Vendor: 0x02c9, Inline: 236}
	irdma    = verbs.DeviceInfo{Name: "irdma0", Driver: "ice", Vendor: 0x8086, IWARP: true, Inline: 101}
	mana     = verbs.DeviceInfo{Name: "mana_0", Driver: "mana", Vendor: 0x1414}
	stranger = verbs.DeviceInfo{Name: "new0", Driver: "new"}
	rxe      = verbs.DeviceInfo{Name: "rxe0", Driver: "rxe", Vendor: 0xffffff, Software: true, Inline: 236}
	siw      = verbs.DeviceInfo{Name: "siw0", Driver: "siw", Vendor: 0x626d74, Software: true, IWARP: true, Inline: 80}
)

// assertCheck also requires that a check has a cure if, and only if, one is given.
func assertCheck(t *testing.T, got check, want status, detail, cure string) {
	t.Helper()
	assert.Equal(t, want, got.Status, "%+v", got)
	assert.Contains(t, got.Detail, detail)
	assert.Contains(t, strings.Join(got.Fix, "\n"), cure)
	assert.Equal(t, cure == "", len(got.Fix) == 0, "%+v", got)
}

func TestDevicesThatCannotWork(t *testing.T) {
	for _, device := range []verbs.DeviceInfo{
		{Name: "efa_0", Driver: "efa", Err: verbs.ErrNoProvider},
		{Name: "usnic_0", Driver: "enic"},
		{Name: "new0", Driver: "new", Err: fmt.Errorf("make a queue pair: %w", syscall.EOPNOTSUPP)},
	} {
		assertCheck(t, checkDevice(device), statusFail, "no reliable-connected queue pairs", "use an InfiniBand")
	}
}

func mapped(version string) string {
	return "7f00-7f01 r--p 00000000 08:01 12 /usr/lib/librdmacm.so." + version + "\n" +
		"7f01-7f02 r-xp 00001000 08:01 12 /usr/lib/librdmacm.so." + version + " (deleted)\n" +
		"7f02-7f03 r--p 00000000 08:01 13 /usr/lib/libibverbs/librxe-rdmav34.so\n" +
		"7f03-7f04 r--p 00000000 08:01 14 /usr/lib/libibverbs.so.1.14.44.0"
}

func TestVersionCheck(t *testing.T) {
	with := func(version string) check { return doctorOf(files{"proc/self/maps": mapped(version)}).checkVersion() }
	assertCheck(t, with("1.2.28.0"), statusWarn, "rdma-core 28.0 may report", "upgrade rdma-core to 33")
	assertCheck(t, with("1.3.32.0"), statusWarn, "32.0", "upgrade")
	assertCheck(t, with("1.3.33.0"), statusOK, "rdma-core 33.0", "")
	assertCheck(t, with("1.0.0"), statusOK, "don't give", "")
}

func TestInlineCheck(t *testing.T) {
	refuses, short := mlx5, mlx5
	refuses.Inline, short.Err = 0, syscall.ENOMEM
	assertCheck(t, doctorOf(nil, mlx5).checkInline(), statusOK, "236 bytes inline", "")
	assertCheck(t, doctorOf(nil, mana).checkInline(), statusOK, "has no inline sends", "")
	assertCheck(t, doctorOf(nil, mlx5, stranger).checkInline(), statusWarn, "new0 (vendor 0x0) is unknown", "sdpctl qualify")
	assertCheck(t, doctorOf(nil, refuses).checkInline(), statusWarn, "refuses", "sdpctl qualify")
	assertCheck(t, doctorOf(nil, short).checkInline(), statusWarn, "could not be asked", "")

	down := doctorOf(nil, mlx5, stranger)
	down.ports = down.ports[:1]
	assertCheck(t, down.checkInline(), statusOK, "mlx5_0", "")
}

func TestIWARPCheck(t *testing.T) {
	t.Setenv("SDP_DEVICE", "")
	t.Setenv("SDP_TRANSPORTS", "")
	const header = "sl local_address rem_address st\n"
	running := files{"proc/net/udp6": header + "7: 00000000000000000000000000000000:0F5F 00000000000000000000000000000000:0000 07"}
	onlyAClient := files{"proc/net/udp": header + "7: 010200C0:9000 020200C0:0F5F 01"}

	assertCheck(t, doctorOf(nil, mlx5).checkIWARP(), statusOK, "no device is iWARP", "")
	assertCheck(t, doctorOf(running, mlx5, irdma).checkIWARP(), statusWarn, "only if SDP_DEVICE names it", "export SDP_DEVICE=mlx5_0,irdma0")
	t.Setenv("SDP_DEVICE", "irdma0,siw0")
	assertCheck(t, doctorOf(running, irdma).checkIWARP(), statusOK, "irdma0 is iWARP", "")
	assertCheck(t, doctorOf(onlyAClient, irdma).checkIWARP(), statusWarn, "iwpmd is not running", "start iwpmd")
	assertCheck(t, doctorOf(nil, siw).checkIWARP(), statusWarn, "TCP port for itself", "SDP_TRANSPORTS=rdma")
	t.Setenv("SDP_DEVICE", "")
	t.Setenv("SDP_TRANSPORTS", "rdma")
	assertCheck(t, doctorOf(nil, siw).checkIWARP(), statusOK, "siw0 is iWARP", "")
}

func TestIBACMCheck(t *testing.T) {
	assertCheck(t, doctorOf(nil, mlx5).checkIBACM(), statusOK, "no route", "")
	for sockets, f := range map[string]files{
		"proc/net/unix": {"run/ibacm.sock": "", "proc/net/unix": "0000: 00000002 00000000 00010000 0001 01 1234 /run/ibacm.sock"},
		"proc/net/tcp":  {"run/ibacm.port": "6125", "proc/net/tcp": "0: 0100007F:17ED 00000000:0000 0A"},
	} {
		assertCheck(t, doctorOf(f, mlx5).checkIBACM(), statusWarn, "asks ibacm", "disable --now ibacm")
		assertCheck(t, doctorOf(f, irdma).checkIBACM(), statusOK, "no route", "")
		delete(f, sockets)
		assertCheck(t, doctorOf(f, mlx5).checkIBACM(), statusOK, "no route", "")
	}
}

func TestBondCheck(t *testing.T) {
	f := files{
		"sys/class/net/bond0/bonding/slaves":                    "eth0 eth1",
		"sys/class/net/eth0/device/infiniband/mlx5_0/node_type": "1: CA",
		"sys/class/net/eth2/device/infiniband/mlx5_2/node_type": "1: CA",
	}
	assertCheck(t, doctorOf(f, mlx5).checkBonds(), statusOK, "no bond spans", "")
	f["sys/class/net/eth1/device/infiniband/mlx5_1/node_type"] = "1: CA"
	assertCheck(t, doctorOf(f, mlx5).checkBonds(), statusWarn, "bond0 spans mlx5_0 and mlx5_1:", "one card")
	assertCheck(t, doctorOf(f, irdma).checkBonds(), statusOK, "no bond spans", "")

	software := files{"sys/class/net/b/bonding/slaves": "eth0 eth1", deviceClass + "/rxe0/parent": "eth0", deviceClass + "/rxe1/parent": "eth1"}
	assertCheck(t, doctorOf(software, rxe).checkBonds(), statusWarn, "b spans rxe0 and rxe1:", "one card")
}

func TestCapacityCheck(t *testing.T) {
	t.Setenv("SDP_MAX_PINNED", "")
	with := func(device verbs.DeviceInfo, pageSize, limit, budget uint64) check {
		d := doctorOf(nil, device)
		d.host.pageSize = pageSize
		return d.checkCapacity(fixedMemlock(limit), budget)
	}
	assertCheck(t, with(mlx5, 4<<10, 8<<20, 6<<20), statusOK, "about 341 idle connections, at 24 KiB each with 4 KiB pages", "")
	assertCheck(t, with(mlx5, 64<<10, 8<<20, 2<<20), statusWarn, "about 60 idle connections, at 136 KiB each with 64 KiB pages", "prlimit")
	assertCheck(t, with(stranger, 64<<10, 8<<20, 6<<20), statusWarn, "about 60 ", "prlimit")
	assertCheck(t, with(mana, 64<<10, 8<<20, 6<<20), statusWarn, "about 24 ", "prlimit")
	assertCheck(t, with(rxe, 64<<10, 8<<20, 6<<20), statusOK, "about 768 ", "")
	assertCheck(t, with(rxe, 4<<10, 16<<10, 12<<10), statusWarn, "about 1 idle connection,", "prlimit")
	assertCheck(t, doctorOf(nil, mlx5).checkCapacity(memlock{soft: 8 << 20, hard: 8 << 20, lifted: true}, 1<<30), statusOK, "about 131072 ", "")

	small := mlx5
	small.Limits = verbs.Limits{QPs: 100, CQs: 200}
	assertCheck(t, with(small, 4<<10, noLimit, 1<<30), statusWarn, "queues for only 100", "more queue pairs")
	t.Setenv("SDP_MAX_PINNED", "64M")
	assertCheck(t, with(rxe, 4<<10, 16<<10, 64<<20), statusWarn, "about 2 idle connections", "prlimit")
	t.Setenv("SDP_MAX_PINNED", "1M")
	assertCheck(t, with(mlx5, 4<<10, noLimit, 1<<20), statusWarn, "about 128 ", "unset SDP_MAX_PINNED")
}

func TestCommandsCheck(t *testing.T) {
	with := func(device verbs.DeviceInfo, queues, region time.Duration, err error) check {
		d := doctorOf(nil, device)
		d.timeCommands = func(netip.Addr) (commandTimes, error) { return commandTimes{queues, region}, err }
		return d.checkCommands()
	}
	const fast, slow = 2 * time.Millisecond, 30 * time.Millisecond
	assertCheck(t, with(mlx5, fast, fast/10, nil), statusOK, "2 ms for a queue pair and 200 us to register 64 KiB", "")
	assertCheck(t, with(mlx5, slow, fast, nil), statusWarn, "firmware is slow", "SDP_DIAL_WAIT")
	assertCheck(t, with(mlx5, fast, slow, nil), statusWarn, "firmware is slow", "SDP_DIAL_WAIT")
	assertCheck(t, with(rxe, slow, slow, nil), statusOK, "30 ms", "")
	assertCheck(t, with(mlx5, 0, 0, errors.New("no luck")), statusWarn, "could not be timed: no luck", "")
}
