package main

import (
	"bytes"
	"time"
)

// A workload is what a client and a server do, on whichever path.
type workload struct {
	Kind  kind
	Size  int // of a message
	Conns int // clients at once
	Read  int // the receiver's buffer in a one-way run

	Period     time.Duration // at which requests fall due, in an open loop
	Idle       int           // connections that one client uses in turn
	Parked     bool          // neither end spins, so every wait parks
	TimeWrites bool          // each Write of a one-way run has a latency
	Think      time.Duration // for which each end computes on a message
	Quota      float64       // the processors' worth of time that both ends may use; 0 for no limit
	Load       kind          // what a second client process does meanwhile, if there is one
}

type kind string

const (
	roundTrips   kind = "round trips"
	pacedTrips   kind = "paced round trips"
	oneWay       kind = "one way"
	connects     kind = "connects"
	dialsInTurn  kind = "dials in turn"
	httpGets     kind = "http"
	grpcCalls    kind = "grpc"
	dialogues    kind = "dialogues"
	stalledDials kind = "stalled dials"
	openTrips    kind = "open-loop round trips"
	mostlyIdle   kind = "mostly idle"
	longRequests kind = "long requests"

	natsRequests  kind = "nats requests"
	natsPublishes kind = "nats publishes"
	etcdGets      kind = "etcd gets"
	etcdPuts      kind = "etcd puts"
)

// A one-way stream is filler up to its last byte. The sender then waits for the
// count, so that byte ends a Read, and the receiver need look at no other.
const (
	filler   = 0x55
	lastByte = 0xff
)

// longMark starts a request on which the server computes for a long spell.
const longMark = 0xaa

// payload returns bytes on pages of their own, which zeros might not be.
func payload(size int) []byte { return bytes.Repeat([]byte{filler}, size) }

// listeners is how many ports the server opens. A closed TCP connection keeps
// its pair of ports for a minute, and with one server port they would run short.
func (w workload) listeners() int {
	if w.Kind == connects || w.Kind == dialsInTurn {
		return 16
	}
	return 1
}

// backlog is that of the server's listeners, or 0 for the default.
func (w workload) backlog() int {
	if w.Kind == stalledDials {
		return shortBacklog
	}
	return 0
}

// threaded reports whether several goroutines are at work in each process.
func (w workload) threaded() bool { return w.Conns > 1 || w.Kind == httpGets || w.Kind == grpcCalls }

// pinning leaves both processors to a process that would use them. Its threads
// would otherwise queue for one, which slows TCP and flatters us.
func (w workload) pinning() pinning {
	if w.threaded() || w.Kind == connects {
		return together
	}
	return apart
}

func (w workload) schedule() schedule {
	switch {
	case w.threaded():
		return threadedSchedule
	case w.Kind == pacedTrips:
		return pacedSchedule
	}
	return plainSchedule
}
