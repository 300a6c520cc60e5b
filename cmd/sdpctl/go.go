package main

import (
	"errors"
	"slices"

	_ "github.com/sdpnet/sdpnet" // gives package gocmd the library's source
	"github.com/sdpnet/sdpnet/internal/gocmd"
)

const goHelp = `Usage: sdpctl go build|install|run|test [ARGUMENT]...

Runs the go command, with sdpnet's transports inside package net. In the result,
net.Listen, net.Dial and their relatives use RDMA or shared memory where they can,
in every dependency too. The SDP_ variables apply when the program runs.

The arguments are the go command's own: see 'go help build'. Neither your module nor
the Go installation is changed. A module that imports package sdp uses its own copy.
'go version -m PROGRAM' shows the build tag sdpctl.

It needs Go 1.26 or later. RDMA needs cgo, and a build for another system than Linux
is a plain one. A patched copy of Go's source, of about 100 MB, is kept in sdpnet/go
under your cache directory.

Exit status: the go command's; 1 if sdpctl refuses the build.
`

func runGo(out *output, args []string) error {
	err := gocmd.Run(args, out.stderr)
	if !errors.Is(err, gocmd.ErrUsage) {
		return err
	}
	if slices.ContainsFunc(args, isHelp) {
		out.printf("%s", goHelp)
		return nil
	}
	return usageError{err}
}
