//go:build linux && cgo

//nolint:gocritic // it sees the pointer checks that cgo generates
package verbs

/*
#cgo CFLAGS: -D_GNU_SOURCE
#cgo LDFLAGS: -ldl
#cgo noescape get_cq_events
#cgo nocallback get_cq_events
#include "calls.h"
*/
import "C"

import (
	"errors"
	"net/netip"
	"syscall"
	"unsafe"
)

const built = true

func check(code C.int) error {
	if code == 0 {
		return nil
	}
	return syscall.Errno(code)
}

// made converts the result of a C constructor. errno means something only if the
// constructor failed.
func made(object C.obj, errno error) (handle, error) {
	switch {
	case object != 0:
		return handle(object), nil
	case errno == nil:
		return 0, errNoReason
	}
	return 0, errno
}

func address[T any](object *T) C.obj { return C.obj(uintptr(unsafe.Pointer(object))) }

// bytesOf returns a pointer to the first byte of b, or NULL if b is nil.
func bytesOf(b []byte) unsafe.Pointer { return unsafe.Pointer(unsafe.SliceData(b)) }

func sysLoad() error {
	var why [512]C.char
	if C.load(&why[0], C.size_t(len(why))) == 0 {
		return errors.New(C.GoString(&why[0]))
	}
	return nil
}

// sysDevices lists by name the devices that have a provider library. The handles
// are valid until free is called.
func sysDevices() (devices map[string]handle, free func(), err error) {
	var n C.int
	list, errno := C.ibv_get_device_list(&n)
	if _, err := made(address(list), errno); err != nil {
		return nil, nil, err
	}
	devices = make(map[string]handle)
	for _, device := range unsafe.Slice(list, n) {
		devices[C.GoString(&C.as_device(device).name[0])] = handle(device)
	}
	return devices, func() { C.ibv_free_device_list(list) }, nil
}

func sysOpenDevice(device handle) (handle, error) {
	context, errno := C.ibv_open_device(C.obj(device))
	return made(context, errno)
}

func sysCloseDevice(context handle) error { return check(C.ibv_close_device(C.obj(context))) }

func sysContext(context handle) contextInfo {
	c := C.as_context(C.obj(context))
	return contextInfo{
		name:    C.GoString(&c.device.name[0]),
		sysPath: C.GoString(&c.device.dev_path[0]),
		iwarp:   c.device.transport_type == C.SDP_IBV_TRANSPORT_IWARP,
		vectors: max(1, int(c.num_comp_vectors)),
		cmdFD:   int(c.cmd_fd),
		asyncFD: int(c.async_fd),
	}
}

func sysQueryDevice(context handle) (deviceAttr, error) {
	var a C.struct_sdp_ibv_device_attr
	err := check(C.ibv_query_device(C.obj(context), &a))
	return deviceAttr{
		vendor: uint32(a.vendor_id),
		reads:  readDepths{int(a.max_qp_init_rd_atom), int(a.max_qp_rd_atom)},
		limits: Limits{
			QPs: int(a.max_qp), QPDepth: int(a.max_qp_wr),
			CQs: int(a.max_cq), CQSize: int(a.max_cqe),
			MRs: int(a.max_mr), MRSize: uint64(a.max_mr_size),
		},
	}, err
}

func sysPortMTU(context handle, port int) (int, error) {
	var a C.struct_sdp_ibv_port_attr
	err := check(C.ibv_query_port(C.obj(context), C.uint8_t(port), &a))
	return mtuBytes(int(a.active_mtu)), err
}

func sysAllocPD(context handle) (handle, error) {
	pd, errno := C.ibv_alloc_pd(C.obj(context))
	return made(pd, errno)
}

func sysDeallocPD(pd handle) error { return check(C.ibv_dealloc_pd(C.obj(pd))) }

func sysRegister(pd handle, mr *MR, access Access) (handle, error) {
	flags := C.int(C.SDP_IBV_ACCESS_LOCAL_WRITE)
	switch access {
	case AccessLocal:
	case AccessRemoteWrite:
		flags |= C.SDP_IBV_ACCESS_REMOTE_WRITE
	case AccessLocalRelaxed:
		flags |= C.SDP_IBV_ACCESS_RELAXED_ORDERING
	}
	addr := address(&mr.mem[0])
	region, errno := C.ibv_reg_mr(C.obj(pd), addr, C.size_t(len(mr.mem)), flags)
	if region != nil {
		mr.addr, mr.lkey, mr.rkey = uint64(addr), uint32(region.lkey), uint32(region.rkey)
	}
	return made(address(region), errno)
}

func sysDeregister(mr handle) error { return check(C.ibv_dereg_mr(C.obj(mr))) }

