package netpatch

import (
	"fmt"
	"go/ast"
	"go/build"
	"go/parser"
	"go/token"
	"go/types"
	"os"
	"path/filepath"
	"strings"
)

// A source is the files of one package that are built for Linux.
type source struct {
	positions *token.FileSet
	text      map[string][]byte // by the file's base name
	imports   map[string]bool

	// A method or a field goes by its type's name, a dot and its own.
	functions map[string]*ast.FuncDecl
	structs   map[string]*ast.StructType
	// declared describes each function by its signature, each field by its type, and each
	// type as "struct" or by its definition.
	declared map[string]string
}

func load(dir string) (*source, error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	s := &source{
		positions: token.NewFileSet(), text: map[string][]byte{}, imports: map[string]bool{},
		functions: map[string]*ast.FuncDecl{}, structs: map[string]*ast.StructType{}, declared: map[string]string{},
	}
	// What is patched is the same on every processor, with cgo or without.
	linux := build.Context{GOOS: "linux", GOARCH: "amd64", Compiler: "gc", ReleaseTags: build.Default.ReleaseTags}
	for _, entry := range entries {
		name := entry.Name()
		if !strings.HasSuffix(name, ".go") || strings.HasSuffix(name, "_test.go") {
			continue
		}
		match, err := linux.MatchFile(dir, name)
		if err == nil && match {
			err = s.read(dir, name)
		}
		if err != nil {
			return nil, err
		}
	}
	return s, nil
}

func (s *source) read(dir, name string) (err error) {
	if s.text[name], err = os.ReadFile(filepath.Join(dir, name)); err != nil {
		return err
	}
	file, err := parser.ParseFile(s.positions, name, s.text[name], parser.SkipObjectResolution)
	if err != nil {
		return err
	}
	for _, spec := range file.Imports {
		s.imports[spec.Path.Value] = true
	}
	ast.Inspect(file, func(node ast.Node) bool {
		switch node := node.(type) {
		case *ast.FuncDecl:
			s.addFunction(node)
		case *ast.TypeSpec:
			s.addType(node)
		case *ast.File, *ast.GenDecl:
			return true
		}
		return false
	})
	return nil
}

func (s *source) addFunction(decl *ast.FuncDecl) {
	name := decl.Name.Name
	if decl.Recv.NumFields() > 0 {
		name = baseName(decl.Recv.List[0].Type) + "." + name
	}
	s.functions[name] = decl
	s.declared[name] = fmt.Sprintf("(%s) (%s)", typesOf(decl.Type.Params), typesOf(decl.Type.Results))
}

func (s *source) addType(spec *ast.TypeSpec) {
	name := spec.Name.Name
	structure, ok := spec.Type.(*ast.StructType)
	if !ok {
		s.declared[name] = types.ExprString(spec.Type)
		return
	}
	s.structs[name], s.declared[name] = structure, "struct"
	for _, field := range structure.Fields.List {
		if field.Names == nil {
			s.declared[name+"."+baseName(field.Type)] = types.ExprString(field.Type)
		}
		for _, fieldName := range field.Names {
			s.declared[name+"."+fieldName.Name] = types.ExprString(field.Type)
		}
	}
}

func baseName(t ast.Expr) string { return strings.TrimPrefix(types.ExprString(t), "*") }

// typesOf lists the types of parameters or results, without their names.
func typesOf(list *ast.FieldList) string {
	if list == nil {
		return ""
	}
	var all []string
	for _, field := range list.List {
		for range max(len(field.Names), 1) {
			all = append(all, types.ExprString(field.Type))
		}
	}
	return strings.Join(all, ", ")
}

func (s *source) expect(name, want string) error {
	switch got, ok := s.declared[name]; {
	case !ok:
		return fmt.Errorf("%s is missing", name)
	case got != want:
		return fmt.Errorf("%s is %s, and not %s", name, got, want)
	}
	return nil
}

// checkAddition returns an error if a file can't be added to the package. It may have no import
// of its own, since the go command may have worked out the package's dependencies without it.
func (s *source) checkAddition(text []byte) error {
	if s.text[addedName] != nil {
		return fmt.Errorf("it has been patched already, and has %s", addedName)
	}
	file, err := parser.ParseFile(token.NewFileSet(), addedName, text, parser.ImportsOnly)
	if err != nil {
		return err
	}
	for _, spec := range file.Imports {
		if !s.imports[spec.Path.Value] {
			return fmt.Errorf("it no longer imports %s", spec.Path.Value)
		}
	}
	return nil
}
