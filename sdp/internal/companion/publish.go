package companion

import (
	"github.com/sdpnet/sdpnet/internal/conntable"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// published is what a stream shows in the table that sdpctl conns reads.
type published struct {
	row    *conntable.Row    // nil unless the connection is listed
	gauges *conntable.Gauges // the row's, for the bytes that go over TCP
	moves  uint32
	reason string // of the last move to TCP
}

// Publish implements transport.Publisher. The connection may have moved while it waited for Accept.
func (s *stream) Publish(row *conntable.Row) {
	s.mu.Lock()
	defer s.mu.Unlock()
	p := &s.published
	p.gauges.Leave()
	if p.row, p.gauges = row, nil; row != nil {
		p.gauges = &row.Companion
		p.gauges.AddArrived(s.held())
		p.gauges.AddStalls(s.stalls.credit, s.stalls.memory)
		s.publishMoves()
	}
	if s.m.up {
		transport.Publish(s.path.Path, row)
	}
}

// setOnTCP records a move to TCP for the reason, or back if that is Restored.
func (s *stream) setOnTCP(move transport.Move) {
	onTCP, p := move != transport.Restored, &s.published
	if p.reason = ""; onTCP {
		p.reason = move.String()
	}
	if s.onTCP.Swap(onTCP) != onTCP {
		p.moves++
	}
	s.publishMoves()
}

func (s *stream) publishMoves() {
	p := &s.published
	if p.row == nil {
		return
	}
	p.row.Update(func() {
		if p.row.OnTCP, p.row.Moves = 0, p.moves; s.onTCP.Load() {
			p.row.OnTCP = 1
		}
		conntable.SetText(p.row.Reason[:], p.reason)
	})
}
