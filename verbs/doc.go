// Package verbs is a small Go API over libibverbs and librdmacm, for
// reliable-connected queue pairs.
//
// The libraries are loaded on first use, so building needs no RDMA header and a
// program starts where they are absent. Without cgo, or off Linux, the package
// compiles and gives [ErrNotBuilt].
//
// [Devices] describes the host. [Open] makes a [Manager], whose ids listen and
// connect. The route chooses an id's [Device], on which protection domains,
// memory regions and queues are made. Close them in this order: [QP], then [CQ]
// and [MR], then [Channel], [PD] and [Watcher], then [ID], then the Manager.
// Nothing is closed by the garbage collector.
//
// Methods are safe for concurrent use and give [os.ErrClosed] after Close, except
// that the owner of a QP or CQ serialises the calls on it. The Next methods park
// in Go's poller and hold no thread. Child processes inherit no descriptor.
//
// After [EventDeviceRemoval], close everything on that device. The package then
// closes the device, so that the kernel can finish the removal. The Manager and wildcard
// listeners stay good, and serve the device if it comes back.
//
// Once a process has changed its own user or groups, the kernel refuses its RDMA
// calls from all threads but one, so start the program as the user that it is to
// run as. [Open] and [Devices] give [ErrPermission] if the user or group id is not
// the one at exec. Other such changes show only as EACCES from later calls.
//
// The package has run on Soft-RoCE and software iWARP, never on RDMA hardware.
package verbs
