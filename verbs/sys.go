package verbs

import (
	"fmt"
	"net/netip"
	"syscall"
)

// The functions named sys... are the private layer over the libraries. They are
// in the _cgo files, with stand-ins in sys_stub.go. These are their types.

// errNoReason is the error of a constructor that failed and set no errno, as
// those of bnxt_re and siw can.
var errNoReason = fmt.Errorf("the device's provider library refused, and gave no reason: %w", syscall.EIO)

// A handle is the address of a library object. Zero means none, or closed.
type handle uintptr

// contextInfo describes an open device.
type contextInfo struct {
	name    string
	sysPath string // the verbs interface's folder in sysfs
	iwarp   bool
	vectors int
	cmdFD   int
	asyncFD int
}

// deviceAttr is what a device says of itself.
type deviceAttr struct {
	vendor uint32
	limits Limits
	reads  readDepths
}

// readDepths count the RDMA reads that one end may have started and may serve.
type readDepths struct{ initiator, responder int }

func (a readDepths) within(b readDepths) readDepths {
	return readDepths{min(a.initiator, b.initiator), min(a.responder, b.responder)}
}

// cmEvent is a copy of a connection manager event. Its ids cannot be freed until
// event is acknowledged.
type cmEvent struct {
	event, id, listener handle
	kind                EventType
	status              int
	privateData         []byte
	reads               readDepths
}

// idInfo is what the library knows of an id.
type idInfo struct {
	context       handle
	port          int // of the device
	local, remote netip.AddrPort
	path          pathRecord // zero until the route is known, and on iWARP
}

// fileID tells open files on different nodes apart.
type fileID struct{ dev, ino, rdev uint64 }
