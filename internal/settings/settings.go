// Package settings reads the environment variables that operators set.
package settings

import (
	"cmp"
	"fmt"
	"log/slog"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"
	"unicode"
)

// Adaptive is the Spin of a process that leaves the choice to us.
const Adaptive time.Duration = -1

// The bounds and the default of SDP_STALL. A shorter time would leave a healthy path
// whenever its host is busy for a moment.
const (
	MinStall     = 100 * time.Millisecond
	DefaultStall = 2 * time.Second
	MaxStall     = time.Minute
)

// NoWait is the DialWait of SDP_DIAL_WAIT=0, and maxDialWait the longest that it takes.
const (
	NoWait      time.Duration = -1
	maxDialWait               = 10 * time.Minute
)

// Verify says when a connection needs the proof through TCP. Its values are those of
// the public sdp.Verify.
type Verify uint8

// The values of SDP_VERIFY.
const (
	VerifyAuto Verify = 1 + iota
	VerifyRequire
	VerifyOff
)

// Settings are the variables' values, with defaults for those that are unset.
type Settings struct {
	Transports      TransportSet
	Rules           Rules
	Devices         []string
	Verify          Verify
	Stall           time.Duration
	DialWait        time.Duration // 0 derives it
	MaxPinned       int64         // 0 derives it
	Workers         int           // 0 derives it
	Spin            time.Duration
	TOS             uint8
	HasTOS          bool
	RelaxedOrdering bool
	NoInspect       bool
	Log             slog.Level
	HasLog          bool
}

type variable struct {
	name, accepts string
	set           func(s *Settings, value string) bool
}

var variables = [...]variable{
	{"SDP_TRANSPORTS", `"all" or a list of shm, rdma, rsocket and tcp, such as "rdma,tcp"`, (*Settings).setTransports},
	{"SDP_DEVICE", `a list of RDMA device names, such as "mlx5_0,mlx5_1"`, (*Settings).setDevices},
	{"SDP_VERIFY", "auto, require or off", (*Settings).setVerify},
	{"SDP_STALL", `a time from 100ms to 60s, such as "500ms"`, (*Settings).setStall},
	{"SDP_MAX_PINNED", `a size of at least 16KiB, such as "64MiB" or "1G"`, (*Settings).setMaxPinned},
	{"SDP_WORKERS", "a whole number from 1 to 1024", (*Settings).setWorkers},
	{"SDP_SPIN", `0 or a time of at most 1s, such as "50us"`, (*Settings).setSpin},
	{"SDP_TOS", `a traffic class from 0 to 255, such as "106" or "0x6a"`, (*Settings).setTOS},
	{"SDP_LOG", "debug, info, warn, error or off", (*Settings).setLog},
	{"SDP_DIAL_WAIT", `0 or a time of at most 10m, such as "30s"`, (*Settings).setDialWait},
	{"SDP_RELAXED_ORDERING", "on or off", (*Settings).setRelaxedOrdering},
	{"SDP_INSPECT", "on or off", (*Settings).setInspect},
}

// Given returns the variables that are set, each with its text.
func Given() map[string]string {
	given := map[string]string{}
	for _, v := range variables {
		if text := os.Getenv(v.name); text != "" {
			given[v.name] = text
		}
	}
	if text := os.Getenv(rulesVariable); text != "" {
		given[rulesVariable] = text
	}
	return given
}

type reading struct {
	raw      [len(variables)]string
	rawRules string
	settings *Settings
	err      error
}

var last atomic.Pointer[reading]

// Read returns the settings, which the caller must not change. It parses them
// again only if the environment has changed. The error names the first variable
// that is not valid. The others are still read, so that sdpctl doctor can report
// every problem in one run.
func Read() (*Settings, error) {
	var raw [len(variables)]string
	for i := range variables {
		raw[i] = os.Getenv(variables[i].name)
	}
	rawRules, before := os.Getenv(rulesVariable), last.Load()
	if before != nil && before.raw == raw && before.rawRules == rawRules {
		return before.settings, before.err
	}
	s, err := parse(raw)
	var rulesErr error
	if before != nil && before.rawRules == rawRules {
		s.Rules = before.settings.Rules // A change to another variable must not read the file again.
	} else if s.Rules, rulesErr = readRules(rawRules); rulesErr != nil {
		return s, cmp.Or(err, rulesErr) // This is not kept, since the file may be mended.
	}
	last.Store(&reading{raw, rawRules, s, err})
	return s, err
}

func parse(raw [len(variables)]string) (s *Settings, err error) {
	s = &Settings{Transports: AllTransports, Verify: VerifyAuto, Stall: DefaultStall, Spin: Adaptive}
	for i, v := range variables {
		// Env files and unit files let quotes, line ends and byte order marks through.
		value := strings.ToLower(strings.TrimFunc(raw[i], isPadding))
		if isDefault(value) {
			continue
		}
		if !v.set(s, value) && err == nil {
			err = fmt.Errorf("%s=%q is not valid: it takes %s", v.name, raw[i], v.accepts)
		}
	}
	return s, err
}

