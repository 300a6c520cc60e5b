// Package programs tests unmodified network programs over package sdp: HTTP/1.1,
// HTTP/2 over TLS, a reverse proxy, gRPC, SSH, WebSockets, and the pools of go-redis and
// the MySQL driver. It is a module of its own so that the library does not
// depend on them.
//
// Every test runs on TCP, and on Linux on shared memory. With SDP_TEST_ADDR set
// to this host's address on an RDMA interface, it also runs on both RDMA
// transports.
package programs
