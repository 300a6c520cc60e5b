package gocmd

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"go/version"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/sdpnet/sdpnet/internal/netpatch"
)

const (
	// stdPrefix is where the library lies in the standard library. Patterns such as
	// "std" pass over a name with an underscore. It also sorts before other import
	// paths, so the library is initialised before any package that imports net.
	stdPrefix = "_sdpnet/"

	// The library's one dependency is taken from the go command's own source. That
	// needs no download, and leaves the user's version alone.
	xsysPackage = "golang.org/x/sys/unix"
	xsysSource  = "cmd/vendor/" + xsysPackage

	oldestGo = "go1.26"
)

// copyGoroot returns a copy of the Go installation, with the patch and the library.
func copyGoroot(c cache, env goEnv) (string, error) {
	if release, _, _ := strings.Cut(env.GOVERSION, " "); version.IsValid(release) && version.Compare(release, oldestGo) < 0 {
		return "", fmt.Errorf("%s is too old: the library needs %s or later", release, oldestGo)
	}
	src := filepath.Join(env.GOROOT, "src")
	key := sha256.New()
	fmt.Fprintln(key, env.GOROOT, env.GOVERSION)
	err := walkSource(Library, func(name string, content []byte) error {
		fmt.Fprintln(key, name, len(content))
		_, err := key.Write(content)
		return err
	})
	if err := cmp.Or(err, describeTree(key, src)); err != nil {
		return "", err
	}

	return c.entry("go", key, func(dir string) error {
		patched, err := netpatch.Apply(env.GOROOT)
		if err != nil {
			return fmt.Errorf("%s needs another version of sdpctl: %w", env.GOVERSION, err)
		}
		// The packages are copied, since the go command's patterns and go:embed
		// don't follow symbolic links. Its own source and all the rest are linked.
		dst := filepath.Join(dir, "src")
		if err := copyTree(src, dst, filepath.Join(src, "cmd")); err != nil {
			return err
		}
		for name, content := range patched {
			if err := writeFile(filepath.Join(dst, name), content); err != nil {
				return err
			}
		}
		if err := addLibrary(src, dst); err != nil {
			return err
		}
		if err := markCopy(dir, env.GOROOT); err != nil {
			return err
		}
		return errors.Join(linkMissing(src, dst), linkMissing(env.GOROOT, dir))
	})
}

// addLibrary makes the library a part of the standard library at dst, a copy of src.
func addLibrary(src, dst string) error {
	imports := strings.NewReplacer(`"`+module+"/", `"`+stdPrefix, `"`+xsysPackage, `"`+stdPrefix+xsysPackage)
	add := func(name string, content []byte) error {
		return writeFile(filepath.Join(dst, stdPrefix+name), []byte(imports.Replace(string(content))))
	}
	addXsys := func(name string, content []byte) error { return add(xsysPackage+"/"+name, content) }
	if err := walkSource(os.DirFS(filepath.Join(src, xsysSource)), addXsys); err != nil {
		return fmt.Errorf("copying %s from the go command's source in %s: %w", xsysPackage, src, err)
	}
	return walkSource(Library, add)
}

// walkSource visits a tree's files, but for its tests.
func walkSource(tree fs.FS, visit func(name string, content []byte) error) error {
	return fs.WalkDir(tree, ".", func(name string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.Name() == "testdata":
			return fs.SkipDir
		case entry.IsDir() || strings.HasSuffix(name, "_test.go"):
			return nil
		}
		content, err := fs.ReadFile(tree, name)
		if err != nil {
			return err
		}
		return visit(name, content)
	})
}

// describeTree writes the size and time of each file that could be compiled, so that
// an installation that is edited in place gets a new copy.
func describeTree(w io.Writer, src string) error {
	cmd := filepath.Join(src, "cmd")
	skip := func(dir string) bool { return dir == cmd || filepath.Base(dir) == "testdata" }
	return walkFiles(src, skip, func(path string, info fs.FileInfo) error {
		_, err := fmt.Fprintln(w, path, info.Size(), info.ModTime().UnixNano())
		return err
	})
}
