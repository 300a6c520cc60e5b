// Package faults has only tests. They put package sdp, on Linux, through dying
// and frozen peers, exhausted resources, vanishing devices and large numbers of
// connections, with real second processes. They also check that it does not hold
// up the scheduler or waste memory, and that it works in a sandbox and with a
// released peer.
//
// They always run on shared memory, on TCP where that shows the right behaviour,
// and on RDMA when SDP_TEST_ADDR is set. From the module's root, -v shows what
// they measure:
//
//	go test -v ./conformance/faults
//	go test -v -exec "$PWD/conformance/guest/run" ./conformance/faults
//
// SDP_TEST_LONG=1 selects the long forms of the tests that have one.
package faults
