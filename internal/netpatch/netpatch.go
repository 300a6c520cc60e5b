// Package netpatch changes package net so that its TCP connections and listeners can have
// this library's transports inside. It works on a toolchain's own source, by syntax.
//
// Each hooked function gets one statement in front of its own, on the line of its opening
// brace, so line numbers and stack traces stay as they were. The statements call into one added
// file for each package. They do nothing until package sdp sets the hooks, which its init does.
package netpatch

import (
	"cmp"
	"embed"
	"fmt"
	"go/ast"
	"go/token"
	"maps"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// The added files have a suffix that keeps them out of this module's own build.
//
//go:embed added/*.go.txt
var added embed.FS

const addedName = "sdpnet_linux.go"

// Apply returns the files that differ in the patched standard library, by their paths under
// goroot/src, such as "net/tcpsock.go". Some are new. They are only for builds for Linux. If the
// source is not as the patch expects, the error says how. Apply writes nothing.
func Apply(goroot string) (map[string][]byte, error) {
	files := map[string][]byte{}
	for _, p := range patches {
		src, err := load(filepath.Join(goroot, "src", p.pkg))
		if err == nil {
			err = p.apply(src, files)
		}
		if err != nil {
			return nil, fmt.Errorf("the patch does not fit package %s in %s: %w", p.pkg, goroot, err)
		}
	}
	return files, nil
}

// A patch is all that is done to one package.
type patch struct {
	pkg   string
	hooks []hook
	// fields has the field to add to each of these structs.
	fields map[string]string
	// uses has the declarations that the added file depends on, as [source] describes them.
	uses map[string]string
	// unhooked has the types whose every exported method needs a hook, each with its exceptions.
	// A method that a later release adds would otherwise act on a socket that is not there.
	unhooked map[string][]string
}

// A hook is a statement to run first in a function. In the statement, $0 stands for
// the receiver, and $1 and so on for the parameters.
type hook struct{ function, signature, statement string }

func (p patch) apply(src *source, files map[string][]byte) error {
	ours, err := added.ReadFile("added/" + p.pkg + ".go.txt")
	if err != nil {
		return err
	}
	if err := cmp.Or(p.checkUses(src), p.checkMethods(src), src.checkAddition(ours)); err != nil {
		return err
	}
	insertions := map[token.Pos]string{}
	for _, h := range p.hooks {
		if err := src.expect(h.function, h.signature); err != nil {
			return err
		}
		decl := src.functions[h.function]
		statement, err := h.expand(decl)
		if err != nil {
			return err
		}
		insertions[decl.Body.Lbrace+1] = statement
	}
	for name, field := range p.fields {
		if err := src.expect(name, "struct"); err != nil {
			return err
		}
		// At the end, it leaves the offsets of the other fields as they were.
		insertions[src.structs[name].Fields.Closing] = field
	}
	// Going backwards keeps the earlier offsets right.
	for _, pos := range slices.Backward(slices.Sorted(maps.Keys(insertions))) {
		at := src.positions.PositionFor(pos, false)
		key := path.Join(p.pkg, at.Filename)
		if files[key] == nil {
			files[key] = src.text[at.Filename]
		}
		files[key] = slices.Insert(files[key], at.Offset, []byte(insertions[pos])...)
	}
	files[path.Join(p.pkg, addedName)] = ours
	return nil
}

func (p patch) checkUses(src *source) error {
	for _, name := range slices.Sorted(maps.Keys(p.uses)) {
		if err := src.expect(name, p.uses[name]); err != nil {
			return err
		}
	}
	return nil
}

func (p patch) checkMethods(src *source) error {
	for _, name := range slices.Sorted(maps.Keys(src.functions)) {
		receiver, method, _ := strings.Cut(name, ".")
		exceptions, watched := p.unhooked[receiver]
		hooked := slices.ContainsFunc(p.hooks, func(h hook) bool { return h.function == name })
		if watched && ast.IsExported(method) && !hooked && !slices.Contains(exceptions, method) {
			return fmt.Errorf("method %s is new, and has no hook", name)
		}
	}
	return nil
}

// expand returns the hook's statement with the names that decl uses.
func (h hook) expand(decl *ast.FuncDecl) (string, error) {
	names := []*ast.Ident{nil}
	if decl.Recv != nil && len(decl.Recv.List[0].Names) > 0 {
		names = []*ast.Ident{decl.Recv.List[0].Names[0]}
	}
	for _, field := range decl.Type.Params.List {
		names = append(names, field.Names...)
	}
	statement := h.statement
	for i, name := range names {
		if name != nil && name.Name != "_" {
			statement = strings.ReplaceAll(statement, "$"+strconv.Itoa(i), name.Name)
		}
	}
	if decl.Body == nil || strings.Contains(statement, "$") {
		return "", fmt.Errorf("%s has no body, or does not name its parameters", h.function)
	}
	return " " + statement + ";", nil
}
