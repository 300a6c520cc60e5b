package gocmd

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
)

// walkFiles visits the regular files beneath dir, but not in directories that skip
// names. It follows symbolic links, of which some installations of Go are made.
func walkFiles(dir string, skip func(dir string) bool, visit func(path string, info fs.FileInfo) error) error {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		info, err := os.Stat(path)
		switch {
		case errors.Is(err, fs.ErrNotExist):
			continue // a link to nothing
		case err != nil:
		case info.IsDir() && !skip(path):
			err = walkFiles(path, skip, visit)
		case info.Mode().IsRegular():
			err = visit(path, info)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// copyTree copies a directory, but for those beneath it that are left out. The copy
// has no symbolic links, so that writing to it can never change the original.
func copyTree(from, to string, leftOut ...string) error {
	skip := func(dir string) bool { return slices.Contains(leftOut, dir) }
	return walkFiles(from, skip, func(path string, info fs.FileInfo) error {
		content, err := os.ReadFile(path)
		if err != nil {
			return err
		}
		path = move(path, from, to)
		if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
			return err
		}
		return os.WriteFile(path, content, info.Mode().Perm()|0o600)
	})
}

// linkMissing gives the directory to a symbolic link for each entry of from that it lacks.
// Nothing may be written beneath to after this.
func linkMissing(from, to string) error {
	entries, err := os.ReadDir(from)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		err := os.Symlink(filepath.Join(from, entry.Name()), filepath.Join(to, entry.Name()))
		if err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
	}
	return nil
}

func writeFile(path string, content []byte) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
		return err
	}
	return os.WriteFile(path, content, 0o666)
}

// originFile, in a copy, holds the path of the original.
const originFile = ".sdpctl-origin"

func markCopy(dir, origin string) error {
	return writeFile(filepath.Join(dir, originFile), []byte(origin))
}

// leaveCopies points the environment back at the originals. A program or a test
// that was started by sdpctl go inherits the copies, and may run sdpctl go itself.
func leaveCopies() {
	for _, name := range []string{"GOROOT", "GOMODCACHE"} {
		if dir := os.Getenv(name); dir != "" {
			if origin, err := os.ReadFile(filepath.Join(dir, originFile)); err == nil {
				os.Setenv(name, string(origin))
			}
		}
	}
}
