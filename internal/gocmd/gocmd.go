// Package gocmd runs the go command so that the programs it builds have the
// library's transports inside package net.
//
// The go command is given a copy of its GOROOT, in which package net is patched
// and the library is a part of the standard library, and an overlay, which adds
// an import of the library to each program. So it sees every file and import for
// itself, its cache stays right, and the user's module plays no part.
package gocmd

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
)

const (
	module = "github.com/sdpnet/sdpnet"
	// buildTag is how "go version -m" shows that a program was built here.
	buildTag = "sdpctl"
)

// Library holds the library's source, laid out as in the module. The package at
// the module's root sets it.
var Library fs.FS

// An ExitError is the status of a go command that has failed, and has said why.
type ExitError int

func (e ExitError) Error() string { return fmt.Sprintf("go: exit status %d", int(e)) }

// Run carries out a go command line, such as "build ./...". It takes over the
// process: it changes the directory and the environment, and where the system
// allows, the go command replaces it.
func Run(args []string, stderr io.Writer) error {
	if len(args) > 1 && args[0] == toolexecVerb {
		return toolexec(args[1], args[2:])
	}
	line, err := parseLine(args)
	if err != nil {
		return err
	}
	leaveCopies()
	program, err := exec.LookPath("go")
	if err != nil {
		return err
	}
	if line.dir != "" {
		if err := os.Chdir(line.dir); err != nil {
			return err
		}
	}
	b := &build{line: line, goCommand: goCommand{program: program, stderr: stderr}}
	if err := b.prepare(); err != nil {
		return err
	}
	return execute(b.program, line.args())
}

// A build is the work that comes before the user's go command.
type build struct {
	goCommand
	line  *commandLine
	env   goEnv
	cache cache
}

// prepare changes the program, its command line and the environment as needed.
func (b *build) prepare() (err error) {
	if b.line.help {
		return nil
	}
	if b.line.versioned() {
		remove, err := b.enterScratchModule()
		defer remove()
		if err != nil {
			return err
		}
	}
	if b.env, err = b.readEnv(); err != nil {
		return err
	}
	if b.env.GOOS != "linux" {
		b.notef("this is a plain build, with TCP only: the other transports need Linux, not %s", b.env.GOOS)
		return nil
	}
	b.line.setDefaults(b.env.GOFLAGS)
	if compiler := b.line.value("compiler"); compiler == "gccgo" {
		return errors.New("-compiler=gccgo has a package net of its own, which can't be patched")
	}
	if dir, err := os.Getwd(); err == nil && b.dir == "" && within(filepath.Join(b.env.GOROOT, "src"), dir) {
		return errors.New("can't work inside GOROOT: name its packages, such as net/http, from another directory")
	}
	if b.cache, err = openCache(b.env.GOCACHE); err != nil {
		return err
	}
	// Any switch of toolchains has been made, and another would leave the copy.
	if program, err := exec.LookPath(filepath.Join(b.env.GOROOT, "bin", "go")); err == nil {
		b.program = program
	}

	var root string
	var rootErr error
	var wg sync.WaitGroup
	wg.Go(func() { root, rootErr = copyGoroot(b.cache, b.env) })
	links, err := b.findLinks()
	wg.Wait()
	if rootErr != nil {
		return rootErr
	} else if err != nil {
		return err
	}
	if err := b.addLinks(root, links); err != nil {
		return err
	}
	if len(links) > 0 && b.env.CGO_ENABLED != "1" {
		b.notef("cgo is off, so this build has shm and TCP only: RDMA needs CGO_ENABLED=1 and a C compiler")
	}
	b.line.set("tags", strings.Join(append(splitTags(b.line.value("tags")), buildTag), ","))
	return os.Setenv("GOROOT", root)
}

func (b *build) notef(format string, args ...any) {
	fmt.Fprintf(b.stderr, "sdpctl go: "+format+"\n", args...)
}

// within reports whether path is dir or lies beneath it.
func within(dir, path string) bool {
	rel, err := filepath.Rel(dir, path)
	return err == nil && filepath.IsLocal(rel)
}

// move returns the place under to that path has under from, or else path.
func move(path, from, to string) string {
	if rel, err := filepath.Rel(from, path); err == nil && filepath.IsLocal(rel) {
		return filepath.Join(to, rel)
	}
	return path
}
