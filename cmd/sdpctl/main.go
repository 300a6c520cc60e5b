// Command sdpctl tells whether RDMA works on a host, why not, and how fast. It also
// builds unedited programs with the library inside.
//
//	sdpctl devices                    list the RDMA devices
//	sdpctl doctor                     check this host, and say how to fix it
//	sdpctl probe HOST:PORT            try each transport towards a listener
//	sdpctl conns [PID]                list running programs' listeners and connections
//	sdpctl bench --listen HOST:PORT   serve benchmarks
//	sdpctl bench HOST:PORT            measure each transport beside TCP
//	sdpctl qualify --listen HOST:PORT serve a qualification
//	sdpctl qualify HOST:PORT          test RDMA between two hosts, and write a report
//	sdpctl go build|install|run|test  run go, with the transports inside package net
//
// Every command takes -h, and all but go take --json. The exit status is 0 for success,
// 1 for a failure that the output explains, and 2 for a mistake in the command line.
package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/sdpnet/sdpnet/internal/gocmd"
)

const (
	exitOK     = 0
	exitFailed = 1
	exitUsage  = 2
)

// errReported is a failure that the command's output has already explained.
var errReported = errors.New("failed")

// A usageError is a mistake in how the program was started.
type usageError struct{ error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

type command struct {
	name, summary, help string
	// define declares the command's flags, and returns what runs once they are parsed.
	// It is nil for go, whose flags are the go command's.
	define func(flags *flag.FlagSet) action
}

type action func(out *output, args []string) error

var commands = []command{
	{"devices", "list the RDMA devices, with their ports and addresses", devicesHelp, defineDevices},
	{"doctor", "check that RDMA works on this host, and say how to mend it", doctorHelp, defineDoctor},
	{"probe", "try each transport towards a listener", probeHelp, defineProbe},
	{"conns", "list running programs' connections, and the transport of each", connsHelp, defineConns},
	{"bench", "measure each transport's latency and throughput beside TCP's", benchHelp, defineBench},
	{"qualify", "test RDMA between two hosts, and write a report", qualifyHelp, defineQualify},
	{"go", "build, install, run or test unedited programs, with the transports inside", goHelp, nil},
}

func main() { os.Exit(run(os.Args[1:], os.Stdout, os.Stderr)) }

func run(args []string, stdout, stderr io.Writer) int {
	if len(args) == 0 {
		printCommands(stderr)
		return exitUsage
	}
	out := &output{stdout: stdout, stderr: stderr}
	name := "sdpctl"
	cmd, args, err := findCommand(args)
	if errors.Is(err, flag.ErrHelp) {
		printCommands(stdout)
		return exitOK
	}
	if err == nil {
		name += " " + cmd.name
		err = cmd.run(out, args)
	}
	if out.err != nil {
		err = out.err
	}

	var status gocmd.ExitError
	switch {
	case err == nil:
		return exitOK
	case errors.As(err, &status):
		return int(status)
	case errors.As(err, new(usageError)):
		fmt.Fprintf(stderr, "%s: %v\nRun '%[1]s -h' for help.\n", name, err)
		return exitUsage
	case err != errReported:
		fmt.Fprintf(stderr, "%s: %v\n", name, err)
	}
	return exitFailed
}

// findCommand takes the command out of args, where flags may stand before it.
func findCommand(args []string) (command, []string, error) {
	if args[0] == "help" {
		args = append(slices.Clone(args[1:]), "-h")
	}
	var names []string
	for _, c := range commands {
		names = append(names, c.name)
	}
	for i, arg := range args {
		if n := slices.Index(names, arg); n >= 0 {
			return commands[n], slices.Concat(args[:i], args[i+1:]), nil
		}
		// What follows a flag may be its value.
		if !isFlag(arg) && (i == 0 || i == len(args)-1) {
			return command{}, nil, usagef("unknown command %q%s", arg, suggest(arg, "", names))
		}
	}
	if isHelp(args[0]) {
		return command{}, nil, flag.ErrHelp
	}
	return command{}, nil, usagef("give a command: %s", strings.Join(names, ", "))
}

func isHelp(arg string) bool {
	return slices.Contains([]string{"h", "help"}, strings.TrimLeft(arg, "-"))
}

func (c command) run(out *output, args []string) error {
	if c.define == nil {
		return runGo(out, args)
	}
	flags := flag.NewFlagSet(c.name, flag.ContinueOnError)
	flags.BoolVar(&out.json, "json", false, "print JSON")
	act := c.define(flags)
	args, err := parseFlags(flags, args)
	if errors.Is(err, flag.ErrHelp) {
		out.printf("%s\nFlags:\n", c.help)
		out.table(describeFlags(flags))
		return nil
	}
	if err != nil {
		return err
	}
	return act(out, args)
}

func printCommands(w io.Writer) {
	fmt.Fprint(w, "Usage: sdpctl COMMAND [ARGUMENT] [FLAG]...\n\nTells whether RDMA works, why not, and how fast.\n\nCommands:\n")
	for _, c := range commands {
		fmt.Fprintf(w, "  %-8s %s\n", c.name, c.summary)
	}
	fmt.Fprint(w, `
Every command takes -h for its own help, and all but go take --json.
Exit status: 0 for success, 1 for failure, 2 for a mistake in the command line.
`)
}
