package gocmd

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
)

// copyTree copies a directory, as files that can be changed and removed. What is
// at the relative path linked, or is no regular file, becomes a symbolic link.
func copyTree(from, to, linked string) error {
	return fs.WalkDir(os.DirFS(from), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		src, dst := filepath.Join(from, name), filepath.Join(to, name)
		switch {
		case entry.IsDir() && name != linked:
			return os.MkdirAll(dst, 0o777)
		case !entry.Type().IsRegular():
			if err := os.Symlink(src, dst); err != nil || !entry.IsDir() {
				return err
			}
			return fs.SkipDir
		}
		info, err := entry.Info()
		if err != nil {
			return err
		}
		content, err := os.ReadFile(src)
		if err != nil {
			return err
		}
		return os.WriteFile(dst, content, info.Mode().Perm()|0o600)
	})
}

// linkMissing gives the directory to a symbolic link for each entry of from that it lacks.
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
