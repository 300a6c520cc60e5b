// Package clusters tests unedited NATS and etcd, as "sdpctl go build" builds them. Each
// forms a cluster of three members on two Soft-RoCE guests, and takes writes while
// members are killed and RDMA is cut. It exports nothing.
//
// The tests run on Linux, and only when asked:
//
//	SDP_TEST_PAIR=1 go -C conformance/clusters test -v -timeout 30m
//
// The script "build" makes the programs, for these tests and for the benchmark.
package clusters
