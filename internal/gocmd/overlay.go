package gocmd

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// An overlay is the content of the file that -overlay names.
type overlay struct{ Replace map[string]string }

// addLinks puts the links where the go command will find them.
func (b *build) addLinks(root string, links []link) error {
	o, err := b.userOverlay(root)
	if err != nil {
		return err
	}
	var downloaded []link
	mirror := false
	for _, l := range links {
		switch {
		case l.source == nil:
			continue
		case l.to.downloaded():
			downloaded, mirror = append(downloaded, l), true
		default:
			path := filepath.Join(move(l.to.Dir, b.env.GOROOT, root), l.name)
			mirror = mirror || within(b.env.GOMODCACHE, path) // the user is working in there
			if o.Replace[path], err = b.cache.file(l.name, l.source); err != nil {
				return err
			}
		}
		if l.to.ImportPath == namedFiles {
			dir, _ := filepath.Split(b.line.packages[0])
			b.line.packages = append(b.line.packages, dir+l.name)
		}
	}
	if mirror {
		dir, err := mirrorModCache(b.cache, b.env.GOMODCACHE, downloaded)
		if err != nil {
			return err
		}
		if err := os.Setenv("GOMODCACHE", dir); err != nil {
			return err
		}
	}
	if len(o.Replace) == 0 {
		return nil
	}
	text, err := json.Marshal(o)
	if err != nil {
		return err
	}
	file, err := b.cache.file("overlay.json", text)
	if err != nil {
		return err
	}
	b.line.set("overlay", file)
	if b.line.covers() && b.line.verb != "test" {
		self, err := os.Executable()
		if err != nil {
			return err
		}
		b.line.set("toolexec", strings.Join([]string{quote(self), "go", toolexecVerb, quote(file), b.line.value("toolexec")}, " "))
	}
	return nil
}

func readOverlay(file string) (o overlay, err error) {
	text, err := os.ReadFile(file)
	if err == nil {
		err = json.Unmarshal(text, &o)
	}
	if err != nil {
		return o, fmt.Errorf("reading the overlay: %w", err)
	}
	return o, nil
}

// userOverlay returns the user's own overlay, with its files of GOROOT moved to the copy.
func (b *build) userOverlay(root string) (overlay, error) {
	moved := overlay{Replace: map[string]string{}}
	file := b.line.value("overlay")
	if file == "" {
		return moved, nil
	}
	o, err := readOverlay(file)
	if err != nil {
		return moved, err
	}
	for from, to := range o.Replace {
		path, err := filepath.Abs(from)
		if err != nil {
			return moved, err
		}
		inCopy := move(path, b.env.GOROOT, root)
		if inCopy != path && differ(path, inCopy) {
			return moved, fmt.Errorf("-overlay replaces %s, which sdpctl go must patch", from)
		}
		moved.Replace[inCopy] = to
	}
	return moved, nil
}

// differ reports whether two files differ. One that is missing counts as empty.
func differ(a, b string) bool {
	textA, _ := os.ReadFile(a)
	textB, _ := os.ReadFile(b)
	return !bytes.Equal(textA, textB)
}

// toolexecVerb marks the go command's calls to us, which only coverage needs.
const toolexecVerb = "-as-toolexec"

// toolexec runs one of the go command's tools. The go command gives the cover tool
// the names of files without looking in the overlay, so it would not find a link.
func toolexec(overlayFile string, command []string) error {
	if len(command) == 0 {
		return errors.New("no tool to run")
	}
	o, err := readOverlay(overlayFile)
	if err != nil {
		return err
	}
	for i, arg := range command {
		if actual, ok := o.Replace[arg]; ok && filepath.Base(arg) == linkName+".go" {
			command[i] = actual
		}
	}
	return execute(command[0], command[1:])
}
