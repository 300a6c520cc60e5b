// Package hooks tests the connections of a program that sdpctl go has built, and the raw
// descriptors of those that are swapped in by hand. It has only tests.
//
// Under plain go test, the tests of package net's types run on TCP, as a control. Under
// "SDP_TEST_HOOKS=1 sdpctl go test" they require shared memory, or RDMA if SDP_TEST_ADDR is set.
package hooks
