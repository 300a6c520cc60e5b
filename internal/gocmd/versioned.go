package gocmd

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
)

var switchMessage = regexp.MustCompile(`; switching to (go\S+)`)

// enterScratchModule makes a module that requires the command line's path@version,
// and directs questions to it, because go list does not take that form.
func (b *build) enterScratchModule() (remove func(), err error) {
	dir, err := os.MkdirTemp("", "sdpctl-go-")
	if err != nil {
		return func() {}, err
	}
	remove = func() { os.RemoveAll(dir) }
	if err := os.WriteFile(filepath.Join(dir, "go.mod"), []byte("module sdpctl.invalid/scratch\n\ngo 1.21\n"), 0o666); err != nil {
		return remove, err
	}
	b.dir, b.extraEnv = dir, []string{"GOWORK=off"}
	args := append([]string{"get", "-modfile="}, b.line.words("modcacherw")...)
	_, messages, err := b.ask(append(append(args, "--"), b.line.packages...)...)
	// For a module that needs a newer Go, go get has chosen the release that go install
	// would. It writes only the oldest one that will do into go.mod.
	if all := switchMessage.FindAllStringSubmatch(messages, -1); err == nil && all != nil {
		err = os.Setenv("GOTOOLCHAIN", all[len(all)-1][1])
	}
	return remove, err
}

// patterns returns the command line's packages in the form that go list takes.
func (b *build) patterns() (patterns []string) {
	for _, arg := range b.line.packages {
		if b.line.versioned() {
			arg, _, _ = strings.Cut(arg, "@")
		}
		patterns = append(patterns, arg)
	}
	return patterns
}

// pinVersion keeps a query such as "latest" from finding another version the second time.
func (l *commandLine) pinVersion(version string) {
	_, query, _ := strings.Cut(l.packages[0], "@")
	for i, arg := range l.packages {
		if path, ok := strings.CutSuffix(arg, "@"+query); ok {
			l.packages[i] = path + "@" + version
		}
	}
}
