// Package twohosts tests package sdp between two hosts: real programs' traffic,
// the choice of transport, NAT and firewalls, and faults of the link, the peer and
// its device. Where TCP defines what is right, package net goes through the same
// steps as a control. It exports nothing.
//
// The tests boot two Soft-RoCE guests with conformance/guest/run, and need tshark
// and curl besides. They run on Linux, and only when asked:
//
//	SDP_TEST_PAIR=1 go test -v -timeout 30m ./conformance/twohosts
//
// With GUEST_DEVICE=siw, "-run IWARP" runs those that apply to software iWARP.
//
// The tests themselves stay outside the guests. Agents run inside, and take their
// commands through a shared folder, which still works when the link between the
// guests is cut.
package twohosts
