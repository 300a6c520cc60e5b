package main

import (
	"net"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/sdp"
	"github.com/sdpnet/sdpnet/verbs"
)

// spellings returns values that mean the default, and lists of a, b or both.
func spellings(a, b string) []string {
	values := []string{"", " ", `""`, "auto", " Default\n", `'AUTO'`, "\ufeffauto"}
	for _, name := range []string{a, b} {
		values = append(values, name, strings.ToUpper(name), `"`+name+`"`, "\ufeff'"+name+"'\r\n", ","+name+";")
	}
	for _, between := range []string{",", ";", " ", "\t", "\n", "\u00a0", " , ", ",,", `","`, "'", "\ufeff"} {
		values = append(values, a+between+b, b+between+a)
	}
	return values
}

// listenErr returns why a listener on host lacks a transport.
func listenErr(t *testing.T, host string, transport sdp.Transport) error {
	t.Helper()
	ln, err := sdp.Listen("tcp", net.JoinHostPort(host, "0"))
	require.NoError(t, err)
	defer ln.Close()
	return ln.(*sdp.Listener).TransportErr(transport)
}

func TestTransportListsAreReadAsPackageSDPDoes(t *testing.T) {
	// Both transports leave Listen something that works, with or without a device.
	atEachSite(t, func(t *testing.T, s site) {
		for _, value := range append(spellings("shm", "tcp"), "all", "tcp,ALL") {
			t.Setenv("SDP_TRANSPORTS", value)
			env, err := settings.Read()
			require.NoError(t, err)
			for _, transport := range s.transports {
				assert.Equal(t, listenErr(t, s.host, transport) == nil, env.Transports.Has(settings.Transport(transport)),
					"%v in %q", transport, value)
			}
		}
	})
}

func TestDoctorRejectsTheListsThatPackageSDPDoes(t *testing.T) {
	for variable, values := range map[string][]string{
		"SDP_TRANSPORTS": {",", "auto,", "auto,rdma", "rdma+tcp", "rdma:tcp"},
		"SDP_DEVICE":     {";", "mlx5_0:1", "^mlx5_0"},
	} {
		t.Run(variable, func(t *testing.T) {
			for _, value := range values {
				t.Setenv(variable, value)
				_, err := sdp.Listen("tcp", "127.0.0.1:0")
				require.ErrorContains(t, err, variable, "%q", value)
				assert.ErrorContains(t, settingsErr(), variable, "%q", value)
			}
		})
	}
}

func TestABadVariableDoesNotHideTheDeviceList(t *testing.T) {
	t.Setenv("SDP_TRANSPORTS", "carrier-pigeon")
	t.Setenv("SDP_DEVICE", "mlx5_0")
	t.Setenv("SDP_SPIN", "fast")
	assert.Equal(t, []string{"unset SDP_TRANSPORTS"}, checkSettings().Fix)
	assert.True(t, deviceAllowed("MLX5_0"))
	assert.False(t, deviceAllowed("mlx5_1"))
}

func TestDeviceListsAreReadAsPackageSDPDoes(t *testing.T) {
	host := rdmaAddr(t)
	devices, err := verbs.Devices()
	require.NoError(t, err)
	var name string
	for _, device := range devices {
		if t.Setenv("SDP_DEVICE", device.Name); listenErr(t, host, sdp.RDMA) == nil {
			name = device.Name
		}
	}
	require.NotEmpty(t, name, "no device has %s", host)

	for _, value := range append(spellings(name, "absent0"), name+"0", name[:len(name)-1], "all", "auto,", "auto,"+name) {
		t.Setenv("SDP_DEVICE", value)
		assert.Equal(t, listenErr(t, host, sdp.RDMA) == nil, deviceAllowed(name), "%q", value)
	}
}

