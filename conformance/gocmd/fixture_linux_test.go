package gocmd

import (
	"bytes"
	"debug/buildinfo"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

const module = "github.com/sdpnet/sdpnet"

// These are set once, before the tests.
var (
	sdpctl     string // installed from a clone that is gone
	cacheHome  string
	repository string
	goroot     string
)

func TestMain(m *testing.M) {
	if os.Getenv("SDP_TEST_BUILDS") == "" {
		fmt.Println("skipped: SDP_TEST_BUILDS is unset")
		return
	}
	// The space is for the flags that carry a path.
	dir, err := os.MkdirTemp("", "sdpctl go ")
	if err == nil {
		err = install(dir)
	}
	finish := func(status int) {
		os.RemoveAll(dir)
		os.Exit(status)
	}
	if err != nil {
		fmt.Println(err)
		finish(1)
	}
	goleak.VerifyTestMain(m, goleak.Cleanup(finish))
}

func install(dir string) (err error) {
	sdpctl, cacheHome = filepath.Join(dir, "sdpctl"), filepath.Join(dir, "cache")
	if repository, err = filepath.Abs("../.."); err != nil {
		return err
	}
	output, err := exec.Command("go", "env", "GOROOT", "GOCACHE").Output()
	if err != nil {
		return err
	}
	var goCache string
	goroot, goCache, _ = strings.Cut(strings.TrimSpace(string(output)), "\n")
	os.Setenv("GOCACHE", goCache) // which would otherwise move with XDG_CACHE_HOME

	clone := filepath.Join(dir, "clone")
	for _, name := range []string{"bufpool", "cmd", "internal", "sdp", "verbs"} {
		err = errors.Join(err, os.CopyFS(filepath.Join(clone, name), os.DirFS(filepath.Join(repository, name))))
	}
	for _, name := range []string{"go.mod", "go.sum", "source.go"} {
		text, readErr := os.ReadFile(filepath.Join(repository, name))
		err = errors.Join(err, readErr, os.WriteFile(filepath.Join(clone, name), text, 0o666))
	}
	if err != nil {
		return err
	}
	if output, err := exec.Command("go", "-C", clone, "build", "-o", sdpctl, "./cmd/sdpctl").CombinedOutput(); err != nil {
		return fmt.Errorf("building sdpctl: %w\n%s", err, output)
	}
	return os.RemoveAll(clone)
}

// connect is a declaration for any package: it makes one connection, with package net alone.
const connect = `
func connect() *net.TCPConn {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		panic(err)
	}
	defer ln.(*net.TCPListener).Close()
	c, err := net.Dial("tcp", ln.Addr().String())
	if err != nil {
		panic(err)
	}
	return c.(*net.TCPConn)
}
`

// program returns a main package that connects, and then runs body.
func program(body string, imports ...string) string {
	text := "package main\n\nimport \"net\"\n"
	for _, path := range imports {
		text += fmt.Sprintf("import %q\n", path)
	}
	return text + "\nfunc main() {\n\tc := connect()\n\tdefer c.Close()\n\t" + body + "\n}\n" + connect
}

// testFile returns a file with a test that connects, and then runs body.
func testFile(pkg, body string) string {
	return "package " + pkg + "\n\nimport (\n\t\"net\"\n\t\"testing\"\n)\n\nfunc TestConnect(t *testing.T) {\n\tconnect().Close()\n\t" + body + "\n}\n" + connect
}

type files map[string]string

// A user has a directory and an environment, and no network.
type user struct {
	t   *testing.T
	dir string
	env []string
}

// newUser makes a module with a program in it. The given files are added, or replace those.
func newUser(t *testing.T, extra files) user {
	t.Parallel()
	u := user{t: t, dir: t.TempDir()}.with("XDG_CACHE_HOME="+cacheHome, "GOPROXY=off", "GOFLAGS=-buildvcs=false", "GOWORK=", "CGO_ENABLED=1", "SDP_LOG=debug")
	u.write(files{"go.mod": "module example.com/app\n\ngo 1.20\n", "main.go": program("")})
	u.write(extra)
	return u
}

func (u user) with(env ...string) user {
	u.env = slices.Concat(u.env, env)
	return u
}

func (u user) in(dir string) user {
	u.dir = u.path(dir)
	return u
}

func (u user) path(name string) string {
	if filepath.IsAbs(name) {
		return name
	}
	return filepath.Join(u.dir, name)
}

func (u user) write(all files) {
	for name, text := range all {
		require.NoError(u.t, os.MkdirAll(filepath.Dir(u.path(name)), 0o777))
		require.NoError(u.t, os.WriteFile(u.path(name), []byte(text), 0o777))
	}
}

func (u user) read(name string) string {
	text, err := os.ReadFile(u.path(name))
	require.NoError(u.t, err)
	return string(text)
}

func (u user) command(name string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(u.t.Context(), name, args...)
	cmd.Dir = u.dir
	cmd.Env = append(cmd.Environ(), u.env...)
	return cmd
}

type outcome struct {
	status int
	output string
}

func (u user) try(name string, args ...string) outcome {
	u.t.Helper()
	cmd := u.command(name, args...)
	output, err := cmd.CombinedOutput()
	require.NotNil(u.t, cmd.ProcessState, "%v", err)
	return outcome{cmd.ProcessState.ExitCode(), string(output)}
}

func (u user) run(name string, args ...string) string {
	u.t.Helper()
	got := u.try(name, args...)
	require.Zero(u.t, got.status, "%s %q:\n%s", name, args, got.output)
	return got.output
}

func (u user) tryTool(args ...string) outcome {
	u.t.Helper()
	return u.try(sdpctl, append([]string{"go"}, args...)...)
}

// tool runs sdpctl go, which must succeed.
func (u user) tool(args ...string) string {
	u.t.Helper()
	return u.run(sdpctl, append([]string{"go"}, args...)...)
}

// refused requires that sdpctl go fails with a message of its own, and builds nothing.
func (u user) refused(message string, args ...string) {
	u.t.Helper()
	got := u.tryTool(args...)
	assert.Equal(u.t, 1, got.status)
	assert.Regexp(u.t, `^sdpctl go: .*`+message+`.*\n$`, got.output)
	assert.NoFileExists(u.t, u.path("app"))
}

// onShm requires that the library has logged this many connections, all on shared memory.
func (u user) onShm(n int, output string) string {
	u.t.Helper()
	var transports []string
	for line := range strings.Lines(output) {
		if _, rest, ok := strings.Cut(line, `msg="sdp: connected"`); ok {
			_, name, _ := strings.Cut(rest, "transport=")
			transports = append(transports, strings.TrimSpace(name))
		}
	}
	require.Equal(u.t, slices.Repeat([]string{"shm"}, n), transports, output)
	return output
}

// built runs a program, whose one connection must be on shared memory.
func (u user) built(name string) string {
	u.t.Helper()
	return u.onShm(1, u.run(u.path(name)))
}

// sameBuildInfo requires that go version -m shows nothing but the tool's tag as a difference.
func (u user) sameBuildInfo(plain, hooked string) {
	u.t.Helper()
	want, err := buildinfo.ReadFile(u.path(plain))
	require.NoError(u.t, err)
	got, err := buildinfo.ReadFile(u.path(hooked))
	require.NoError(u.t, err)
	before, after, tagged := strings.Cut(got.String(), "build\t-tags=sdpctl\n")
	assert.True(u.t, tagged, got)
	assert.Equal(u.t, want.String(), before+after)
}

// snapshot describes a tree, so that any change to it shows.
func snapshot(t *testing.T, dir string) string {
	var text bytes.Buffer
	require.NoError(t, fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		info, err := entry.Info()
		if err == nil {
			fmt.Fprintln(&text, name, info.Mode(), info.Size(), info.ModTime())
		}
		return err
	}))
	return text.String()
}

func long(t *testing.T) {
	if !testkit.Long() {
		t.Skip("builds the standard library once more, and SDP_TEST_LONG is unset")
	}
}
