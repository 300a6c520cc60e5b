package transport

import "github.com/sdpnet/sdpnet/internal/conntable"

// A Publisher is a [Stream] that shows its device, queues and stalls in the table that sdpctl conns reads.
type Publisher interface {
	// Publish has the stream keep the row up to date, starting with what it has counted so far. It is
	// called before the first Read, and later with nil. Once that call has returned the stream must not
	// touch the row, whose memory may be gone. That call may come at any time, even after Close.
	Publish(row *conntable.Row)
}

// Publish calls the stream's Publish, if it has one.
func Publish(s Stream, row *conntable.Row) {
	if p, ok := s.(Publisher); ok {
		p.Publish(row)
	}
}
