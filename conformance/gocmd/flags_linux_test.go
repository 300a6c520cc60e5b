package gocmd

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestFlags(t *testing.T) {
	u := newUser(t, files{
		"main.go": "package main\n\nvar set string\n\nfunc main() { println(set) }\n",
		// Only the flags tell that the program uses package net.
		"tagged.go": "//go:build one && two\n\npackage main\n\nimport \"net\"\n\nvar _ = connect()\n" + connect,
	})
	outside := u.in(t.TempDir())
	require.NoError(t, os.Symlink(u.dir, outside.path("link")))

	outside.tool("-C", "link", "build", "-tags", "one two", "-ldflags", "-X main.set=flag", "-o", "a")
	assert.Contains(t, u.built("a"), "flag")
	assert.Contains(t, u.run("go", "version", "-m", "a"), "-tags=one,two,sdpctl\n")

	outside.with("GOFLAGS=-tags=one,two '-ldflags=-X main.set=environment'").tool("build", "-C", u.dir, "-o", "b")
	assert.Contains(t, u.built("b"), "environment")

	assert.Equal(t, "\n", u.with("GOFLAGS=-tags=one,two").tool("run", "-tags=one", "."), "the command line wins")
}

func TestRunGivesTheProgramItsArgumentsAndInput(t *testing.T) {
	u := newUser(t, files{"sub/main.go": program(`fmt.Printf("%q", os.Args[1:]); io.Copy(os.Stdout, os.Stdin)`, "fmt", "io", "os")})
	for _, pkg := range []string{"./sub", "sub/main.go"} {
		cmd := u.command(sdpctl, "go", "run", pkg, "-tags", "two words", "-h", "x.go")
		cmd.Stdin = strings.NewReader("input")
		output, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s", output)
		assert.Contains(t, u.onShm(1, string(output)), `["-tags" "two words" "-h" "x.go"]input`)
	}
}

func TestFailuresAreTheGoCommands(t *testing.T) {
	u := newUser(t, files{
		"exit/main.go":    program("os.Exit(3)", "os"),
		"broken/main.go":  program("undefined()"),
		"syntax/main.go":  "package main\n\nimport \"net\"\n\nfunc main( {}\n",
		"missing/main.go": program("", "example.com/missing"),
		"bad/go.mod":      "nonsense\n",
		"bad.json":        "{",
	}).with("SDP_LOG=")
	for _, line := range []string{
		"run ./exit", "build ./broken", "build ./syntax", "build ./missing", "build ./nowhere", "build -C bad", "run",
		"build -unknown", "build -tags", "build -h", "build -mod=bad", "build -v -C exit", "build -overlay bad.json",
		"build . -v", "test -count=x", "build example.com/a@v1.0.0",
	} {
		want := u.try("go", strings.Fields(line)...)
		require.NotZero(t, want.status, line)
		assert.Equal(t, want, u.tryTool(strings.Fields(line)...), line)
	}
}

func TestSignals(t *testing.T) {
	u := newUser(t, files{"main.go": program(`stop := make(chan os.Signal, 1)
		signal.Notify(stop, os.Interrupt)
		go func() { os.Stdin.Read(make([]byte, 1)); os.Exit(0) }()
		fmt.Println("ready")
		fmt.Println(<-stop)
		os.Exit(7)`, "fmt", "os", "os/signal")}).with("GOTMPDIR=" + t.TempDir())
	// A terminal signals the whole group, and a supervisor only its child.
	end := func(sig syscall.Signal, group bool, name string, args ...string) string {
		cmd := u.command(name, args...)
		cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
		_, err := cmd.StdinPipe() // Wait closes it, which ends a program that is left behind
		require.NoError(t, err)
		r, w, err := os.Pipe()
		require.NoError(t, err)
		defer r.Close()
		cmd.Stdout = w
		require.NoError(t, cmd.Start())
		w.Close()
		output := bufio.NewReader(r)
		line, err := output.ReadString('\n')
		require.NoError(t, err)
		require.Equal(t, "ready\n", line)
		pid := cmd.Process.Pid
		if group {
			pid = -pid
		}
		require.NoError(t, syscall.Kill(pid, sig))
		result := cmd.Wait()
		rest, err := io.ReadAll(output)
		require.NoError(t, err)
		return fmt.Sprint(string(rest), result)
	}
	assert.Equal(t, end(syscall.SIGINT, true, "go", "run", "."), end(syscall.SIGINT, true, sdpctl, "go", "run", "."))
	assert.Equal(t, "signal: terminated", end(syscall.SIGTERM, false, sdpctl, "go", "run", "."))
}

func TestUsersOverlay(t *testing.T) {
	u := newUser(t, files{
		"main.go":      "package main\n\nfunc main() {}\n",
		"main.txt":     program("println(list.Added)", "container/list"),
		"added.txt":    "package list\n\nconst Added = \"added to GOROOT\"\n",
		"overlay.json": fmt.Sprintf(`{"Replace": {"main.go": "main.txt", %q: "added.txt"}}`, goroot+"/src/container/list/added.go"),
		"clash.json":   fmt.Sprintf(`{"Replace": {%q: %[1]q}}`, goroot+"/src/net/tcpsock_posix.go"),
	})
	if strings.Contains(goroot, "toolchain@") {
		t.Skip("the go command allows no overlay on a toolchain that it downloaded")
	}
	u.refused("-overlay replaces .*tcpsock_posix.go", "build", "-overlay=clash.json")
	assert.Contains(t, u.onShm(1, u.tool("run", "-overlay", "overlay.json", ".")), "added to GOROOT")
}

func TestUsersToolexec(t *testing.T) {
	u := newUser(t, files{"wrap": "#!/bin/sh\necho \"$@\" >>\"$0.log\"\nexec \"$@\"\n"})
	u.tool("build", "-toolexec", u.path("wrap"))
	u.built("app")
	assert.Regexp(t, `/compile .*main\.go`, u.read("wrap.log"))
}
