package settings

import (
	"iter"
	"math/bits"
	"slices"
)

// A Transport identifies what carries a connection's bytes. Its values are those
// of the public sdp.Transport.
type Transport uint8

// The transports. A new one takes the next value, and its name goes in names.
const (
	TCP Transport = 1 + iota
	SharedMemory
	RDMA
	Rsocket

	// MaxTransport is the largest value that a [TransportSet] has room for.
	MaxTransport Transport = 8
)

// names are the spellings that SDP_TRANSPORTS takes.
var names = [...]string{"unknown", TCP: "tcp", SharedMemory: "shm", RDMA: "rdma", Rsocket: "rsocket"}

func (t Transport) String() string {
	if int(t) >= len(names) {
		return names[0]
	}
	return names[t]
}

// ParseTransport returns the transport that has the name, which is in lower case.
func ParseTransport(name string) (_ Transport, ok bool) {
	i := slices.Index(names[:], name)
	return Transport(i), i > 0
}

// A TransportSet has a bit for each transport.
type TransportSet uint8

// AllTransports has every transport that has a name.
const AllTransports TransportSet = 1<<(len(names)-1) - 1

// Only returns the set that has t alone. It is empty if t is out of range.
func (t Transport) Only() TransportSet { return 1 << (t - 1) }

// Has reports whether t is in the set.
func (s TransportSet) Has(t Transport) bool { return s&t.Only() != 0 }

// First returns the set's transport of the lowest value. The set is not empty.
func (s TransportSet) First() Transport { return Transport(bits.TrailingZeros8(uint8(s)) + 1) }

// All yields the transports in the set, in order of value.
func (s TransportSet) All() iter.Seq[Transport] {
	return func(yield func(Transport) bool) {
		for t := TCP; t <= MaxTransport; t++ {
			if s.Has(t) && !yield(t) {
				return
			}
		}
	}
}
