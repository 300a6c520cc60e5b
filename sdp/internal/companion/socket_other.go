//go:build !linux

package companion

import (
	"context"
	"errors"
	"net"
	"syscall"
)

// Off Linux no driver makes a claim, so only a Listener's Accept is ever used.

func readable(syscall.Conn) bool { return false }

func listenerOptions(*net.TCPListener) (shared, deferred bool) { return false, false }

func acceptAtOnce(*net.TCPListener) {}

func boundPort(syscall.RawConn) uint16 { return 0 }

func portRange(syscall.RawConn) (low, high uint16) { return 0, 0 }

func requestPort(syscall.RawConn, uint16, *net.TCPAddr) error { return errors.ErrUnsupported }

func peek(context.Context, *net.TCPConn, []byte, func(int) bool) (int, error) {
	return 0, errors.ErrUnsupported
}

type socket struct{ tcp *net.TCPConn }

func newSocket(tcp *net.TCPConn) socket { return socket{tcp} }

func (socket) awaitRead(int) (*readBuffer, int, error) { return nil, 0, errors.ErrUnsupported }
func (socket) awaitRoom()                              {}
func (socket) write(_, _ []byte) (int, error)          { return 0, errors.ErrUnsupported }
func (socket) unacknowledged() int                     { return 0 }
func (socket) limitUnsent(int)                         {}
func (socket) enlarge()                                {}
