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

// The server has no authentication, so these bound the memory and the time that
// clients can take from it.
const (
	maxMessage  = 1 << 20
	maxDuration = time.Minute
	maxClients  = 16
)

// grace is how long either end waits for a request, and how far a measurement may
// overrun its time. It is long enough for an emulated guest to drain its buffers.
const grace = 10 * time.Second

var (
	errNotBench = errors.New("the peer is not sdpctl bench")
	errRefused  = errors.New("the server refused the request; its log says why")
)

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
		return request{}, errNotBench
	case size < 1 || size > maxMessage:
		return request{}, fmt.Errorf("a message of %d bytes is outside 1 to %d", size, maxMessage)
	case duration > maxDuration:
		return request{}, fmt.Errorf("%v is longer than %v", duration, maxDuration)
	}
	return request{mode, int(size), duration}, nil
}
