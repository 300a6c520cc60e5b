package shm

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net/netip"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

var errNotPlain = errors.New("the peer sent a descriptor or out-of-band data during the proof")

// A channel is either end of a connection to a listener's proof socket. It implements
// transport.Channel.
type channel struct {
	fd            int
	file          *os.File // owns fd
	raw           syscall.RawConn
	local, remote netip.AddrPort
	required      bool // the listener requires the proof; a dialler learns that from the greeting
}

// newChannel takes over the socket, even if it fails.
func newChannel(fd int) (ch *channel, err error) {
	ch = &channel{fd: fd}
	ch.file, ch.raw, err = register(fd)
	return ch, err
}

func (ch *channel) close() { closeSafely(ch.fd, ch.file) }

// detach closes the channel, but leaves the socket open under the descriptor that it returns.
func (ch *channel) detach() (int, error) {
	fd, err := unix.FcntlInt(uintptr(ch.fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		ch.close()
		return -1, os.NewSyscallError("fcntl", err)
	}
	_ = ch.file.Close()
	return fd, nil
}

// Send never waits. The socket's buffer holds far more than a proof, so it fills only if the
// peer keeps asking and does not read.
func (ch *channel) Send(p []byte) error {
	n, err := unix.SendmsgN(ch.fd, p, nil, nil, unix.MSG_NOSIGNAL|unix.MSG_DONTWAIT)
	if err == nil && n < len(p) {
		return io.ErrShortWrite
	}
	return os.NewSyscallError("sendmsg", err)
}

func (ch *channel) Receive(ctx context.Context, p []byte) error {
	_, err := ch.receive(ctx, p)
	return err
}

// receive is Receive with a count. It peeks before it reads, so that it never closes a descriptor
// that the peer has passed.
func (ch *channel) receive(ctx context.Context, p []byte) (got int, err error) {
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		_ = ch.file.SetReadDeadline(time.Unix(1, 0))
		close(interrupted)
	})
	defer func() {
		if !stop() {
			<-interrupted
			_ = ch.file.SetReadDeadline(time.Time{})
		}
	}()
	pollErr := ch.raw.Read(func(uintptr) bool {
		for got < len(p) && err == nil {
			gone := hungUp(ch.fd) // Check this first, so that no byte ahead of the end is missed.
			switch n, plain := peekData(ch.fd, p[got:]); {
			case !plain:
				err = errNotPlain
			case n > 0:
				discardPeeked(ch.fd, p[got:][:n])
				got += n
			case gone:
				err = io.ErrUnexpectedEOF
			default:
				return false
			}
		}
		return true
	})
	if errors.Is(pollErr, os.ErrDeadlineExceeded) {
		return got, ctx.Err()
	}
	return got, cmp.Or(pollErr, err)
}

func (ch *channel) Addrs() (local, remote netip.AddrPort) { return ch.local, ch.remote }

// Vouched is true because the dialler has checked the listener's user with SO_PEERCRED. But nobody
// vouches for a dialler, which could name another's TCP connection. So a listener that requires
// the proof has it show the secret.
func (ch *channel) Vouched() bool { return !ch.required }
