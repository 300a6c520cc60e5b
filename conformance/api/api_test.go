// Package api_test guards the exported API of the whole module.
package api_test

import (
	"flag"
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

const module = "github.com/sdpnet/sdpnet/"

var update = flag.Bool("update", false, "rewrite api.txt")

func goList(t *testing.T, args ...string) []string {
	out, err := exec.Command("go", append([]string{"list"}, args...)...).Output()
	require.NoError(t, err)
	return strings.Fields(string(out))
}

// describe lists what pkg exports, one name to a line, with its type.
func describe(pkg *types.Package) (lines []string) {
	name := func(p *types.Package) string { return p.Name() }
	add := func(format string, args ...any) { lines = append(lines, pkg.Name()+": "+fmt.Sprintf(format, args...)) }
	for _, id := range pkg.Scope().Names() {
		object := pkg.Scope().Lookup(id)
		if !object.Exported() {
			continue
		}
		named, isType := object.Type().(*types.Named)
		if c, ok := object.(*types.Const); ok {
			add("%s = %s", types.ObjectString(c, name), c.Val())
			continue
		} else if _, ok := object.(*types.TypeName); !ok || !isType {
			add("%s", types.ObjectString(object, name))
			continue
		}
		if s, ok := named.Underlying().(*types.Struct); ok {
			add("type %s struct", id)
			for field := range s.Fields() {
				if field.Exported() && field.Embedded() {
					add("type %s struct, embeds %s", id, types.TypeString(field.Type(), name))
				} else if field.Exported() {
					add("type %s struct, %s %s", id, field.Name(), types.TypeString(field.Type(), name))
				}
			}
		} else {
			add("%s", types.ObjectString(object, name))
		}
		for method := range named.Methods() {
			if method.Exported() {
				add("%s", types.ObjectString(method, name))
			}
		}
	}
	slices.Sort(lines)
	return lines
}

// Whatever is exported stays for ever, so no change may go unnoticed.
func TestExportedNames(t *testing.T) {
	exports := map[string]string{}
	for _, line := range goList(t, "-deps", "-export", "-f", "{{.ImportPath}}={{.Export}}", module+"...") {
		path, file, _ := strings.Cut(line, "=")
		exports[path] = file
	}
	load := importer.ForCompiler(token.NewFileSet(), "gc", func(path string) (io.ReadCloser, error) { return os.Open(exports[path]) })

	var lines []string
	for _, path := range goList(t, "-f", `{{if and .GoFiles (ne .Name "main")}}{{.ImportPath}}{{end}}`, module+"...") {
		if !strings.Contains(path, "/internal/") {
			// Reading the folder makes go test's cache notice changes to it.
			_, err := os.ReadDir("../../" + strings.TrimPrefix(path+"/", module))
			require.NoError(t, err)
			pkg, err := load.Import(path)
			require.NoError(t, err)
			lines = append(lines, describe(pkg)...)
		}
	}
	got := strings.Join(lines, "\n") + "\n"
	if *update {
		require.NoError(t, os.WriteFile("api.txt", []byte(got), 0o644))
	}
	want, err := os.ReadFile("api.txt")
	require.NoError(t, err)
	require.Equal(t, string(want), got, "if the change is meant, and only adds, run: go test ./conformance/api -update")
}

func TestUsersCompileInNothingButXSys(t *testing.T) {
	paths := goList(t, "-deps", "-f", "{{if not .Standard}}{{.ImportPath}}{{end}}", module+"sdp", module+"cmd/...", module+"examples/...")
	require.Contains(t, paths, module+"sdp")
	for _, path := range paths {
		require.True(t, strings.HasPrefix(path+"/", module) || strings.HasPrefix(path, "golang.org/x/sys/"), path)
		require.NotContains(t, path, "rdma/fake")
	}
}
