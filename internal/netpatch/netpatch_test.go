package netpatch

import (
	"bytes"
	"encoding/json"
	"go/parser"
	"go/token"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func goroot(t testing.TB) string {
	out, err := exec.Command("go", "env", "-json", "GOROOT").Output()
	require.NoError(t, err)
	var env struct{ GOROOT string }
	require.NoError(t, json.Unmarshal(out, &env))
	return env.GOROOT
}

// sourceCopy returns a root that has links to the toolchain's files of the patched packages.
func sourceCopy(t testing.TB) string {
	from, root := goroot(t), t.TempDir()
	for _, p := range patches {
		dir := filepath.Join(root, "src", p.pkg)
		require.NoError(t, os.MkdirAll(dir, 0o700))
		names, err := filepath.Glob(filepath.Join(from, "src", p.pkg, "*.go"))
		require.NoError(t, err)
		for _, name := range names {
			require.NoError(t, os.Symlink(name, filepath.Join(dir, filepath.Base(name))))
		}
	}
	return root
}

// replace changes a file of a sourceCopy until the test ends.
func replace(t testing.TB, root, name string, change func([]byte) []byte) {
	path := filepath.Join(root, "src", name)
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	require.NoError(t, os.Rename(path, path+".saved"))
	t.Cleanup(func() { assert.NoError(t, os.Rename(path+".saved", path)) })
	require.NoError(t, os.WriteFile(path, change(text), 0o600))
}

func TestApplyOnlyAddsToLines(t *testing.T) {
	root := goroot(t)
	files, err := Apply(root)
	require.NoError(t, err)
	changed, want := 0, 0
	for name, patched := range files {
		_, err := parser.ParseFile(token.NewFileSet(), name, patched, 0)
		require.NoError(t, err)
		original, err := os.ReadFile(filepath.Join(root, "src", name))
		if filepath.Base(name) == addedName {
			require.ErrorIs(t, err, os.ErrNotExist)
			continue
		}
		require.NoError(t, err)
		before, after := strings.Split(string(original), "\n"), strings.Split(string(patched), "\n")
		require.Len(t, after, len(before), name)
		for i := range before {
			if after[i] != before[i] {
				changed++
				assert.True(t, strings.HasPrefix(after[i], before[i]) || strings.HasSuffix(after[i], before[i]), after[i])
			}
		}
	}
	for _, p := range patches {
		want += len(p.hooks) + len(p.fields)
	}
	assert.Equal(t, want, changed)
}

func TestApplyUsesTheSourcesOwnNames(t *testing.T) {
	root := sourceCopy(t)
	replace(t, root, "net/net.go", func(text []byte) []byte {
		return bytes.Replace(text, []byte("func (c *conn) Read(b []byte)"), []byte("func (self *conn) Read(into []byte)"), 1)
	})
	files, err := Apply(root)
	require.NoError(t, err)
	assert.Contains(t, string(files["net/net.go"]), "return self.fd.sdpnet.Read(sdpnetNoEscape(into))")
}

func TestApplyRefusesWhatDoesNotFit(t *testing.T) {
	root := sourceCopy(t)
	for _, tc := range []struct{ file, from, to, want string }{
		{"net/tcpsock_posix.go", ") doDialTCPProto(", ") dialProto(", "sysDialer.doDialTCPProto is missing"},
		{"net/tcpsock.go", "SetLinger(sec int)", "SetLinger(sec int64)", "TCPConn.SetLinger is (int64) (error), and not (int) (error)"},
		{"net/tcpsock.go", "SetLinger(sec int)", "SetLinger(int)", "TCPConn.SetLinger has no body, or does not name its parameters"},
		{"net/tcpsock.go", "\nfunc DialTCP(", "\nfunc (c *TCPConn) Cork() {}\nfunc DialTCP(", "method TCPConn.Cork is new"},
		{"net/fd_posix.go", "pfd poll.FD", "pfd *poll.FD", "netFD.pfd is *poll.FD, and not poll.FD"},
		{"net/net.go", "package net", "package net )", "net.go:"},
		{"syscall/syscall_unix.go", "func Read(fd int,", "func Read(fd uintptr,", "does not fit package syscall"},
	} {
		t.Run(tc.want, func(t *testing.T) {
			replace(t, root, tc.file, func(text []byte) []byte { return bytes.ReplaceAll(text, []byte(tc.from), []byte(tc.to)) })
			files, err := Apply(root)
			assert.ErrorContains(t, err, tc.want)
			assert.Nil(t, files)
		})
	}

	require.NoError(t, os.WriteFile(filepath.Join(root, "src/net", addedName), []byte("package net"), 0o600))
	_, err := Apply(root)
	assert.ErrorContains(t, err, "patched already")
	_, err = Apply(t.TempDir())
	assert.ErrorIs(t, err, os.ErrNotExist)
}

func TestAnAddedFileBringsNoImport(t *testing.T) {
	src := &source{imports: map[string]bool{`"io"`: true}}
	assert.NoError(t, src.checkAddition([]byte(`package net; import "io"`)))
	assert.EqualError(t, src.checkAddition([]byte(`package net; import ("io"; "fmt")`)), `it no longer imports "fmt"`)
}
