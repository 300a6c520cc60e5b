package verbs

import "errors"

// The reasons why a host has no RDMA. Errors wrap these and say how to mend it.
var (
	ErrNotBuilt   = errors.New("RDMA needs Linux and cgo")
	ErrNoLibrary  = errors.New("the RDMA libraries are missing")
	ErrNoProvider = errors.New("no provider library drives the RDMA device")
	ErrNoDevice   = errors.New("no RDMA device")
	ErrPermission = errors.New("no permission to use the RDMA device")
)

// Access says who may write to registered memory.
type Access uint8

// The kinds of access.
const (
	LocalAccess Access = iota // only our own requests use it
	RemoteWrite               // also every peer in the protection domain
)

// QPConfig sizes a reliable-connected queue pair.
type QPConfig struct {
	SendDepth int
	RecvDepth int
}

// ConnParams are one side's terms for a connection.
type ConnParams struct {
	PrivateData []byte // at most 56 bytes to connect and 196 to accept
	Retry       uint8  // retransmissions; the dialler's value binds both ends
	RNRRetry    uint8  // the peer's retries when we have no receive; 7 is for ever
}

// EventType names a connection manager event, as in enum rdma_cm_event_type.
type EventType uint32

// The events of a connected port space.
const (
	AddrResolved   EventType = 0
	AddrError      EventType = 1
	RouteResolved  EventType = 2
	RouteError     EventType = 3
	ConnectRequest EventType = 4
	ConnectError   EventType = 6
	Unreachable    EventType = 7
	Rejected       EventType = 8
	Established    EventType = 9
	Disconnected   EventType = 10
	DeviceRemoval  EventType = 11
	AddrChange     EventType = 14
	TimewaitExit   EventType = 15
)

// AsyncType names an event of a device, as in enum ibv_event_type.
type AsyncType uint32

// The events that callers tell apart. Others are possible.
const (
	CQError         AsyncType = 0
	QPFatal         AsyncType = 1
	QPRequestError  AsyncType = 2
	QPAccessError   AsyncType = 3
	CommEstablished AsyncType = 4
	DeviceFatal     AsyncType = 8
	PortActive      AsyncType = 9
	PortError       AsyncType = 10
)

// An AsyncEvent is something that happened on a device outside any request.
type AsyncEvent struct {
	Type AsyncType
	// Tag is that of the completion queue concerned, or of the one that the
	// queue pair concerned reports to. It is 0 for ports and the device.
	Tag uint64
}