func isDefault(value string) bool { return value == "" || value == "auto" || value == "default" }

func isPadding(r rune) bool { return unicode.IsSpace(r) || strings.ContainsRune("\"'\ufeff", r) }

func list(value string) []string {
	return strings.FieldsFunc(value, func(r rune) bool { return r == ',' || r == ';' || isPadding(r) })
}

func (s *Settings) setTransports(value string) bool {
	s.Transports = 0
	for _, name := range list(value) {
		if name == "rsockets" {
			name = "rsocket"
		}
		switch t, ok := ParseTransport(name); {
		case name == "all":
			s.Transports = AllTransports
		case !ok:
			return false
		default:
			s.Transports |= t.Only()
		}
	}
	return s.Transports != 0
}

func (s *Settings) setDevices(value string) bool {
	s.Devices = list(value)
	// Other libraries take "mlx5_0:1" or "^mlx5_0", which here would match nothing.
	return len(s.Devices) > 0 && !strings.ContainsAny(value, ":^=/*")
}

func (s *Settings) setVerify(value string) bool {
	switch {
	case value == "require" || value == "required":
		s.Verify = VerifyRequire
	case isOff(value):
		s.Verify = VerifyOff
	default:
		return false // "on" or "1" could mean auto or require, and a wrong guess would be unsafe
	}
	return true
}

func (s *Settings) setStall(value string) (ok bool) {
	s.Stall, ok = duration(value, MaxStall)
	return ok && s.Stall >= MinStall
}

func (s *Settings) setDialWait(value string) (ok bool) {
	if value == "adaptive" {
		return true
	}
	if s.DialWait, ok = duration(value, maxDialWait); s.DialWait == 0 {
		s.DialWait = NoWait
	}
	return ok || isOff(value)
}

// number splits a value into its leading decimal number and its unit.
func number(value string) (n float64, unit string, ok bool) {
	unit = strings.TrimLeft(value, "0123456789.")
	n, err := strconv.ParseFloat(value[:len(value)-len(unit)], 64)
	return n, strings.TrimSpace(unit), err == nil
}

func (s *Settings) setMaxPinned(value string) bool {
	n, unit, ok := number(value)
	if unit = strings.TrimSuffix(unit, "b"); unit != "" {
		power := slices.Index([]string{"k", "m", "g", "t"}, strings.TrimSuffix(unit, "i")) + 1
		n, ok = math.Ldexp(n, 10*power), ok && power > 0
	}
	s.MaxPinned = int64(n)
	return ok && n >= 16<<10 && n <= 1<<60
}

func (s *Settings) setWorkers(value string) bool {
	n, err := strconv.Atoi(value)
	s.Workers = n
	return err == nil && n >= 1 && n <= 1024
}

var timeUnits = map[string]time.Duration{
	"ns": time.Nanosecond, "us": time.Microsecond, "µs": time.Microsecond, "μs": time.Microsecond,
	"usec": time.Microsecond, "ms": time.Millisecond, "msec": time.Millisecond, "s": time.Second, "sec": time.Second,
	"m": time.Minute, "min": time.Minute,
}

func isOn(value string) bool { return slices.Contains([]string{"1", "on", "yes", "true"}, value) }

func isOff(value string) bool {
	return slices.Contains([]string{"0", "off", "none", "no", "false"}, value)
}

func (s *Settings) setSpin(value string) (ok bool) {
	if value == "adaptive" {
		return true
	}
	if isOff(value) {
		s.Spin = 0
		return true
	}
	s.Spin, ok = duration(value, time.Second)
	return ok
}

// duration reads a number and its unit, which must come to no more than longest.
func duration(value string, longest time.Duration) (_ time.Duration, ok bool) {
	n, unit, ok := number(value)
	n *= float64(timeUnits[unit])
	return time.Duration(n), ok && timeUnits[unit] != 0 && n <= float64(longest)
}

func (s *Settings) setTOS(value string) bool {
	base := 10 // so that a leading zero isn't octal
	if digits, hex := strings.CutPrefix(value, "0x"); hex {
		value, base = digits, 16
	}
	n, err := strconv.ParseUint(value, base, 8)
	s.TOS, s.HasTOS = uint8(n), true
	return err == nil
}

func (s *Settings) setRelaxedOrdering(value string) bool {
	s.RelaxedOrdering = isOn(value)
	return s.RelaxedOrdering || isOff(value)
}

func (s *Settings) setInspect(value string) bool {
	s.NoInspect = isOff(value)
	return s.NoInspect || isOn(value)
}

func (s *Settings) setLog(value string) bool {
	if value == "warning" {
		value = "warn"
	}
	s.HasLog = !isOff(value) && value != "silent"
	return !s.HasLog || s.Log.UnmarshalText([]byte(value)) == nil
}
