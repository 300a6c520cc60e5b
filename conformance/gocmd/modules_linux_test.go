package gocmd

import (
	"archive/zip"
	"bytes"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// publish puts a module on the proxy that withProxy sets up.
func (u user) publish(path, version string, content files) {
	var archive bytes.Buffer
	w := zip.NewWriter(&archive)
	for name, text := range content {
		file, err := w.Create(path + "@" + version + "/" + name)
		require.NoError(u.t, err)
		_, err = file.Write([]byte(text))
		require.NoError(u.t, err)
	}
	require.NoError(u.t, w.Close())
	dir := "_proxy/" + path + "/@v/"
	u.write(files{
		dir + "list":            version + "\n",
		dir + version + ".info": `{"Version": "` + version + `"}`,
		dir + version + ".mod":  content["go.mod"],
		dir + version + ".zip":  archive.String(),
	})
}

// withProxy gives the user an empty module cache, and a proxy that has a server and its dependency.
func (u user) withProxy() user {
	u.publish("example.org/dep", "v1.0.0", files{
		"go.mod":       "module example.org/dep\n\ngo 1.20\n",
		"dep.go":       "package dep\n\nconst Text = \"dep\"\n",
		"main/main.go": program(""),
	})
	u.publish("example.com/server", "v1.2.3", files{
		"go.mod":              "module example.com/server\n\ngo 1.20\n\nrequire example.org/dep v1.0.0\n",
		"cmd/served/main.go":  program("println(dep.Text, page)", "example.org/dep"),
		"cmd/served/page.go":  "package main\n\nimport _ \"embed\"\n\n//go:embed page.txt\nvar page string\n",
		"cmd/served/page.txt": "embedded",
		"server_test.go":      testFile("server", ""),
	})
	return u.with("GOPROXY=file://"+u.path("_proxy"), "GOSUMDB=off", "GOMODCACHE="+u.t.TempDir(), "GOFLAGS=-buildvcs=false -modcacherw")
}

const server = "example.com/server/cmd/served"

func TestPackageAtVersion(t *testing.T) {
	u := newUser(t, nil).withProxy()
	before := u.read("go.mod")
	output := u.with("GOBIN="+u.path("hooked")).tool("install", server+"@latest")
	assert.Equal(t, "go: downloading example.com/server v1.2.3\ngo: downloading example.org/dep v1.0.0\n", output)
	assert.Contains(t, u.built("hooked/served"), "dep embedded")
	assert.Equal(t, before, u.read("go.mod"))

	u.with("GOBIN="+u.path("plain")).run("go", "install", server+"@latest")
	assert.Equal(t, "dep embedded\n", u.run("plain/served"))
	u.sameBuildInfo("plain/served", "hooked/served")

	u.onShm(1, u.in(t.TempDir()).tool("run", server+"@v1.2.3"))
	got := u.tryTool("install", server+"@v1.9.9")
	assert.Equal(t, 1, got.status)
	assert.Contains(t, got.output, "v1.9.9")
}

func TestProgramOfADependency(t *testing.T) {
	u := newUser(t, files{"go.mod": "module example.com/app\n\ngo 1.24\n"}).withProxy()
	u.run("go", "get", "-tool", server)
	u.tool("build", "-o", "bin/", ".", server)
	u.built("bin/app")
	u.built("bin/served")
	u.onShm(1, u.tool("test", "-v", "example.com/server"))

	// Some projects can only be built from their own directory.
	inside := u.in(strings.TrimSpace(u.run("go", "list", "-f={{.Module.Dir}}", "example.org/dep")))
	inside.onShm(1, inside.tool("run", "./main"))

	// A module that arrives later is found too.
	u.publish("example.net/late", "v1.0.0", files{"go.mod": "module example.net/late\n", "late.go": "package late\n"})
	u.write(files{"late.go": "package main\n\nimport _ \"example.net/late\"\n"})
	u.run("go", "get", "example.net/late")
	assert.Equal(t, "all modules verified\n", u.run("go", "mod", "verify"))
	assert.Empty(t, u.with("GOPROXY=off").tool("build", "-o", "bin/", ".", server))
}

func TestVendoring(t *testing.T) {
	u := newUser(t, files{"go.mod": "module example.com/app\n\ngo 1.24\n", "main.go": program("println(dep.Text)", "example.org/dep")}).withProxy()
	u.run("go", "get", "-tool", server)
	u.run("go", "mod", "vendor")
	before := snapshot(t, u.path("vendor"))
	u.with("GOPROXY=off", "GOMODCACHE="+t.TempDir()).tool("build", "-o", "bin/", ".", server)
	u.built("bin/app")
	u.built("bin/served")
	assert.Equal(t, before, snapshot(t, u.path("vendor")))
}

func TestWorkspace(t *testing.T) {
	u := newUser(t, files{
		"go.work":           "go 1.20\n\nuse (\n\t.\n\t./other\n)\n",
		"main.go":           program("lib.Call()", "example.com/other/lib"),
		"other/go.mod":      "module example.com/other\n\ngo 1.20\n",
		"other/lib/lib.go":  "package lib\n\nfunc Call() {}\n",
		"other/two/main.go": program(""),
	})
	u.tool("build", "-o", "bin/", ".", "example.com/other/two")
	u.built("bin/app")
	u.built("bin/two")
	assert.NoFileExists(t, u.path("go.work.sum"))
}

func TestWithoutModules(t *testing.T) {
	u := newUser(t, nil).with("GO111MODULE=off")
	u.onShm(1, u.tool("run", "main.go"))
}

func TestModulesOwnCopy(t *testing.T) {
	u := newUser(t, files{
		"go.mod":           "module example.com/app\n\ngo 1.26.0\n\nrequire " + module + " v0.0.0\n\nreplace " + module + " => " + repository + "\n",
		"main.go":          program(`println(sdp.TransportOf(c).String(), sdp.ReadStats().Transports[sdp.SharedMemory].Dialed)`, module+"/sdp"),
		"unaware/main.go":  program(""),
		"tested/a_test.go": testFile("tested", ""),
	})
	u.write(files{"go.sum": u.read(repository + "/go.sum")})
	u.run("go", "build", "-mod=mod", "-n")
	u.tool("build", "-o", "bin/", "./...")
	u.tool("test", "-c", "-vet=off", "-o", "bin/", "./tested")
	assert.Contains(t, u.built("bin/app"), "shm 1\n")
	for _, name := range []string{"bin/app", "bin/unaware", "bin/tested.test"} {
		u.built(name)
		symbols := u.run("go", "tool", "nm", name)
		assert.Contains(t, symbols, module+"/sdp.init", name)
		assert.NotContains(t, symbols, "_sdpnet/", name)
	}
}

func TestModulesOldCopyIsRefused(t *testing.T) {
	u := newUser(t, files{
		"go.mod":         "module example.com/app\n\ngo 1.20\n\nrequire " + module + " v0.0.1\n\nreplace " + module + " => ./old\n",
		"main.go":        program("sdp.Listen()", module+"/sdp"),
		"old/go.mod":     "module " + module + "\n",
		"old/sdp/sdp.go": "package sdp\n\nfunc Listen() {}\n",
	})
	const message = `example.com/app imports .* lacks the hooks .*v0\.0\.1 .*needs ` + module + ` at `
	u.refused(message, "build", "-x")
	u.write(files{"old/sdp/hooks.go": "package sdp\n\ntype patchedNet interface{ SDPNetHooksV0() }\n"})
	u.refused(message, "build", "-x")
}
