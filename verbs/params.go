package verbs

import "errors"

// The reasons why a host has no RDMA. Errors wrap these and say how to fix it.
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
	AccessLocal       Access = iota // only our own requests use it
	AccessRemoteWrite               // also every peer in the protection domain
	// AccessLocalRelaxed is AccessLocal with PCIe's relaxed ordering, on a device that has it. The bytes
	// of a message may land in any order, but all are there when its completion is.
	AccessLocalRelaxed
)

// QPConfig sizes a reliable-connected queue pair.
type QPConfig struct {
	SendDepth int
	RecvDepth int
}

// ConnParams are one side's parameters for a connection.
type ConnParams struct {
	PrivateData []byte // at most 56 bytes to connect and 196 to accept
	Retry       uint8  // retransmissions; the dialler's value applies to both ends
	RNRRetry    uint8  // the peer's retries when we have no receive; 7 is for ever
}

// EventType names a connection manager event, as in enum rdma_cm_event_type.
type EventType uint32

// The events of a connected port space.
const (
	EventAddrResolved   EventType = 0
	EventAddrError      EventType = 1
	EventRouteResolved  EventType = 2
	EventRouteError     EventType = 3
	EventConnectRequest EventType = 4
	EventConnectError   EventType = 6
	EventUnreachable    EventType = 7
	EventRejected       EventType = 8
	EventEstablished    EventType = 9
	EventDisconnected   EventType = 10
	EventDeviceRemoval  EventType = 11
	EventAddrChange     EventType = 14
	EventTimewaitExit   EventType = 15
)

// AsyncType names an event of a device, as in enum ibv_event_type.
type AsyncType uint32

// The events that callers tell apart. Others are possible.
const (
	AsyncCQError         AsyncType = 0
	AsyncQPFatal         AsyncType = 1
	AsyncQPRequestError  AsyncType = 2
	AsyncQPAccessError   AsyncType = 3
	AsyncCommEstablished AsyncType = 4
	AsyncDeviceFatal     AsyncType = 8
	AsyncPortActive      AsyncType = 9
	AsyncPortError       AsyncType = 10
)

// An AsyncEvent is something that happened on a device outside any request.
type AsyncEvent struct {
	Type AsyncType
	// Tag is that of the completion queue concerned, or of the one that the
	// queue pair concerned reports to. It is 0 for ports and the device.
	Tag uint64
}
