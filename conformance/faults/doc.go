// Package faults has only tests. They put package sdp, on Linux, through dying
// and frozen peers, exhausted resources, vanishing devices and large numbers of
// connections, with real second processes.
//
// They always run on shared memory, on TCP where that is the oracle, and on RDMA
// when SDP_TEST_ADDR is set. From the module's root, -v shows what they measure:
//
//	go test -v ./conformance/faults
//	go test -v -exec "$PWD/conformance/guest/run" ./conformance/faults
package faults
