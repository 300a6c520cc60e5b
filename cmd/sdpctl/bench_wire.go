package main

import (
	"encoding/binary"
	"errors"
	"fmt"
	"time"
)

// A benchmark's connection starts with a request, in network byte order:
//
//	magic (8 bytes)  mode (1)  message size (4)  milliseconds (4)
//
// The server answers with the magic and one byte, accepted or refused. In
// modeEcho it then returns each message. In modeSink it reads to the end of the
// stream, and answers with the count of bytes (8).
const (
	benchMagic = "sdpbench"
	requestLen = len(benchMagic) + 9

	modeEcho = 'e'
	modeSink = 's'

	accepted = '+'
	refused  = '-'
)

// The most that clients can ask of a server.
const (
	maxMessage  = 1 << 20
	maxDuration = time.Minute
	maxClients  = 16
)

// grace is what either end allows for a request, or on top of a measurement's time.
const grace = 10 * time.Second

var errForeign = errors.New("the peer is not sdpctl bench")

type request struct {
	mode     byte
	size     int
	duration time.Duration
}

func (r request) encode() []byte {
	b := append([]byte(benchMagic), r.mode)
	b = binary.BigEndian.AppendUint32(b, uint32(r.size))
	return binary.BigEndian.AppendUint32(b, uint32(r.duration.Milliseconds()))
}

func parseRequest(b [requestLen]byte) (request, error) {
	magic, fields := b[:len(benchMagic)], b[len(benchMagic):]
	mode, size := fields[0], binary.BigEndian.Uint32(fields[1:])
	duration := time.Duration(binary.BigEndian.Uint32(fields[5:])) * time.Millisecond
	switch {
	case string(magic) != benchMagic:
		return request{}, errForeign
	case mode != modeEcho && mode != modeSink:
		return request{}, fmt.Errorf("unknown mode %q", mode)
	case size < 1 || size > maxMessage:
		return request{}, fmt.Errorf("a message of %d bytes is outside 1 to %d", size, maxMessage)
	case duration > maxDuration:
		return request{}, fmt.Errorf("%v is longer than %v", duration, maxDuration)
	}
	return request{mode, int(size), duration}, nil
}