func sysCreateChannel(context handle) (channel handle, fd int, err error) {
	c, errno := C.ibv_create_comp_channel(C.obj(context))
	if channel, err = made(address(c), errno); err != nil {
		return 0, 0, err
	}
	return channel, int(c.fd), nil
}

func sysDestroyChannel(channel handle) error {
	return check(C.ibv_destroy_comp_channel(C.obj(channel)))
}

func sysCQEvents(channel handle, tags []uint64) (int, error) {
	n := C.get_cq_events(C.obj(channel), (*C.uint64_t)(&tags[0]), C.long(len(tags)))
	if n < 0 {
		return 0, syscall.Errno(-n)
	}
	return int(n), nil
}

func sysAsyncEvent(context handle) (AsyncEvent, error) {
	var kind C.uint32_t
	var tag C.uint64_t
	err := check(C.get_async_event(C.obj(context), &kind, &tag))
	return AsyncEvent{Type: AsyncType(kind), Tag: uint64(tag)}, err
}

func sysCreateCQ(context, channel handle, size, vector int, tag uint64) (handle, error) {
	cq, errno := C.ibv_create_cq(C.obj(context), C.int(size), C.uintptr_t(tag), C.obj(channel), C.int(vector))
	return made(cq, errno)
}

func sysDestroyCQ(cq handle) error { return check(C.ibv_destroy_cq(C.obj(cq))) }

// sysCreateQP also returns the inline size granted. The id may be 0.
func sysCreateQP(id, pd, cq handle, tag uint64, config QPConfig, inline int) (handle, int, error) {
	a := C.struct_sdp_ibv_qp_init_attr{
		qp_context: C.uintptr_t(tag), qp_type: C.SDP_IBV_QPT_RC,
		send_cq: C.uintptr_t(cq), max_send_wr: C.uint32_t(config.SendDepth), max_send_sge: 1,
		recv_cq: C.uintptr_t(cq), max_recv_wr: C.uint32_t(config.RecvDepth), max_recv_sge: 1,
		max_inline_data: C.uint32_t(inline),
	}
	object, errno := C.create_qp(C.obj(id), C.obj(pd), &a)
	qp, err := made(object, errno)
	return qp, int(a.max_inline_data), err
}

// sysClearQP keeps the id's events from acting on its queue pair.
func sysClearQP(id handle) { C.as_id(C.obj(id)).qp = 0 }

func sysDestroyQP(qp handle) error { return check(C.ibv_destroy_qp(C.obj(qp))) }

func sysCreateManager() (manager handle, fd int, err error) {
	c, errno := C.rdma_create_event_channel()
	if manager, err = made(address(c), errno); err != nil {
		return 0, 0, err
	}
	return manager, int(c.fd), nil
}

func sysDestroyManager(manager handle) { C.rdma_destroy_event_channel(C.obj(manager)) }

func sysCMEvent(manager handle) (cmEvent, error) {
	var e *C.struct_sdp_rdma_cm_event
	code, errno := C.rdma_get_cm_event(C.obj(manager), &e)
	if code != 0 {
		return cmEvent{}, check(code)
	}
	copied := cmEvent{
		event: handle(address(e)), id: handle(e.id), listener: handle(e.listen_id),
		kind: EventType(e.event), status: int(e.status),
		reads: readDepths{int(e.conn.initiator_depth), int(e.conn.responder_resources)},
	}
	// When the library's own part of an event fails, it leaves a bare -1.
	if cause := syscall.Errno(0); copied.status == -1 && errors.As(errno, &cause) {
		copied.status = -int(cause)
	}
	if e.conn.private_data != nil {
		copied.privateData = C.GoBytes(e.conn.private_data, C.int(e.conn.private_data_len))
	}
	return copied, nil
}

func sysAckCMEvent(event handle) { C.rdma_ack_cm_event(C.obj(event)) }

func sysCreateID(manager handle) (handle, error) {
	var id C.obj
	err := check(C.rdma_create_id(C.obj(manager), &id, nil, C.SDP_RDMA_PS_TCP))
	return handle(id), err
}

func sysDestroyID(id handle) error { return check(C.rdma_destroy_id(C.obj(id))) }

func sysMigrateID(id, manager handle) error {
	return check(C.rdma_migrate_id(C.obj(id), C.obj(manager)))
}

func sysID(id handle) idInfo {
	c := C.as_id(C.obj(id))
	return idInfo{
		context: handle(c.verbs),
		port:    int(c.port_num),
		local:   decodeSockaddr(C.GoBytes(unsafe.Pointer(&c.route.src), sockaddrSize)),
		remote:  decodeSockaddr(C.GoBytes(unsafe.Pointer(&c.route.dst), sockaddrSize)),
		path:    firstPath(&c.route),
	}
}

// A pathRecord is librdmacm's description of a path. It holds no pointer.
type pathRecord C.struct_sdp_ibv_sa_path_rec

