// Package inspect reads the tables that package conntable writes, for sdpctl conns. It trusts
// nothing in them: any user can make a file that looks like one. All the text that it returns is
// printable ASCII.
//
// The JSON field names are a promise to scripts.
package inspect

import (
	"errors"
	"net/netip"
)

// ErrNoTable means that a process shows nothing.
var ErrNoTable = errors.New("it has no listener or connection of this library's, or runs with SDP_INSPECT=off, or was built with an earlier release")

// A Process is what one program shows.
type Process struct {
	PID         int        `json:"pid"`
	Command     string     `json:"command"`
	PinnedBytes uint64     `json:"pinned_bytes"` // as the kernel counts them
	Listeners   []Listener `json:"listeners"`
	Conns       []Conn     `json:"connections"`
	Totals      Totals     `json:"totals"`
}

// A Listener is an address at which a process accepts connections.
type Listener struct {
	Address    netip.AddrPort    `json:"address"`
	Transports []string          `json:"transports"`
	Lacks      map[string]string `json:"lacks"` // why, by transport
}

// A Conn is one end of a connection. A count that can't be known is nil.
type Conn struct {
	ID     uint64         `json:"id"`
	Role   string         `json:"role"`
	Local  netip.AddrPort `json:"local"`
	Remote netip.AddrPort `json:"remote"`
	State  string         `json:"state"`

	Transport         string `json:"transport"`
	OriginalTransport string `json:"original_transport"`
	Reason            string `json:"reason,omitempty"`
	Device            string `json:"device,omitempty"`

	BytesRead    *uint64 `json:"bytes_read"`
	BytesWritten *uint64 `json:"bytes_written"`
	ReceiveQueue *uint64 `json:"receive_queue_bytes"`
	SendQueue    *uint64 `json:"send_queue_bytes"`
	PinnedBytes  uint64  `json:"pinned_bytes"`
	CreditStalls uint64  `json:"credit_stalls"`
	MemoryStalls uint64  `json:"memory_stalls"`
	Moves        uint32  `json:"moves"`

	Rates

	origin origin
}

// Rates are in bytes a second. They are nil until SetRates has an earlier count to go by.
type Rates struct {
	Read  *float64 `json:"read_bytes_per_second,omitempty"`
	Write *float64 `json:"write_bytes_per_second,omitempty"`
}

// Counts are by transport or by reason.
type Counts map[string]uint64

// Totals count what has happened since the process started.
type Totals struct {
	Dialed       Counts `json:"dialed"`
	Accepted     Counts `json:"accepted"`
	Missed       Counts `json:"missed"`
	BytesRead    Counts `json:"bytes_read"`
	BytesWritten Counts `json:"bytes_written"`
	CreditStalls Counts `json:"credit_stalls"`
	MemoryStalls Counts `json:"memory_stalls"`
	Fallbacks    Counts `json:"fallbacks"`
	FailedProofs Counts `json:"failed_proofs"`
	Moves        Counts `json:"moves"`
	DialWaits    uint64 `json:"dial_waits"`
	DialWaitTime uint64 `json:"dial_wait_ns"`
	Unlisted     uint64 `json:"unlisted"`
}

// less returns a - b, or 0 if that is negative, as it may be for counts that were taken at different moments.
func less(a, b uint64) uint64 { return a - min(a, b) }
