// Package stdlib runs Go's own tests of the packages that use TCP, built by sdpctl go, in a network
// namespace that has loopback alone. It has only tests, which run if SDP_TEST_STDLIB is set.
package stdlib