func TestEveryCommandNamesABadVariable(t *testing.T) {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer ln.Close()
	address := ln.Addr().String()
	for variable, value := range map[string]string{"SDP_TRANSPORTS": "pigeon", "SDP_VERIFY": "on", "SDP_STALL": "5ms", "SDP_RULES": "dial rdma"} {
		t.Run(variable, func(t *testing.T) {
			t.Setenv(variable, value)
			complaint := variable + `="` + value + `" is not valid`
			for _, args := range [][]string{{"probe", address}, {"bench", address}, {"bench", "--listen", "127.0.0.1:0"}} {
				got := runInProcess(args...)
				assert.Equal(t, exitUsage, got.status)
				assert.Contains(t, got.stderr, complaint)
			}
			c := checkSettings()
			assert.Equal(t, statusFail, c.Status)
			assert.Contains(t, c.Detail, complaint)
			assert.Equal(t, []string{"unset " + variable}, c.Fix)
		})
	}
}

func TestDoctorSaysWhatTheSettingsGiveUp(t *testing.T) {
	assert.Equal(t, pass("the SDP_ variables allow rdma"), checkSettings())
	for setting, want := range map[string]string{
		"SDP_TRANSPORTS=rdma": "ends when RDMA fails", "SDP_VERIFY=require": "rules out rsocket", "SDP_VERIFY=off": "trusts any listener",
	} {
		t.Run(setting, func(t *testing.T) {
			variable, value, _ := strings.Cut(setting, "=")
			t.Setenv(variable, value)
			c := checkSettings()
			assert.Equal(t, statusOK, c.Status)
			assert.Contains(t, c.Detail, want)
		})
	}
}

func TestDoctorListsTheRules(t *testing.T) {
	t.Setenv("SDP_TRANSPORTS", "tcp")
	t.Setenv("SDP_RULES", "dial 10.1.0.0/16 rdma")
	assert.Equal(t, pass("the SDP_ variables allow rdma only where a rule does; SDP_RULES has rule 1 (dial 10.1.0.0/16 rdma)"), checkSettings())

	t.Setenv("SDP_RULES", "any * all"+strings.Repeat("; dial *:22 tcp", 6))
	assertCheck(t, checkSettings(), statusWarn, "and 2 more; rule 2 (dial *:22 tcp) never matches, because rule 1 (any * all) comes first", "narrower rule first")

	t.Setenv("SDP_RULES", "any * shm")
	assert.Equal(t, statusFail, checkSettings().Status)
}

func TestDoctorNamesTheRulesThatExcludeRDMA(t *testing.T) {
	t.Setenv("SDP_RULES", "listen *:8080 all; listen *:1024-65535 shm,tcp")
	c := checkSettings()
	assert.Equal(t, statusWarn, c.Status)
	assert.Equal(t, "SDP_RULES keeps connections off rdma if they match rule 2 (listen *:1024-65535 shm,tcp); SDP_RULES also has rule 1 (listen *:8080 all)", c.Detail)

	t.Setenv("SDP_TRANSPORTS", "tcp")
	assert.Contains(t, checkSettings().Detail, "SDP_TRANSPORTS does if they match no rule")

	t.Setenv("SDP_RULES", "any * all; dial *:22 tcp")
	assert.NotContains(t, checkSettings().Detail, "off rdma", "the second rule never matches")
}

func TestCommandsWhenTheProofIsRequired(t *testing.T) {
	t.Setenv("SDP_VERIFY", "require")
	atEachSite(t, func(t *testing.T, s site) {
		server := startServer(t, "bench", s.host)
		probed := decode[probeReport](t, sdpctl(t, "probe", server.Address, "--json").stdout)
		got := sdpctl(t, "bench", server.Address, "--json", "--duration", "10ms")
		assert.Equal(t, exitOK, got.status, got)
		measured := decode[benchReport](t, got.stdout)
		for i, transport := range allTransports {
			works := slices.Contains(s.transports, transport) && transport != sdp.Rsocket
			assert.Equal(t, works, server.Transports[i].OK, "%+v", server.Transports[i])
			assert.Equal(t, works, probed.Transports[i].OK, "%+v", probed.Transports[i])
			assert.Equal(t, works, measured.Results[i].OK, "%+v", measured.Results[i])
			if transport == sdp.Rsocket {
				assert.Contains(t, probed.Transports[i].Error, "SDP_VERIFY=require")
			}
		}
		assert.Equal(t, sdp.SharedMemory, probed.Dial.Transport)
		if slices.Contains(s.transports, sdp.RDMA) {
			got = sdpctl(t, "doctor")
			assert.Equal(t, exitOK, got.status, got)
		}
	})
}