func firstPath(route *C.struct_sdp_rdma_route) pathRecord {
	if route.num_paths == 0 {
		return pathRecord{}
	}
	return pathRecord(*route.path_rec)
}

func sysPathMTU(path pathRecord) int { return mtuBytes(int(path.mtu)) }

// sysSetPath gives the id a path with that MTU code. The kernel takes the record in
// InfiniBand's packed form, where a selector is in the top two bits of its value's byte.
func sysSetPath(id handle, p pathRecord, mtu uint8) error {
	data := C.struct_sdp_ibv_path_data{
		flags: C.SDP_IBV_PATH_FLAG_GMP | C.SDP_IBV_PATH_FLAG_PRIMARY | C.SDP_IBV_PATH_FLAG_BIDIRECTIONAL,
		dgid:  p.dgid, sgid: p.sgid, dlid: p.dlid, slid: p.slid, pkey: p.pkey, tclass: p.traffic_class,

		flowlabel_hoplimit: [4]C.uint8_t{p.flow_label[1], p.flow_label[2], p.flow_label[3], p.hop_limit},
		reversible_numpath: C.uint8_t(p.reversible)<<7 | p.numb_path,
		qosclass_sl:        [2]C.uint8_t{0, p.sl},
		mtu:                p.mtu_selector<<6 | C.uint8_t(mtu),
		rate:               p.rate_selector<<6 | p.rate,
		packetlifetime:     p.packet_life_time_selector<<6 | p.packet_life_time,
	}
	return check(C.rdma_set_option(C.obj(id), C.SDP_RDMA_OPTION_IB, C.SDP_RDMA_OPTION_IB_PATH, unsafe.Pointer(&data), C.sizeof_struct_sdp_ibv_path_data))
}

func sysSetTOS(id handle, tos uint8) error {
	return check(C.rdma_set_option(C.obj(id), C.SDP_RDMA_OPTION_ID, C.SDP_RDMA_OPTION_ID_TOS, unsafe.Pointer(&tos), 1))
}

func sysSetAckTimeout(id handle, exponent uint8) error {
	return check(C.rdma_set_option(C.obj(id), C.SDP_RDMA_OPTION_ID, C.SDP_RDMA_OPTION_ID_ACK_TIMEOUT, unsafe.Pointer(&exponent), 1))
}

func sysBind(id handle, addr netip.AddrPort, v6only bool) error {
	raw, err := encodeSockaddr(addr)
	if err != nil {
		return err
	}
	// If the option were left unset, net.ipv6.bindv6only would decide.
	only := C.int(0)
	if v6only || addr.Addr().Unmap().Is4() {
		only = 1
	}
	if err := check(C.rdma_set_option(C.obj(id), C.SDP_RDMA_OPTION_ID, C.SDP_RDMA_OPTION_ID_AFONLY, unsafe.Pointer(&only), C.sizeof_int)); err != nil {
		return err
	}
	return check(C.rdma_bind_addr(C.obj(id), bytesOf(raw)))
}

func sysListen(id handle, backlog int) error { return check(C.rdma_listen(C.obj(id), C.int(backlog))) }

func sysResolveAddr(id handle, src, dst netip.AddrPort, ms int) error {
	from, err := encodeSockaddr(src)
	if err != nil {
		return err
	}
	to, err := encodeSockaddr(dst)
	if err != nil {
		return err
	}
	return check(C.rdma_resolve_addr(C.obj(id), bytesOf(from), bytesOf(to), C.int(ms)))
}

func sysResolveRoute(id handle, ms int) error {
	return check(C.rdma_resolve_route(C.obj(id), C.int(ms)))
}

func sysHandshake(id handle, accept bool, params ConnParams, reads readDepths) error {
	// Copy the bytes, because cgo refuses memory whose allocation also holds Go pointers.
	data := append([]byte(nil), params.PrivateData...)
	return check(C.handshake(C.obj(id), C._Bool(accept), C.struct_sdp_rdma_conn_param{
		private_data_len:    C.uint8_t(len(data)),
		initiator_depth:     C.uint8_t(reads.initiator),
		responder_resources: C.uint8_t(reads.responder),
		flow_control:        1,
		retry_count:         C.uint8_t(params.Retry),
		rnr_retry_count:     C.uint8_t(params.RNRRetry),
	}, bytesOf(data)))
}

func sysReject(id handle, privateData []byte) error {
	data := append([]byte(nil), privateData...)
	return check(C.rdma_reject(C.obj(id), bytesOf(data), C.uint8_t(len(data))))
}

func sysNotify(id handle) error { return check(C.rdma_notify(C.obj(id), C.SDP_IBV_EVENT_COMM_EST)) }

func sysDisconnect(id handle) error { return check(C.rdma_disconnect(C.obj(id))) }
