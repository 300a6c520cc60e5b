package main

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"time"
)

// In modeChecked the client sends steps until it ends its stream. After each step both
// ends at once write its messages, and check the other's. The server then sends a verdict
// (8 bytes): 0, or one more than the offset of the first wrong byte that it read.
const modeChecked = 'c'

// A step is sent in network byte order. Its messages are no larger than the request's size.
type step struct {
	Seed  uint64
	Size  uint32
	Count uint8
}

func (s step) bytes() uint64 { return uint64(s.Size) * uint64(s.Count) }

func (s step) String() string { return fmt.Sprintf("%d x %d bytes", s.Count, s.Size) }

type direction byte

const (
	toServer direction = iota
	toClient
)

// pattern returns the bytes of one direction. They differ for each step and never repeat,
// so a stale buffer or another connection's can't pass for them.
func (s step) pattern(d direction) *rand.ChaCha8 {
	seed := [32]byte{8: byte(d)}
	binary.BigEndian.PutUint64(seed[:], s.Seed)
	return rand.NewChaCha8(seed)
}

// swap does one end's share of a step, and returns its verdict. It calls progress after each
// part that it has read. An error closes the connection.
func (s step) swap(c net.Conn, out, in direction, progress func()) (verdict uint64, err error) {
	failures := make(chan error, 2)
	finish := func(err error) {
		if failures <- err; err != nil {
			_ = c.Close() // wakes the other half
		}
	}
	go func() { finish(s.send(c, out)) }()
	verdict, err = s.receive(c, in, progress)
	finish(err)
	return verdict, cmp.Or(<-failures, <-failures)
}

func (s step) send(w io.Writer, d direction) error {
	pattern, message := s.pattern(d), make([]byte, s.Size)
	for range s.Count {
		_, _ = pattern.Read(message) // never fails
		if _, err := w.Write(message); err != nil {
			return err
		}
	}
	return nil
}

// receive reads on past a wrong byte, so that the peer gets as far as the verdict.
func (s step) receive(r io.Reader, d direction, progress func()) (verdict uint64, err error) {
	size := min(s.Size, 64<<10)
	pattern, got, want := s.pattern(d), make([]byte, size), make([]byte, size)
	for offset := uint64(0); offset < s.bytes(); {
		n, err := io.ReadFull(r, got[:min(uint64(size), s.bytes()-offset)])
		_, _ = pattern.Read(want[:n]) // never fails
		if verdict == 0 && !bytes.Equal(got[:n], want[:n]) {
			i := 0
			for got[i] == want[i] {
				i++
			}
			verdict = offset + uint64(i) + 1
		}
		if err != nil {
			return verdict, err
		}
		offset += uint64(n)
		progress()
	}
	return verdict, nil
}

func (s step) damage(where string, verdict uint64) error {
	return fmt.Errorf("the %s read a wrong byte at offset %d of %v", where, verdict-1, s)
}

// drive does a step as the client. The timeout is for a pause, so a slow path passes.
func (s step) drive(c net.Conn, timeout time.Duration) error {
	var ours, theirs uint64
	extend := func() { _ = c.SetDeadline(time.Now().Add(timeout)) } // if it fails, so does the next call
	extend()
	err := binary.Write(c, binary.BigEndian, s)
	if err == nil {
		ours, err = s.swap(c, toServer, toClient, extend)
	}
	if err == nil {
		err = binary.Read(c, binary.BigEndian, &theirs)
	}
	switch {
	case ours != 0:
		return s.damage("client", ours)
	case err != nil:
		return fmt.Errorf("a connection broke off in %v: %w", s, err)
	case theirs != 0:
		return s.damage("server", theirs)
	}
	return nil
}

// followSteps is the server's side. It logs only failures, since connections come in thousands.
func followSteps(c net.Conn, req request) (string, error) {
	for {
		var s step
		if err := binary.Read(c, binary.BigEndian, &s); err == io.EOF {
			return "", nil
		} else if err != nil {
			return "", err
		}
		if s.Size < 1 || s.Size > uint32(req.size) {
			return "", fmt.Errorf("a message of %d bytes is outside 1 to %d", s.Size, req.size)
		}
		verdict, err := s.swap(c, toClient, toServer, func() {})
		if err == nil {
			err = binary.Write(c, binary.BigEndian, verdict)
		}
		if verdict != 0 {
			err = s.damage("server", verdict)
		}
		if err != nil {
			return "", err
		}
	}
}
