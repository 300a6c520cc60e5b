package gocmd

import (
	"crypto/sha256"
	"fmt"
	"hash"
	"io/fs"
	"os"
	"path/filepath"
	"time"
)

// unusedLimit is how long an entry is kept after its last use, as in Go's build cache.
const unusedLimit = 5 * 24 * time.Hour

// A cache is a directory of entries, each named after all that it was made from.
// An entry appears whole, by a rename, so concurrent runs need no lock.
type cache string

// openCache uses the user's cache, or the go command's where only that can be written.
func openCache(goCache string) (cache, error) {
	dir, err := os.UserCacheDir()
	if err == nil {
		dir = filepath.Join(dir, "sdpnet", "go")
		err = os.MkdirAll(dir, 0o777)
	}
	if err != nil && filepath.IsAbs(goCache) {
		dir = filepath.Join(goCache, "sdpnet")
		err = os.MkdirAll(dir, 0o777)
	}
	if err != nil {
		return "", fmt.Errorf("no cache directory; set XDG_CACHE_HOME: %w", err)
	}
	return cache(dir), nil
}

// entry returns the directory for a key, and has fill make it if there is none.
func (c cache) entry(kind string, key hash.Hash, fill func(dir string) error) (string, error) {
	dir := filepath.Join(string(c), fmt.Sprintf("%s-%x", kind, key.Sum(nil)[:10]))
	if info, err := os.Stat(dir); err == nil {
		if now := time.Now(); now.Sub(info.ModTime()) > time.Hour {
			_ = os.Chtimes(dir, now, now) // a cache that can't be written isn't trimmed either
		}
		return dir, nil
	}
	c.trim()
	scratch, err := os.MkdirTemp(string(c), "tmp-")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(scratch)
	// A directory of its own gets the user's usual permissions, which scratch does not.
	made := filepath.Join(scratch, kind)
	if err := fill(made); err != nil {
		return "", err
	}
	if err := os.Rename(made, dir); err != nil {
		if _, missing := os.Stat(dir); missing != nil {
			return "", err
		}
	}
	return dir, nil
}

// file returns the path of a file with the given name and content.
func (c cache) file(name string, content []byte) (string, error) {
	key := sha256.New()
	fmt.Fprintf(key, "%s\n%s", name, content)
	dir, err := c.entry("file", key, func(dir string) error { return writeFile(filepath.Join(dir, name), content) })
	return filepath.Join(dir, name), err
}

// trim removes the entries that have gone unused. What it can't remove waits for the next time.
func (c cache) trim() {
	entries, _ := os.ReadDir(string(c))
	for _, entry := range entries {
		if info, err := entry.Info(); err != nil || time.Since(info.ModTime()) < unusedLimit {
			continue
		}
		// It goes out of sight first, so that no run finds half of it.
		dir, old := filepath.Join(string(c), entry.Name()), filepath.Join(string(c), fmt.Sprint("old-", time.Now().UnixNano()))
		if os.Rename(dir, old) != nil {
			continue
		}
		// What the go command has unpacked into a module cache is read-only.
		_ = filepath.WalkDir(old, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && entry.IsDir() {
				_ = os.Chmod(path, 0o700)
			}
			return nil
		})
		os.RemoveAll(old)
	}
}
