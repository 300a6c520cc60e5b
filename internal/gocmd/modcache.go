package gocmd

import (
	"crypto/sha256"
	"fmt"
	"path/filepath"
)

// mirrorModCache returns a module cache in which the given links are real files,
// because the go command allows no overlay there. The modules that get a link are
// copied, and all else is a symbolic link to the user's cache.
func mirrorModCache(c cache, modCache string, links []link) (string, error) {
	key := sha256.New()
	fmt.Fprintln(key, modCache)
	for _, l := range links {
		fmt.Fprintf(key, "%q %q %q\n", l.to.Dir, l.name, l.source)
	}
	mirror, err := c.entry("mod", key, func(dir string) error {
		copied := map[string]bool{}
		for _, l := range links {
			if from := l.to.Module.Dir; !copied[from] {
				copied[from] = true
				if err := copyTree(from, move(from, modCache, dir)); err != nil {
					return err
				}
			}
			if err := writeFile(filepath.Join(move(l.to.Dir, modCache, dir), l.name), l.source); err != nil {
				return err
			}
		}
		return markCopy(dir, modCache)
	})
	if err != nil {
		return "", err
	}
	// The user's cache may have gained modules since the mirror was made.
	for _, l := range links {
		for dir := filepath.Dir(l.to.Module.Dir); dir != modCache && within(modCache, dir); dir = filepath.Dir(dir) {
			if err := linkMissing(dir, move(dir, modCache, mirror)); err != nil {
				return "", err
			}
		}
	}
	return mirror, linkMissing(modCache, mirror)
}
