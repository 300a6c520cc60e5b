package gocmd

import (
	"debug/elf"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// This runs first and alone, so that the others find the standard library built.
func TestConcurrentFirstRuns(t *testing.T) {
	t.Run("build", func(t *testing.T) {
		u := newUser(t, nil)
		names := []string{"a", "b", "c"}
		outputs, errs := make([][]byte, len(names)), make([]error, len(names))
		// A dry run makes the copy of GOROOT too, and spares compiling it three times.
		var wg sync.WaitGroup
		for i, name := range names {
			wg.Go(func() { outputs[i], errs[i] = u.command(sdpctl, "go", "build", "-n", "-o", name).CombinedOutput() })
		}
		wg.Wait()
		for i := range names {
			require.NoError(t, errs[i], "%s", outputs[i])
			assert.Contains(t, string(outputs[i]), "packagefile _sdpnet/sdp=")
		}
		entries, err := filepath.Glob(filepath.Join(cacheHome, "sdpnet", "go", "*"))
		require.NoError(t, err)
		assert.Len(t, entries, 3, "one each of GOROOT, the added file and the overlay")
		u.tool("build")
		u.built("app")
	})
}

func TestModuleAndInstallationAreUnchanged(t *testing.T) {
	u := newUser(t, files{
		"go.mod":           "module example.com/app\n\ngo 1.20\n\nrequire golang.org/x/sys v0.1.0\n\nreplace golang.org/x/sys => ./sys\n",
		"sys/go.mod":       "module golang.org/x/sys\n",
		"sys/unix/unix.go": "package unix\n\nconst Whose = \"the user's x/sys\"\n",
		// Since Go 1.21, this recover gives an error.
		"main.go": program(`defer func() { println(unix.Whose, recover() == nil) }(); panic(nil)`, "golang.org/x/sys/unix"),
	}).with("XDG_CACHE_HOME=" + t.TempDir())
	out := u.in(t.TempDir())
	before, installation := snapshot(t, u.dir), snapshot(t, goroot)
	assert.Empty(t, u.tool("build", "-mod=mod", "-o", out.path("hooked")))
	assert.Equal(t, before, snapshot(t, u.dir))
	assert.True(t, installation == snapshot(t, goroot), "the installation has changed") //nolint:testifylint // too long to print

	assert.Contains(t, out.built("hooked"), "the user's x/sys true")
	u.run("go", "build", "-o", out.path("plain"))
	out.sameBuildInfo("plain", "hooked")
}

func TestBuildCache(t *testing.T) {
	// The program is far enough from package net that its other inputs might be a plain build's.
	u := newUser(t, files{
		"main.go":  "package main\n\nimport \"example.com/app/a\"\n\nfunc main() { a.A() }\n",
		"a/a.go":   "package a\n\nimport \"example.com/app/b\"\n\n//go:noinline\nfunc A() { b.B() }\n",
		"b/b.go":   "package b\n\nimport \"net\"\n\n//go:noinline\nfunc B() { connect() }\n" + connect,
		"other.go": "package main\n",
	})
	u.run("go", "build", "-o", "plain")
	u.tool("build")
	u.built("app")
	assert.NotRegexp(t, `/(compile|link|cgo|asm) `, u.tool("build", "-x"), "a second build has nothing to do")

	u.write(files{"other.go": "package main\n\nfunc init() { println(\"edited\") }\n"})
	assert.Equal(t, "example.com/app\n", u.tool("build", "-v"))
	assert.Contains(t, u.built("app"), "edited")
	u.run("go", "build")
	assert.Equal(t, "edited\n", u.run("./app"), "a plain build stays plain")
}

func TestEachProgramThatUsesNet(t *testing.T) {
	u := newUser(t, files{
		"cmd/two/main.go":   program(""),
		"cmd/quiet/main.go": "package main\n\nfunc main() {}\n",
		"lib/lib.go":        "package lib\n\nimport _ \"net\"\n",
	})
	u.with("GOBIN="+u.path("bin")).tool("install", "./...")
	u.built("bin/app")
	u.built("bin/two")
	assert.Contains(t, u.read("bin/two"), "_sdpnet/sdp.")
	assert.NotContains(t, u.read("bin/quiet"), "_sdpnet/sdp.")
}

func TestConnectionsMadeDuringInitialisation(t *testing.T) {
	u := newUser(t, files{
		"go.mod":         "module a.example/app\n\ngo 1.20\n",
		"main.go":        "package main\n\nimport _ \"a.example/app/early\"\n\nfunc main() {}\n",
		"early/early.go": "package early\n\nimport \"net\"\n\nvar _ = connect()\n" + connect,
	})
	u.onShm(1, u.tool("run", "."))
}

func TestCover(t *testing.T) {
	u := newUser(t, files{"counts/keep": "", "wrap": "#!/bin/sh\necho \"$1\" >>\"$0.log\"\nexec \"$@\"\n"})
	u.tool("build", "-cover", "-toolexec", u.path("wrap"))
	u.with("GOCOVERDIR=counts").built("app")
	assert.Contains(t, u.read("wrap.log"), "/cover\n", "the user's -toolexec still runs")
	meta, err := filepath.Glob(u.path("counts/covmeta.*"))
	require.NoError(t, err)
	require.Len(t, meta, 1)
	assert.Contains(t, u.read(meta[0]), "main.go")
	assert.NotContains(t, u.read(meta[0]), "sdp")
}

func TestWithoutCgo(t *testing.T) {
	u := newUser(t, files{"two/main.go": program("")}).with("CGO_ENABLED=0")
	output := u.tool("build", "-o", "bin/", "./...")
	assert.Regexp(t, `^sdpctl go: cgo is off, so this build has shm and TCP only.*\n$`, output)
	u.built("bin/app")
}

func TestTrimpath(t *testing.T) {
	long(t)
	u := newUser(t, nil)
	u.tool("build", "-trimpath")
	u.built("app")
	for _, path := range []string{u.dir, cacheHome, goroot + "/"} {
		assert.False(t, strings.Contains(u.read("app"), path), path) //nolint:testifylint // too long to print
	}

	elsewhere := u.in(t.TempDir()).with("XDG_CACHE_HOME=" + t.TempDir())
	elsewhere.write(files{"go.mod": u.read("go.mod"), "main.go": u.read("main.go")})
	elsewhere.tool("build", "-trimpath")
	elsewhere.run("cmp", "app", u.path("app"))
}

func TestRace(t *testing.T) {
	long(t)
	u := newUser(t, files{
		"racy/main.go": program("n, done := 0, make(chan int); go func() { n++; done <- 0 }(); n++; <-done"),
		"main.go":      "package main\n\nfunc main() {}\n",
		"race.go":      "//go:build race\n\npackage main\n\nimport \"net\"\n\nvar _ = connect()\n" + connect,
	})
	u.onShm(1, u.tool("run", "-race", "."))
	got := u.tryTool("run", "-race", "./racy")
	assert.Contains(t, u.onShm(1, got.output), "DATA RACE")
	assert.Equal(t, 1, got.status)
}

func TestOtherSystemsGetAPlainBuild(t *testing.T) {
	for _, system := range []string{"darwin", "windows"} {
		t.Run(system, func(t *testing.T) {
			u := newUser(t, nil).with("GOOS="+system, "CGO_ENABLED=0")
			note, steps, _ := strings.Cut(u.tool("build", "-n"), "\n")
			assert.Regexp(t, "^sdpctl go: this is a plain build, with TCP only.*"+system, note)
			assert.Contains(t, steps, "GOOS="+system)
			assert.NotContains(t, steps, "sdpnet")
		})
	}
}

func TestCrossCompiling(t *testing.T) {
	long(t)
	u := newUser(t, nil).with("CGO_ENABLED=0")
	windows := u.with("GOOS=windows")
	windows.tool("build", "-o", "hooked.exe")
	windows.run("go", "build", "-o", "plain.exe")
	u.run("cmp", "hooked.exe", "plain.exe")

	arch, machine := "arm64", elf.EM_AARCH64
	if runtime.GOARCH == arch {
		arch, machine = "amd64", elf.EM_X86_64
	}
	u.with("GOARCH=" + arch).tool("build")
	file, err := elf.Open(u.path("app"))
	require.NoError(t, err)
	defer file.Close()
	assert.Equal(t, machine, file.Machine)
	assert.Contains(t, u.read("app"), "_sdpnet/sdp/internal/shm.")
}

// The installation is where the go command puts a toolchain that it downloads, and allows no
// overlay. It is made of symbolic links, as some package managers make theirs.
func TestAnotherInstallation(t *testing.T) {
	u := newUser(t, nil)
	modCache, store := t.TempDir(), t.TempDir()
	root := filepath.Join(modCache, "golang.org", "toolchain@v0.0.1")
	require.NoError(t, os.MkdirAll(root, 0o777))
	u.run("cp", "-RL", "--no-preserve=mode", goroot+"/src", store)
	u.run("cp", "-Rs", store+"/src", root)
	u.run("ln", "-s", goroot+"/bin", goroot+"/pkg", goroot+"/lib", goroot+"/go.env", goroot+"/VERSION", root)
	u = u.with("GOMODCACHE="+modCache, "GOROOT="+root)

	before := snapshot(t, store)
	u.onShm(1, u.tool("run", "."))
	assert.True(t, before == snapshot(t, store), "the installation has changed") //nolint:testifylint // too long to print

	file := store + "/src/net/tcpsock.go"
	u.write(files{file: strings.ReplaceAll(u.read(file), "TCPListener) AcceptTCP(", "TCPListener) Renamed(")})
	u.refused(`go1\.\S+ needs another version of sdpctl: .*does not fit`, "build", "-x")
}
