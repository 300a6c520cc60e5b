package main

import (
	"net"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/sdp"
)

func TestProbe(t *testing.T) {
	atEachSite(t, func(t *testing.T, s site) {
		address := startServer(t, "bench", s.host).Address
		got := sdpctl(t, "probe", address, "--json")
		assert.Equal(t, exitOK, got.status, got)
		r := decode[probeReport](t, got.stdout)
		require.Len(t, r.Transports, len(allTransports))
		for i, a := range r.Transports {
			assert.Equal(t, allTransports[i], a.Transport)
			assert.Equal(t, slices.Contains(s.transports, a.Transport), a.OK, "%+v", a)
			assert.Equal(t, a.OK, a.Error == "")
			assert.Positive(t, a.Time)
		}
		assert.Equal(t, sdp.SharedMemory, r.Dial.Transport)

		t.Setenv("SDP_TRANSPORTS", "rdma,tcp")
		got = sdpctl(t, "probe", "-expect=RDMA", address)
		assert.Regexp(t, `\nshm +[\d.]+ .?s +connected\n`, got.stdout)
		if slices.Contains(s.transports, sdp.RDMA) {
			assert.Equal(t, exitOK, got.status)
			assert.Contains(t, got.stdout, "Dial uses rdma.")
		} else {
			assert.Equal(t, exitFailed, got.status)
			assert.Regexp(t, `\nrdma .* failed: .*loopback`, got.stdout)
			assert.Contains(t, got.stdout, "Dial uses tcp, not rdma.")
		}
	})
}

func TestProbeOfAPlainListener(t *testing.T) {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer ln.Close()
	address := ln.Addr().String()

	got := runInProcess("probe", address)
	assert.Equal(t, exitOK, got.status)
	assert.Regexp(t, `(?s)\nshm +\S+ \S+ +failed: .*Dial uses tcp.\n$`, got.stdout)

	assert.Equal(t, exitUsage, runInProcess("probe", address, address).status)

	t.Setenv("SDP_TRANSPORTS", "shm")
	got = runInProcess("probe", address)
	assert.Equal(t, exitFailed, got.status)
	assert.Contains(t, got.stdout, "Dial fails: ")
}

func TestProbeSaysWhichRuleMatched(t *testing.T) {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer ln.Close()
	address := ln.Addr().String()

	t.Setenv("SDP_RULES", "listen * shm; dial 127.0.0.0/8 TCP")
	assert.Contains(t, runInProcess("probe", address).stdout, "\nSDP_RULES rule 2 (dial 127.0.0.0/8 tcp) matches "+address+".\n\nDial uses tcp.")

	t.Setenv("SDP_RULES", "dial * shm")
	r := decode[probeReport](t, runInProcess("probe", address, "--json").stdout)
	assert.False(t, r.OK)
	assert.Equal(t, "rule 1 (dial * shm)", r.Dial.Rule)
	assert.Equal(t, address, r.Dial.Peer)
	assert.True(t, r.Transports[len(r.Transports)-1].OK, "the row for tcp must not obey the rule")

	t.Setenv("SDP_RULES", "dial 192.0.2.0/24 shm")
	assert.Contains(t, runInProcess("probe", address).stdout, "No rule of SDP_RULES matches "+address+".")
}

func TestProbeOutput(t *testing.T) {
	tcp := attempt{Transport: sdp.TCP, OK: true, Time: 1500 * time.Microsecond}
	assertOutput(t, probeReport{
		Address: "192.0.2.1:80", Expect: sdp.RDMA, Dial: tcp,
		Transports: []attempt{{Transport: sdp.RDMA, Time: 5 * time.Second, Error: "no answer"}, tcp},
	}, `
TRANSPORT  TIME    RESULT
rdma       5 s     failed: no answer
tcp        1.5 ms  connected

Dial uses tcp, not rdma.
`, `{"ok": false, "address": "192.0.2.1:80", "expect": "rdma",
	"dial": {"transport": "tcp", "ok": true, "time_ns": 1500000},
	"transports": [
		{"transport": "rdma", "ok": false, "time_ns": 5000000000, "error": "no answer"},
		{"transport": "tcp", "ok": true, "time_ns": 1500000}]}`)
}
