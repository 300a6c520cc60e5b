package cm

import (
	"fmt"
	"syscall"
)

// These are InfiniBand's reasons for a reject, which an event gives as its status.
const (
	statusTimeout    = 4
	statusNoListener = 8
	statusStale      = 10
	statusBadGID     = 12
)

// The private data of our rejects is the magic, a Reason, and the newest version of
// SDP that we speak. It is the same whichever protocol was asked for.
const (
	rejectMagic   = "SDPN"
	rejectVersion = 1
)

// A Reason says why a listener of ours turned a request down.
type Reason uint8

// The reasons. A dialler takes one that it doesn't know as NotOffered.
const (
	ProbeAnswered Reason = 1 + iota
	BadVersion
	BadHello
	NotOffered
	BacklogFull
	TooManyConns
	NoMemory
	NoResources
	MTUTooLarge // the reject also has the largest path MTU that would do
	ProofRequired
)

var reasonTexts = map[Reason]string{
	ProbeAnswered: "it answered a probe",
	BadVersion:    "it speaks no version of the protocol that we do",
	BadHello:      "it could not read our hello",
	NotOffered:    "it does not offer this transport at that address",
	BacklogFull:   "its backlog is full",
	TooManyConns:  "it is at its connection limit",
	NoMemory:      "it is out of registered memory",
	NoResources:   "it could not make a queue pair",
	MTUTooLarge:   "it takes no path MTU that we offered",
	ProofRequired: "it takes no connection without the proof through TCP",
}

func (r Reason) String() string {
	if text, ok := reasonTexts[r]; ok {
		return text
	}
	return fmt.Sprintf("reason %d", uint8(r))
}

// Bytes encodes the private data of a reject.
func (r Reason) Bytes() []byte { return append([]byte(rejectMagic), byte(r), rejectVersion) }

// ParseReject reads the private data of a reject, and reports whether it is ours.
func ParseReject(data []byte) (Reason, bool) {
	if len(data) < len(rejectMagic)+2 || string(data[:len(rejectMagic)]) != rejectMagic {
		return 0, false
	}
	return Reason(data[len(rejectMagic)]), true
}

// A RejectError is the peer's refusal of a dial.
type RejectError struct {
	Reason Reason // set if the listener is one of ours
	// Foreign says that the listener may be another program's. On iWARP that can't be
	// told from there being no listener.
	Foreign bool
	status  int
	mtu     int // for MTUTooLarge, as the peer gave it
}

func (e *RejectError) Error() string {
	switch {
	case e.Reason != 0:
		return "connection refused by the RDMA listener: " + e.Reason.String()
	case e.status == statusNoListener || e.status < 0:
		return "connection refused"
	}
	return fmt.Sprintf("connection refused by an RDMA listener that is closing or speaks another protocol (status %d)", e.status)
}

// IWARP reports whether the reject came over iWARP, which gives an errno for its status.
func (e *RejectError) IWARP() bool { return e.status < 0 }

func (e *RejectError) Unwrap() error { return syscall.ECONNREFUSED }
