package companion

import (
	"encoding/binary"
	"fmt"
	"syscall"
)

const (
	frameLen = 16
	// maxPayload bounds what must be copied when the socket takes only a part of a frame.
	maxPayload = 64 << 10
	// maxOffset leaves room to add to an offset. No connection lives to reach it.
	maxOffset = 1 << 63

	flagReset = 0x01
)

type frameKind uint8

const (
	frameData frameKind = 1 + iota
	frameEnd
	frameMove
	frameLeave
	frameClose
	framePing
)

// A frame is the header of what the two ends send on the companion after the proof.
type frame struct {
	kind   frameKind
	reset  bool   // of a Close
	count  uint32 // the bytes that follow a Data, or the number of a path
	offset uint64
}

func (f frame) append(b []byte) []byte {
	var flags byte
	if f.reset {
		flags = flagReset
	}
	b = binary.BigEndian.AppendUint32(append(b, byte(f.kind), flags, 0, 0), f.count)
	return binary.BigEndian.AppendUint64(b, f.offset)
}

func parseFrame(b [frameLen]byte) (frame, error) {
	f := frame{kind: frameKind(b[0]), count: binary.BigEndian.Uint32(b[4:]), offset: binary.BigEndian.Uint64(b[8:])}
	f.reset = f.kind == frameClose && b[1]&flagReset != 0
	switch {
	case f.kind < frameData || f.kind > framePing:
		return f, violation("a frame of unknown kind %d", f.kind)
	case f.kind == frameData && (f.count == 0 || f.count > maxPayload):
		return f, violation("a frame of %d bytes", f.count)
	case f.offset >= maxOffset:
		return f, violation("offset %d is out of range", f.offset)
	}
	return f, nil
}

// violation returns the error for a rule that the peer broke. It wraps EPROTO.
func violation(format string, args ...any) error {
	return fmt.Errorf("%w: bad frames from the peer on the companion connection: %s", syscall.EPROTO, fmt.Sprintf(format, args...))
}
