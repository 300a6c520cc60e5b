// Package bufpool hands out buffers of registered memory under a budget.
//
// An RDMA device reads and writes only memory that has been registered with it.
// Registering is slow and pins pages, which count against RLIMIT_MEMLOCK. So a
// [Pool] registers slabs as it needs them and cuts each into buffers of one
// size, a [Region] is memory with a registration of its own, and a [Budget]
// bounds what they pin together.
//
// The caller supplies the [RegisterFunc], so the package needs no RDMA library.
// On Linux the memory is mapped outside the Go heap and children of fork do not
// inherit it; touching it after it has been freed faults. Elsewhere it is
// page-aligned memory on the Go heap.
//
// Every method is safe for concurrent use.
package bufpool
