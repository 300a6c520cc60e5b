package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

const libraryModule = "github.com/sdpnet/sdpnet"

// A build is the executables that measure one version of the library.
type build struct {
	Commit   string // abbreviated; empty for the working tree
	Bench    string // this program
	SDPTests string // package sdp's tests, if a row needs them
	Patched  string // a folder with the builds of "sdpctl go", if a row needs them; empty for a commit
}

func moduleRoot(ctx context.Context) (string, error) {
	out, err := output("go list", command(ctx, "go", "list", "-m", "-f", "{{.Dir}}", libraryModule))
	if err != nil {
		// Not wrapped, or the lack of Go would pass for that of a peer.
		return "", fmt.Errorf("finding the source tree (run this in the folder bench): %s", err.Error())
	}
	return strings.TrimSpace(out), nil
}

// A builder makes all that the rows need before the first is measured.
type builder struct {
	scratch   string // for the executables
	exports   string // keeps the source of other commits; empty for the user's cache
	needTests bool
}

func (b builder) workingTree(ctx context.Context) (made build, err error) {
	if made.Bench, err = os.Executable(); err != nil || !b.needTests {
		return made, err
	}
	root, err := moduleRoot(ctx)
	if err != nil {
		return made, err
	}
	made.SDPTests = filepath.Join(b.scratch, "sdp.test")
	return made, buildTests(ctx, root, made.SDPTests)
}

// commit builds this program's present source against the library of a
// revision, so that nothing but the library differs.
func (b builder) commit(ctx context.Context, revision string) (build, error) {
	root, err := moduleRoot(ctx)
	if err != nil {
		return build{}, err
	}
	out, err := output("git rev-parse", command(ctx, "git", "-C", root, "rev-parse", "--verify", "--end-of-options", revision+"^{commit}"))
	if err != nil {
		return build{}, fmt.Errorf("finding the commit %q: %w", revision, err)
	}
	hash := strings.TrimSpace(out)
	library, err := b.export(ctx, root, hash)
	if err != nil {
		return build{}, err
	}

	source := filepath.Join(root, "bench")
	for _, name := range []string{"go.mod", "go.sum"} {
		if err := copyFile(filepath.Join(source, name), filepath.Join(b.scratch, name)); err != nil {
			return build{}, err
		}
	}
	modfile := filepath.Join(b.scratch, "go.mod")
	if _, err := output("go mod edit", command(ctx, "go", "mod", "edit", "-replace", libraryModule+"="+library, modfile)); err != nil {
		return build{}, err
	}
	made := build{Commit: hash[:7], Bench: filepath.Join(b.scratch, "bench-"+hash[:7])}
	compile := command(ctx, "go", "-C", source, "build", "-tags", "workeronly", "-modfile", modfile, "-mod=mod", "-buildvcs=false", "-o", made.Bench, ".")
	if _, err := output("go build", compile); err != nil || !b.needTests {
		return made, err
	}
	made.SDPTests = filepath.Join(b.scratch, "sdp-"+made.Commit+".test")
	return made, buildTests(ctx, library, made.SDPTests)
}

// export returns a folder with a commit's files. The folder is kept, because
// Go's build cache knows a package again only at the same path.
func (b builder) export(ctx context.Context, root, hash string) (string, error) {
	if b.exports == "" {
		cache, err := os.UserCacheDir()
		if err != nil {
			return "", err
		}
		b.exports = filepath.Join(cache, "sdpnet", "bench")
	}
	folder := filepath.Join(b.exports, hash)
	if _, err := os.Stat(folder); !errors.Is(err, fs.ErrNotExist) {
		return folder, err
	}
	if err := os.MkdirAll(b.exports, 0o777); err != nil {
		return "", err
	}
	partial, err := os.MkdirTemp(b.exports, "partial")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(partial)
	archive := filepath.Join(b.scratch, hash+".tar")
	if _, err := output("git archive", command(ctx, "git", "-C", root, "archive", "-o", archive, hash)); err != nil {
		return "", err
	}
	if _, err := output("tar", command(ctx, "tar", "-xf", archive, "-C", partial)); err != nil {
		return "", err
	}
	if err := os.Rename(partial, folder); err != nil && !errors.Is(err, fs.ErrExist) {
		return "", err // if it exists, another run got there first
	}
	return folder, nil
}

func buildTests(ctx context.Context, library, executable string) error {
	_, err := output("go test", command(ctx, "go", "-C", library, "test", "-c", "-vet=off", "-o", executable, "./sdp"))
	return err
}

func copyFile(from, to string) error {
	content, err := os.ReadFile(from)
	if err != nil {
		return err
	}
	return os.WriteFile(to, content, 0o666)
}
