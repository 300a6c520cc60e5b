//go:build !linux

package sdp

import (
	"io"
	"syscall"
)

// Off Linux every connection is TCP, with the system's own backlog.

func socketScope(syscall.RawConn) (v6only bool, device string) { return false, "" }

func setBacklog(syscall.RawConn, int) error { return nil }

func socketReader(syscall.RawConn) io.Reader { return nil }

func socketWriter(syscall.RawConn) io.Writer { return nil }
