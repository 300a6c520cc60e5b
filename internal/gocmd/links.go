package gocmd

import (
	"bytes"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
)

const (
	sdpPackage = module + "/sdp"
	linkName   = "zz_sdpctl_link"
	// namedFiles is the import path of a package that is given as a list of files.
	namedFiles = "command-line-arguments"
)

// A link is a file that adds package sdp to a program or a test binary.
type link struct {
	to     listed
	name   string
	source []byte // nil if the program has the package already
}

// findLinks returns a link for each program on the command line that uses package net.
func (b *build) findLinks() (links []link, err error) {
	var flags []string
	if b.line.verb == "test" {
		flags = []string{"-test"}
	}
	packages, err := b.list(flags, b.patterns()...)
	if err != nil {
		return nil, err
	}
	byPath := map[string]listed{}
	for _, p := range packages {
		byPath[p.ImportPath] = p
	}
	ownCopy := sync.OnceValues(b.findOwnCopy)

	for _, p := range packages {
		if len(p.Match) == 0 {
			continue // made for a test
		}
		if b.line.versioned() && p.Module.Version != "" {
			b.line.pinVersion(p.Module.Version)
		}
		// A test's link is an external test, so that the library may import what is tested.
		program, l, clause := p, link{to: p, name: linkName + ".go"}, p.Name
		if b.line.verb == "test" {
			program, l.name, clause = byPath[p.ImportPath+".test"], linkName+"_test.go", p.Name+"_test"
		}
		if program.Name != "main" || !program.uses("net") {
			continue
		}

		path := stdPrefix + "sdp"
		// Under -mod=mod, a new import of the module's own copy could change go.mod.
		if program.uses(sdpPackage) || p.moduleNamesLibrary() && b.line.value("mod") != "mod" {
			own, err := ownCopy()
			switch {
			case err != nil:
				return nil, err
			case program.uses(sdpPackage) && own.Dir != "" && !own.hasHooks():
				return nil, unfit(p, own)
			case program.uses(sdpPackage):
				links = append(links, l)
				continue
			case own.hasHooks() && !own.Incomplete:
				path = sdpPackage
			}
		}
		l.source = fmt.Appendf(nil, "//go:build %s\n\npackage %s\n\nimport _ %q\n", buildTag, clause, path)
		links = append(links, l)
	}
	return links, nil
}

// uses reports whether p depends on a package, which may have been compiled again for a test.
func (p listed) uses(path string) bool {
	return slices.ContainsFunc(p.Deps, func(dep string) bool { return dep == path || strings.HasPrefix(dep, path+" [") })
}

// moduleNamesLibrary reports whether p's module may have a copy of the library. Asking
// the go command for a package that isn't there would be slow, and might use the network.
func (p listed) moduleNamesLibrary() bool {
	text, _ := os.ReadFile(p.Module.GoMod)
	return bytes.Contains(text, []byte(module))
}

// findOwnCopy describes the package sdp that the user's module would import.
func (b *build) findOwnCopy() (listed, error) {
	packages, err := b.list(nil, sdpPackage)
	if err != nil || len(packages) == 0 {
		return listed{}, err
	}
	return packages[0], nil
}

// hooksName is the method through which package sdp sets the hooks. It has their version.
var hooksName = regexp.MustCompile(`SDPNetHooksV\d+\(`)

// hasHooks reports whether a copy of package sdp has the hooks that our patch offers.
func (p listed) hasHooks() bool {
	ours, _ := fs.ReadFile(Library, "sdp/hooks.go")
	theirs, err := os.ReadFile(filepath.Join(p.Dir, "hooks.go"))
	return p.Dir != "" && err == nil && bytes.Contains(theirs, hooksName.Find(ours))
}

func unfit(p, own listed) error {
	need := "the source that this sdpctl was built from"
	if version := ownVersion(); version != "" {
		need = version + ", which this sdpctl was built from"
	}
	return fmt.Errorf("%s imports a copy of package sdp that lacks the hooks for package net: %s. It needs %s at %s",
		p.ImportPath, strings.TrimSpace(own.Module.Version+" in "+own.Dir), module, need)
}

// ownVersion returns the version of the library in this program, if that was recorded.
func ownVersion() string {
	if info, ok := debug.ReadBuildInfo(); ok {
		for _, m := range append(info.Deps, &info.Main) {
			if m.Path == module && m.Replace == nil && m.Version != "(devel)" {
				return strings.TrimSuffix(m.Version, "+dirty")
			}
		}
	}
	return ""
}
