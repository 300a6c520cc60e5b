//go:build !linux

package sdp

import (
	"io"
	"os"
	"syscall"
)

// Off Linux every connection is TCP, with the system's own backlog.

type socketFacts struct {
	v6only, reusePort bool
	device            string
}

func describeSocket(syscall.RawConn) socketFacts { return socketFacts{} }

func (socketFacts) inOurNamespace() bool { return true }

func setBacklog(syscall.RawConn, int) error { return nil }

func socketReader(syscall.RawConn) io.Reader { return nil }

func socketWriter(syscall.RawConn) io.Writer { return nil }

func copyKeepingMode(*os.File) *os.File { return nil }
