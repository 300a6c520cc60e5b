package main

import (
	"context"
	"maps"
	"net"
	"slices"
	"sync"

	"github.com/sdpnet/sdpnet/sdp"
)

const (
	// maxQualifyClients leaves room for a burst while earlier ones are still closing.
	maxQualifyClients = 4 * burstSize
	keptErrors        = 8
)

// A qualifyServer is the benchmark's server with two more modes. It keeps nothing for a client.
type qualifyServer struct {
	ln    *sdp.Listener
	facts hostFacts
	modes modes

	mu     sync.Mutex
	errors []string // the latest, without repeats
}

func serveQualify(ctx context.Context, out *output, address string) error {
	facts := gatherFacts()
	config := sdp.ListenConfig{MaxConns: maxQualifyClients, Backlog: maxQualifyClients}
	return listenAndServe(ctx, out, address, config, func(ln *sdp.Listener) answerFunc { return newQualifyServer(ln, facts).answer })
}

func newQualifyServer(ln *sdp.Listener, facts hostFacts) *qualifyServer {
	s := &qualifyServer{ln: ln, facts: facts, modes: maps.Clone(benchModes)}
	s.modes[modeChecked], s.modes[modeSnapshot] = followSteps, s.sendSnapshot
	return s
}

// answer remembers errors for the report, since the client often sees only a reset.
func (s *qualifyServer) answer(c net.Conn) (string, error) {
	result, err := s.modes.answer(c)
	if err != nil {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.errors = appendNew(s.errors, explain(err))
		s.errors = s.errors[max(0, len(s.errors)-keptErrors):]
	}
	return result, err
}

func (s *qualifyServer) sendSnapshot(c net.Conn, _ request) (string, error) {
	now := thisHost.snapshot(s.facts, c.LocalAddr())
	// The connection that asks is no leak.
	switch sdp.TransportOf(c) {
	case sdp.RDMA:
		now.Usage.Connections--
		now.Usage.QueuePairs--
	case sdp.SharedMemory:
		now.Usage.Connections--
	default:
	}
	now.Listening = newListenReport(s.ln).Transports
	s.mu.Lock()
	now.Errors = slices.Clone(s.errors)
	s.mu.Unlock()
	return "", now.write(c)
}
