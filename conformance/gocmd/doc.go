// Package gocmd tests that "sdpctl go" behaves as the go command does, and that what it
// builds uses the library's transports. The tests build a lot, so they need SDP_TEST_BUILDS=1:
//
//	SDP_TEST_BUILDS=1 go test ./conformance/gocmd
//
// Only the long form uses the network, to download each Go release.
package gocmd
