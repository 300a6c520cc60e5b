// Package sdp runs unmodified network code over RDMA and shared memory.
//
// Swap net.Listen for [Listen] and net.Dial for [Dial]:
//
//	ln, err := sdp.Listen("tcp", ":8080")
//	tr := &http.Transport{DialContext: sdp.DialContext}
//
// A listener serves every transport on one port, and a dialler takes the fastest
// that both ends have: shared memory on one host, RDMA between hosts, the
// rsockets protocol towards a C program, and plain TCP with anything else.
// [TransportOf] tells which a connection got, and [ReadStats] why some fell back.
//
// A dial checks with a TCP connection that it has found the program that net.Dial
// would. An RDMA connection keeps that one, and carries on over it while RDMA is down.
//
// Connections behave as TCP's do, and addresses and errors have package net's
// types. The networks "tcp", "tcp4" and "tcp6" are accelerated. Any other goes to
// package net unchanged.
//
// # Environment
//
// A field set in code wins over these. A bad value makes Listen and Dial fail.
//
//	SDP_TRANSPORTS        those allowed, of shm, rdma, rsocket and tcp
//	SDP_RULES             those allowed by address, such as "dial 10.1.0.0/16 rdma; any *:22 tcp", or @FILE
//	SDP_DEVICE            the RDMA devices allowed, by name
//	SDP_VERIFY            whether TCP must be shown to lead to the same listener: auto, require or off
//	SDP_STALL             longest pause before a connection leaves RDMA for TCP, such as 500ms
//	SDP_DIAL_WAIT         how long a dial waits for RDMA before it settles for TCP, such as 30s
//	SDP_MAX_PINNED        budget for registered memory, such as 64MiB
//	SDP_WORKERS           completion workers for each device
//	SDP_SPIN              longest busy wait, such as 50us; 0 never spins
//	SDP_TOS               RoCE traffic class
//	SDP_RELAXED_ORDERING  on or off: whether a card may reorder its PCIe writes
//	SDP_INSPECT           off hides the process from sdpctl conns
//	SDP_LOG               level of logging to standard error: debug, info, warn or error
package sdp
