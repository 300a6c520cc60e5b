// Package faults has only tests. They put package sdp, on Linux, through dying
// and frozen peers, exhausted resources, vanishing devices and large numbers of
// connections, with real second processes. They also hold it to doing no harm: to
// the scheduler, to memory, in a sandbox, and towards a released peer.
//
// They always run on shared memory, on TCP where that is the oracle, and on RDMA
// when SDP_TEST_ADDR is set. From the module's root, -v shows what they measure:
//
//	go test -v ./conformance/faults
//	go test -v -exec "$PWD/conformance/guest/run" ./conformance/faults
//
// SDP_TEST_LONG=1 selects the long forms of the few tests that have one.
package faults
