// Package testkit holds what the project's tests share: the bytes that they
// send, the way that they wait, and the cgroups that they confine processes in.
// Package agent, below it, is the second process that a test gives commands to.
//
// The tests of package sdp import testkit, and so does the public package
// conformance. It therefore imports neither sdp nor a test library.
package testkit
