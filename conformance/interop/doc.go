// Package interop tests package sdp against unmodified C programs that use rsockets:
// rstream, and curl and wget under librspreload.so. It boots two guests, so it
// runs only when asked:
//
//	SDP_TEST_PAIR=1 go test -v ./conformance/interop
package interop
