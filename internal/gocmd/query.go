package gocmd

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"strings"
)

// A goCommand asks the go command questions.
type goCommand struct {
	program string
	stderr  io.Writer
	// These are set in a scratch module.
	dir      string
	extraEnv []string
}

// ask runs the go command. Of its messages it passes on only the news of downloads,
// unless it fails, since the user's own command will repeat the rest.
func (g *goCommand) ask(args ...string) (output []byte, messages string, err error) {
	cmd := exec.Command(g.program, args...)
	cmd.Dir = g.dir
	cmd.Env = append(cmd.Environ(), g.extraEnv...)
	var stdout, held bytes.Buffer
	cmd.Stdout = &stdout
	pipe, err := cmd.StderrPipe()
	if err != nil {
		return nil, "", err
	}
	if err := cmd.Start(); err != nil {
		return nil, "", err
	}
	for lines, more := bufio.NewReader(pipe), true; more; {
		line, err := lines.ReadString('\n')
		if more = err == nil; strings.HasPrefix(line, "go: downloading ") {
			fmt.Fprint(g.stderr, line)
		} else {
			held.WriteString(line)
		}
	}
	err = cmd.Wait()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.Exited() {
		fmt.Fprint(g.stderr, held.String())
		err = ExitError(exit.ExitCode())
	} else if err != nil {
		err = fmt.Errorf("go %s: %w", args[0], err)
	}
	return stdout.Bytes(), held.String(), err
}

// goEnv is the environment of the toolchain that the go command selects.
type goEnv struct {
	GOROOT, GOVERSION, GOOS, GOFLAGS, GOCACHE, GOMODCACHE string
	CGO_ENABLED                                           string
}

func (g *goCommand) readEnv() (env goEnv, err error) {
	output, _, err := g.ask("env", "-json", "GOROOT", "GOVERSION", "GOOS", "GOFLAGS", "GOCACHE", "GOMODCACHE", "CGO_ENABLED")
	if err != nil {
		return env, err
	}
	if err := json.Unmarshal(output, &env); err != nil {
		return env, fmt.Errorf("reading the output of go env: %w", err)
	}
	return env, nil
}

// A listed is a package as go list describes it.
type listed struct {
	ImportPath, Name, Dir string
	Match, Deps           []string
	Incomplete            bool
	Module                struct {
		Version, Dir, GoMod string
		Replace             *struct{ Version string }
	}
}

// downloaded reports whether the go command finds p by its module's version, and not by a directory.
func (p listed) downloaded() bool {
	m := p.Module
	return p.ImportPath != namedFiles && m.Dir != "" && m.Version != "" && (m.Replace == nil || m.Replace.Version != "")
}

// list loads packages as the user's command will. A package that has errors is
// listed all the same, since that command is the one to report them.
func (b *build) list(flags []string, patterns ...string) (packages []listed, err error) {
	args := []string{"list", "-e", "-json=ImportPath,Name,Dir,Match,Deps,Incomplete,Module", "-pgo=off", "-buildvcs=false"}
	args = append(args, b.line.words("tags", "mod", "modfile", "modcacherw", "overlay", "race", "msan", "asan")...)
	if b.dir != "" {
		args = append(args, "-mod=mod", "-modfile=")
	}
	args = append(append(append(args, flags...), "--"), patterns...)
	output, _, err := b.ask(args...)
	if err != nil {
		return nil, err
	}
	for d := json.NewDecoder(bytes.NewReader(output)); d.More(); {
		var p listed
		if err := d.Decode(&p); err != nil {
			return nil, fmt.Errorf("reading the output of go list: %w", err)
		}
		packages = append(packages, p)
	}
	return packages, nil
}
