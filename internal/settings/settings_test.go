package settings

import (
	"log/slog"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func readOnly(t *testing.T, name, value string) (*Settings, error) {
	for _, v := range variables {
		t.Setenv(v.name, "")
	}
	t.Setenv(name, value)
	return Read()
}

func TestSloppyValues(t *testing.T) {
	for _, c := range []struct {
		name   string
		values []string
		want   func(s *Settings)
	}{
		{"SDP_TRANSPORTS", []string{"", " ", "all", "ALL", "auto", "tcp,shm,rdma,rsockets"}, func(*Settings) {}},
		{"SDP_TRANSPORTS", []string{"rdma,tcp", " RDMA , Tcp\r\n", "tcp rdma", "tcp;rdma;", `"rdma","tcp"`, "\ufeffrdma,\u00a0tcp,rdma"},
			func(s *Settings) { s.Transports = 0b0101 }},
		{"SDP_DEVICE", []string{"mlx5_0,rxe0", " MLX5_0  rxe0 ", "'mlx5_0, rxe0'"}, func(s *Settings) { s.Devices = []string{"mlx5_0", "rxe0"} }},
		{"SDP_MAX_PINNED", []string{"64MiB", "64M", "64 mb", "64Mi", "65536k", "67108864", "67108864 B", "0.0625G"},
			func(s *Settings) { s.MaxPinned = 64 << 20 }},
		{"SDP_VERIFY", []string{"auto", " Auto", "default"}, func(*Settings) {}},
		{"SDP_VERIFY", []string{"require", "REQUIRE\r\n", `"required"`}, func(s *Settings) { s.Verify = VerifyRequire }},
		{"SDP_VERIFY", []string{"off", "Off", "0", "false"}, func(s *Settings) { s.Verify = VerifyOff }},
		{"SDP_STALL", []string{"500ms", "0.5s", " 500 MS", ".5 sec"}, func(s *Settings) { s.Stall = 500 * time.Millisecond }},
		{"SDP_STALL", []string{"60s", "1m", "1 min"}, func(s *Settings) { s.Stall = time.Minute }},
		{"SDP_DIAL_WAIT", []string{"30s", "0.5m", " 30 Sec\r\n", `"30000ms"`}, func(s *Settings) { s.DialWait = 30 * time.Second }},
		{"SDP_RELAXED_ORDERING", []string{"on", "1", "True", " YES\r\n"}, func(s *Settings) { s.RelaxedOrdering = true }},
		{"SDP_RELAXED_ORDERING", []string{"", "auto", "off", "0", "No"}, func(*Settings) {}},
		{"SDP_INSPECT", []string{"off", "0", "False", " NO\r\n"}, func(s *Settings) { s.NoInspect = true }},
		{"SDP_INSPECT", []string{"", "on", "1", "auto"}, func(*Settings) {}},
		{"SDP_DIAL_WAIT", []string{"0", "0s", "0 ms", "Off"}, func(s *Settings) { s.DialWait = NoWait }},
		{"SDP_DIAL_WAIT", []string{"", "auto", "adaptive"}, func(*Settings) {}},
		{"SDP_WORKERS", []string{"8", " 08 ", "+8"}, func(s *Settings) { s.Workers = 8 }},
		{"SDP_SPIN", []string{"50us", "50 US", "50µs", "50μs", "0.05ms", "50000ns", "50 usec"}, func(s *Settings) { s.Spin = 50 * time.Microsecond }},
		{"SDP_SPIN", []string{"0", "0s", "OFF", "none"}, func(s *Settings) { s.Spin = 0 }},
		{"SDP_SPIN", []string{"adaptive", "Auto"}, func(*Settings) {}},
		{"SDP_TOS", []string{"106", "0x6A", " 0106 "}, func(s *Settings) { s.TOS, s.HasTOS = 106, true }},
		{"SDP_TOS", []string{"0"}, func(s *Settings) { s.HasTOS = true }},
		{"SDP_LOG", []string{"warn", "WARNING ", "Warn"}, func(s *Settings) { s.Log, s.HasLog = slog.LevelWarn, true }},
		{"SDP_LOG", []string{"off", "Silent", "0"}, func(*Settings) {}},
	} {
		want := Settings{Transports: AllTransports, Verify: VerifyAuto, Stall: DefaultStall, Spin: Adaptive}
		c.want(&want)
		for _, value := range c.values {
			got, err := readOnly(t, c.name, value)
			require.NoError(t, err)
			assert.Equal(t, want, *got, "%s=%q", c.name, value)
		}
	}
}

func TestWrongValues(t *testing.T) {
	for name, values := range map[string][]string{
		"SDP_TRANSPORTS":       {"udp", "rdma,tpc", ",", "-tcp"},
		"SDP_DEVICE":           {",", "mlx5_0:1", "^mlx5_0"},
		"SDP_MAX_PINNED":       {"lots", "-1M", "64", "0", "64X", "1,5G", "1e9", "M", "64iB", "99999999999T", "1.2.3M"},
		"SDP_VERIFY":           {"on", "1", "true", "requier", "require,off"},
		"SDP_STALL":            {"2", "0", "off", "99ms", "61s", "-1s", "1h", "2 seconds later"},
		"SDP_RELAXED_ORDERING": {"2", "relaxed", "on,off"},
		"SDP_DIAL_WAIT":        {"30", "-1s", "11m", "1,5s", "on", "forever"},
		"SDP_INSPECT":          {"2", "of", "on,off"},
		"SDP_WORKERS":          {"0", "-1", "two", "1.5", "2000"},
		"SDP_SPIN":             {"50", "-1us", "fast", "2s", "5m"},
		"SDP_TOS":              {"256", "-1", "ef", "0x"},
		"SDP_LOG":              {"loud", "1"},
	} {
		for _, value := range values {
			_, err := readOnly(t, name, value)
			require.ErrorContains(t, err, name+`="`+value+`"`)
			assert.ErrorContains(t, err, "it takes ")
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add("rdma, tcp", "1.5GiB", "500ms")
	f.Fuzz(func(t *testing.T, transports, pinned, spin string) {
		if s, err := parse([len(variables)]string{0: transports, 3: spin, 4: pinned, 6: spin, 9: spin}); err == nil {
			require.NotZero(t, s.Transports)
			require.True(t, s.Stall >= MinStall && s.Stall <= MaxStall)
			require.True(t, s.MaxPinned == 0 || s.MaxPinned >= 16<<10)
			require.True(t, s.DialWait >= NoWait && s.DialWait <= maxDialWait)
			require.True(t, s.Spin >= Adaptive && s.Spin <= time.Second)
		}
	})
}
