package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/sdp"
)

// allTransports is in the order that Dial prefers.
var allTransports = []sdp.Transport{sdp.SharedMemory, sdp.RDMA, sdp.Rsocket, sdp.TCP}

func isFlag(arg string) bool { return strings.HasPrefix(arg, "-") }

// parseFlags is flags.Parse with flags allowed among the arguments, which it returns.
func parseFlags(flags *flag.FlagSet, args []string) (rest []string, err error) {
	flags.SetOutput(io.Discard)
	for {
		if err := flags.Parse(args); err != nil {
			return nil, flagError(flags, err)
		}
		if flags.NArg() == 0 {
			return rest, nil
		}
		rest, args = append(rest, flags.Arg(0)), flags.Args()[1:]
	}
}

func flagError(flags *flag.FlagSet, err error) error {
	if errors.Is(err, flag.ErrHelp) {
		return err
	}
	name, unknown := strings.CutPrefix(err.Error(), "flag provided but not defined: -")
	if !unknown {
		return usageError{err}
	}
	var names []string
	flags.VisitAll(func(f *flag.Flag) { names = append(names, f.Name) })
	return usagef("unknown flag --%s%s", name, suggest(name, "--", names))
}

func describeFlags(flags *flag.FlagSet) (rows [][]string) {
	flags.VisitAll(func(f *flag.Flag) {
		value, usage := flag.UnquoteUsage(f)
		if value != "" && f.DefValue != "" {
			usage += " (default " + f.DefValue + ")"
		}
		rows = append(rows, []string{"  --" + f.Name + " " + value, usage})
	})
	return rows
}

// suggest returns the end of a message about a word that is none of names.
func suggest(word, prefix string, names []string) string {
	word = strings.ToLower(word)
	best := slices.MinFunc(names, func(a, b string) int { return distance(word, a) - distance(word, b) })
	if distance(word, best) <= 2 { // two edits allow for a pair of swapped letters
		return "; did you mean " + prefix + best + "?"
	}
	return "; the choices are " + prefix + strings.Join(names, ", "+prefix)
}

// distance counts the bytes to insert, delete or replace to turn a into b.
func distance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0]++
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}

// settingsErr returns a usage error if an SDP_ variable is not valid.
func settingsErr() error {
	if _, err := settings.Read(); err != nil {
		return usageError{err}
	}
	return nil
}

func noArguments(args []string) error {
	if len(args) > 0 {
		return usagef("unexpected argument %q", args[0])
	}
	return nil
}

// peerArgument returns the sole argument, which is an address to dial.
func peerArgument(args []string) (string, error) {
	if len(args) == 0 {
		return "", usagef("give the listener's address, as HOST:PORT")
	}
	if err := checkAddress(args[0], 1); err != nil {
		return "", err
	}
	return args[0], noArguments(args[1:])
}

// hostName requires a letter or an underscore somewhere, so that a mistyped IP address
// is not taken for a name.
var hostName = regexp.MustCompile(`^[\w.-]*[A-Za-z_][\w.-]*$`)

func checkAddress(address string, lowestPort uint64) error {
	host, port, splitErr := net.SplitHostPort(address)
	_, ipErr := netip.ParseAddr(host)
	number, portErr := strconv.ParseUint(port, 10, 16)
	var problem string
	switch {
	case strings.Contains(address, "://"):
		problem = "give HOST:PORT, not a URL"
	case splitErr != nil:
		problem = "give HOST:PORT, such as 192.0.2.1:8080 or [2001:db8::1]:8080"
	case host == "":
		problem = "give the host too, as in 192.0.2.1:" + port
	case ipErr != nil && !hostName.MatchString(host):
		problem = "the host is neither an IP address nor a name"
	case portErr != nil || number < lowestPort:
		problem = fmt.Sprintf("the port is a number from %d to 65535", lowestPort)
	default:
		return nil
	}
	return usagef("bad address %q: %s", address, problem)
}

// A durationFlag is a positive time with a ceiling.
type durationFlag struct{ value, most time.Duration }

func (d *durationFlag) String() string { return d.value.String() }

func (d *durationFlag) Set(text string) (err error) {
	if d.value, err = time.ParseDuration(text); err != nil || d.value < time.Millisecond || d.value > d.most {
		return fmt.Errorf("it takes a time from 1ms to %gs, such as 500ms or 5s", d.most.Seconds())
	}
	return nil
}

func timeoutFlag(flags *flag.FlagSet) *time.Duration {
	timeout := &durationFlag{value: 5 * time.Second, most: time.Hour}
	flags.Var(timeout, "timeout", "give up on each connection attempt after this `TIME`")
	return &timeout.value
}

// A sizeFlag is the size of a benchmark's messages.
type sizeFlag int

var sizeSyntax = regexp.MustCompile(`^(\d{1,9}) *(?:([km])i?)?b?$`)

func (s *sizeFlag) String() string { return formatSize(uint64(*s)) }

func (s *sizeFlag) Set(text string) error {
	if parts := sizeSyntax.FindStringSubmatch(strings.ToLower(strings.TrimSpace(text))); parts != nil {
		n, _ := strconv.ParseInt(parts[1], 10, 64) // nine digits at most
		if n <<= map[string]int{"k": 10, "m": 20}[parts[2]]; n >= 1 && n <= maxMessage {
			*s = sizeFlag(n)
			return nil
		}
	}
	return fmt.Errorf("it takes a size from 1 to %s, such as 512 or 64KiB", formatSize(maxMessage))
}

// A transportsFlag is a set of transports, in the order of allTransports.
type transportsFlag []sdp.Transport

func (l *transportsFlag) String() string { return join(*l, ",") }

func (l *transportsFlag) Set(text string) error {
	named := slices.Clone(*l)
	for name := range strings.SplitSeq(text, ",") {
		var t sdp.Transport
		if err := t.UnmarshalText([]byte(name)); err != nil {
			return err
		}
		named = append(named, t)
	}
	*l = slices.DeleteFunc(slices.Clone(allTransports), func(t sdp.Transport) bool { return !slices.Contains(named, t) })
	return nil
}
