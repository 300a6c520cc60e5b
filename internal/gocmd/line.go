package gocmd

import (
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// ErrUsage marks a command line that does not start with one of the verbs.
var ErrUsage = errors.New("give build, install, run or test")

var (
	verbs = []string{"build", "install", "run", "test"}

	// The go command's flags must be known, to tell their values from packages.
	valueFlags = strings.Fields(`C asmflags buildmode compiler covermode coverpkg debug-actiongraph
		debug-runtime-trace debug-trace exec gccgoflags gcflags installsuffix ldflags mod modfile o overlay
		p pgo pkgdir tags toolexec vet`)
	boolFlags = strings.Fields(`a asan buildvcs c cover json linkshared modcacherw msan n race trimpath v work x`)
	// These may also have the prefix "test.".
	testValueFlags = strings.Fields(`bench benchtime blockprofile blockprofilerate count coverprofile cpu
		cpuprofile fuzz fuzzminimizetime fuzztime list memprofile memprofilerate mutexprofile
		mutexprofilefraction outputdir parallel run shuffle skip timeout trace`)
	testBoolFlags = strings.Fields(`artifacts benchmem failfast fullpath short v`)
)

// A commandLine is a go command line, taken apart as the go command would do it.
// Whatever is wrong with it stays in place, for the go command to report.
type commandLine struct {
	dir, verb string
	help      bool
	before    []option // the flags before the packages
	packages  []string
	after     []option // only go test has flags here
	rest      []string // the arguments of the program or the test
	defaults  []option // from GOFLAGS
}

// An option is a flag with its value. One that go does not know has no name.
type option struct {
	name, value string
	words       []string
}

func parseLine(args []string) (*commandLine, error) {
	l := new(commandLine)
	// The flag -C may stand just before the verb or just after it.
	args = l.takeDir(args)
	if len(args) == 0 {
		return nil, ErrUsage
	} else if !slices.Contains(verbs, args[0]) {
		return nil, fmt.Errorf("%w, not %q", ErrUsage, args[0])
	}
	l.verb, args = args[0], args[1:]
	if l.dir == "" {
		args = l.takeDir(args)
	}

	l.before, args = l.takeFlags(args)
	if l.verb != "test" && len(args) > 0 && args[0] == "--" {
		l.before, args = append(l.before, option{words: args[:1]}), args[1:]
	}
	n := len(args)
	switch l.verb {
	case "run":
		if n = countWhile(args, func(arg string) bool { return strings.HasSuffix(arg, ".go") }); n == 0 {
			n = min(1, len(args))
		}
	case "test":
		n = countWhile(args, func(arg string) bool { return !isFlag(arg) })
		if slices.ContainsFunc(l.before, func(o option) bool { return o.name == "" }) {
			n = 0 // a flag of the test's own ends the list of packages
		}
	}
	l.packages, l.rest = slices.Clone(args[:n]), args[n:]
	if l.verb == "test" && n > 0 {
		l.after, l.rest = l.takeFlags(l.rest)
	}
	return l, nil
}

func countWhile(args []string, ok func(string) bool) (n int) {
	for n < len(args) && ok(args[n]) {
		n++
	}
	return n
}

func isFlag(arg string) bool { return len(arg) > 1 && arg[0] == '-' }

func cutFlag(arg string) (name, value string, hasValue bool) {
	return strings.Cut(strings.TrimPrefix(arg[1:], "-"), "=")
}

func (l *commandLine) takeDir(args []string) []string {
	if len(args) > 0 && isFlag(args[0]) {
		if o := l.firstOption(args); o.name == "C" && o.value != "" {
			l.dir = o.value
			return args[len(o.words):]
		}
	}
	return args
}

// takeFlags takes the flags from the front of args.
func (l *commandLine) takeFlags(args []string) (options []option, rest []string) {
	for len(args) > 0 && isFlag(args[0]) && args[0] != "--" {
		name, _, hasValue := cutFlag(args[0])
		if l.verb == "test" && name == "args" && !hasValue {
			break
		}
		l.help = l.help || name == "h" || name == "help"
		o := l.firstOption(args)
		options, args = append(options, o), args[len(o.words):]
	}
	return options, args
}

// firstOption reads the flag at the front of args.
func (l *commandLine) firstOption(args []string) option {
	name, value, hasValue := cutFlag(args[0])
	short := strings.TrimPrefix(name, "test.")
	takesValue := slices.Contains(valueFlags, name) || slices.Contains(testValueFlags, short)
	isBool := slices.Contains(boolFlags, name) || slices.Contains(testBoolFlags, short)
	switch {
	case hasValue && (takesValue || isBool):
		return option{name, value, args[:1]}
	case isBool:
		return option{name, "true", args[:1]}
	case takesValue && len(args) > 1:
		return option{name, args[1], args[:2]}
	case l.verb == "test" && !hasValue && len(args) > 1 && !isFlag(args[1]):
		return option{words: args[:2]} // go test takes that for the value of the test's flag
	}
	return option{words: args[:1]}
}

func (l *commandLine) setDefaults(goflags string) {
	for _, word := range splitQuoted(goflags) {
		if isFlag(word) {
			l.defaults = append(l.defaults, l.firstOption([]string{word}))
		}
	}
}

// value returns a flag's last value, on the command line or else in GOFLAGS.
func (l *commandLine) value(name string) string {
	for _, o := range slices.Backward(slices.Concat(l.defaults, l.before, l.after)) {
		if o.name == name {
			return o.value
		}
	}
	return ""
}

// set gives a flag a value, in place of any that it has.
func (l *commandLine) set(name, value string) {
	ours := option{name, value, []string{"-" + name + "=" + value}}
	found := false
	// None can be removed, since that could change what the next word means to go test.
	for _, options := range [][]option{l.before, l.after} {
		for i, o := range options {
			if o.name == name {
				options[i], found = ours, true
			}
		}
	}
	if !found {
		l.before = slices.Insert(l.before, 0, ours)
	}
}

// words returns the flags with the given names, as they stand on the command line.
func (l *commandLine) words(names ...string) (words []string) {
	for _, o := range slices.Concat(l.before, l.after) {
		if slices.Contains(names, o.name) {
			words = append(words, o.words...)
		}
	}
	return words
}

// args puts the command line together again, without -C.
func (l *commandLine) args() []string {
	args := []string{l.verb}
	for _, o := range slices.Concat(l.before, []option{{words: l.packages}}, l.after) {
		args = append(args, o.words...)
	}
	return append(args, l.rest...)
}

// versioned reports whether the packages are of the form path@version, which makes
// the go command ignore the current module.
func (l *commandLine) versioned() bool {
	return (l.verb == "install" || l.verb == "run") && slices.ContainsFunc(l.packages, func(arg string) bool {
		return strings.Contains(arg, "@") && !strings.HasPrefix(arg, ".") && !filepath.IsAbs(arg) && !strings.HasSuffix(arg, ".go")
	})
}

// covers reports whether the build may instrument packages for coverage.
func (l *commandLine) covers() bool {
	cover, _ := strconv.ParseBool(l.value("cover"))
	return cover || l.value("covermode") != "" || l.value("coverpkg") != ""
}

var quotedField = regexp.MustCompile(`'([^']*)'|"([^"]*)"|(\S+)`)

// splitQuoted splits at spaces as the go command does: a whole field may be in
// quotes, and nothing is escaped.
func splitQuoted(text string) (fields []string) {
	for _, m := range quotedField.FindAllStringSubmatch(text, -1) {
		fields = append(fields, m[1]+m[2]+m[3])
	}
	return fields
}

// quote is the reverse of splitQuoted, for one field.
func quote(field string) string {
	if strings.Contains(field, "'") {
		return `"` + field + `"`
	}
	return "'" + field + "'"
}

// splitTags reads the value of -tags, which has commas or, in an older form, spaces.
func splitTags(value string) []string {
	if strings.ContainsAny(value, " '") {
		// In this form a tag with a comma can be written, but no file can ask for it.
		return slices.DeleteFunc(splitQuoted(value), func(tag string) bool { return strings.Contains(tag, ",") })
	}
	return strings.FieldsFunc(value, func(r rune) bool { return r == ',' })
}
