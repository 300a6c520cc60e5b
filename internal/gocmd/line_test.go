package gocmd

import (
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func parse(t *testing.T, text string) *commandLine {
	t.Helper()
	l, err := parseLine(splitQuoted(text))
	require.NoError(t, err, text)
	return l
}

func TestPackages(t *testing.T) {
	for text, want := range map[string]string{
		"build":                                   "",
		"build -o out -race a b":                  "a b",
		"build --o=out --ldflags '-s -w' a":       "a",
		"build -trimpath=false -- a":              "a",
		"build -o -tags a":                        "a",
		"install -p 2 a@v1 b@v1":                  "a@v1 b@v1",
		"run -exec sudo a b -tags x":              "a",
		"run a.go b.go c d.go":                    "a.go b.go",
		"run -- a b":                              "a",
		"test -run X a b -count 1 c":              "a b",
		"test -test.run X -test.v a":              "a",
		"test -short -c -o out a":                 "a",
		"test -own a":                             "",
		"test -own=1 a":                           "",
		"test -args a":                            "",
		"test -- a":                               "",
		"test a -own value -v b":                  "a",
		"test -coverpkg ./... -vet off -json ./a": "./a",
	} {
		l := parse(t, text)
		assert.Equal(t, want, strings.Join(l.packages, " "), text)
		assert.Equal(t, splitQuoted(text), l.args(), text)
	}
}

func TestSetReplacesOnlyTheGoCommandsFlag(t *testing.T) {
	for text, want := range map[string][2]string{
		"build a":                          {"env", "build -tags=new a"},
		"build -tags= a":                   {"", "build -tags=new a"},
		"build -tags x -v --tags=y -- a":   {"y", "build -tags=new -v -tags=new -- a"},
		"build -o -tags a":                 {"env", "build -tags=new -o -tags a"},
		"run -tags x a -tags y":            {"x", "run -tags=new a -tags y"},
		"test -tags x a -tags y word":      {"y", "test -tags=new a -tags=new word"},
		"test a -own value -tags y":        {"y", "test a -own value -tags=new"},
		"test -own -tags y word":           {"y", "test -own -tags=new word"},
		"test a -v word -tags y":           {"env", "test -tags=new a -v word -tags y"},
		"test a -args -tags y":             {"env", "test -tags=new a -args -tags y"},
		"test a -- -tags y":                {"env", "test -tags=new a -- -tags y"},
		"test a -run -tags -count 1 -tags": {"env", "test -tags=new a -run -tags -count 1 -tags"},
	} {
		l := parse(t, text)
		l.setDefaults("-tags=old '-ldflags=-s -w' --tags=env")
		assert.Equal(t, want[0], l.value("tags"), text)
		l.set("tags", "new")
		assert.Equal(t, want[1], strings.Join(l.args(), " "), text)
	}
}

func TestDirectory(t *testing.T) {
	for text, want := range map[string][2]string{
		"-C d build a":      {"d", "build a"},
		"--C=d build a":     {"d", "build a"},
		"test -C d a":       {"d", "test a"},
		"build -v -C d":     {"", "build -v -C d"}, // for go to refuse
		"-C d build -C e a": {"d", "build -C e a"},
	} {
		l := parse(t, text)
		assert.Equal(t, want, [2]string{l.dir, strings.Join(l.args(), " ")}, text)
	}
}

func TestTags(t *testing.T) {
	for _, value := range []string{"a,b", ",a,,b,", "a b", " a  b ", "'a' \"b\"", "a b c,d"} {
		assert.Equal(t, []string{"a", "b"}, splitTags(value), value)
	}
}

func TestVersioned(t *testing.T) {
	for text, want := range map[string]bool{
		"install a.b/c@latest": true,
		"run a.b/c@v1 x":       true,
		"run . me@host":        false,
		"install ./a@b":        false,
		"run a@b/main.go":      false,
		"build a.b/c@v1":       false,
	} {
		assert.Equal(t, want, parse(t, text).versioned(), text)
	}
}

// A flag that a Go release adds must be added here, or its value would be taken for a package.
func TestEveryDocumentedFlagIsKnown(t *testing.T) {
	documented := regexp.MustCompile(`(?m)^\t-(\w+)( \S.*)?$`)
	seen := 0
	for _, topic := range []string{"build", "test", "testflag"} {
		help, err := exec.Command("go", "help", topic).Output()
		require.NoError(t, err)
		for _, m := range documented.FindAllStringSubmatch(string(help), -1) {
			if name := m[1]; name != "args" {
				o := new(commandLine).firstOption([]string{"-" + name, "next"})
				assert.Equal(t, name, o.name)
				assert.Equal(t, m[2] != "", o.value == "next", "whether -%s takes a value", name)
				seen++
			}
		}
	}
	assert.Greater(t, seen, 50)
}

func FuzzLine(f *testing.F) {
	f.Add("test -run X a b -own value -tags=x -args -v")
	f.Add("-C d run -- a.go b.go -x")
	f.Fuzz(func(t *testing.T, text string) {
		args := strings.Split(text, " ")
		l, err := parseLine(slices.Clone(args))
		if err != nil {
			require.ErrorIs(t, err, ErrUsage)
			return
		}
		if l.dir == "" {
			require.Equal(t, args, l.args())
		}
		l.set("tags", "ours")
		again, err := parseLine(l.args())
		require.NoError(t, err)
		require.Equal(t, "ours", again.value("tags"))
		require.Equal(t, l.packages, again.packages)
	})
}
