package gocmd

import (
	"go/version"
	"os"
	"regexp"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// Each release is one that the go command downloads because the module asks for it.
func TestEachGoRelease(t *testing.T) {
	long(t)
	online := []string{"GOPROXY=" + os.Getenv("GOPROXY"), "GOTOOLCHAIN=auto", "GOROOT="}
	u := newUser(t, nil).with(online...)
	var releases []string
	list := u.run("go", "list", "-m", "-versions", "golang.org/toolchain")
	for _, m := range regexp.MustCompile(`-(go1\.\d+\.\d+)\.linux-`+runtime.GOARCH+`\b`).FindAllStringSubmatch(list, -1) {
		if version.Compare(m[1], "go1.26") >= 0 {
			releases = append(releases, m[1])
		}
	}
	require.Contains(t, releases, "go1.26.0")

	for _, release := range releases {
		t.Run(release, func(t *testing.T) {
			u := newUser(t, files{"go.mod": "module example.com/app\n\ngo 1.20\n\ntoolchain " + release + "\n"})
			u = u.with(online...).with("GOTOOLCHAIN=go1.26.0+auto", "XDG_CACHE_HOME="+t.TempDir())
			u.tool("build")
			u.built("app")
			assert.Equal(t, "app: "+release+"\n", u.run("go", "version", "app"))
		})
	}

	t.Run("path@version", func(t *testing.T) {
		newest := slices.MaxFunc(releases, version.Compare)
		u := newUser(t, nil)
		u.publish("example.com/new", "v1.0.0", files{"go.mod": "module example.com/new\n\ngo " + version.Lang(newest)[2:] + ".1\n", "main.go": program("")})
		proxy := u.with(online...).run("go", "env", "GOPROXY")
		u = u.with(online...).with("GOTOOLCHAIN=go1.26.0+auto", "GOPROXY=file://"+u.path("_proxy")+","+proxy[:len(proxy)-1], "GONOSUMDB=example.com")
		u.with("GOBIN="+u.path("hooked")).tool("install", "example.com/new@v1.0.0")
		u.built("hooked/new")
		u.with("GOBIN="+u.path("plain")).run("go", "install", "example.com/new@v1.0.0")
		u.sameBuildInfo("plain/new", "hooked/new")
	})
}
