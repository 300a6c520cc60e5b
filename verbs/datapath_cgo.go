//go:build linux && cgo

package verbs

/*
#cgo noescape post_send
#cgo nocallback post_send
#cgo noescape post_recv
#cgo nocallback post_recv
#cgo noescape poll_cq
#cgo nocallback poll_cq
#cgo nocallback arm_cq
#cgo noescape poll_or_arm_cq
#cgo nocallback poll_or_arm_cq
#include "datapath.h"
*/
import "C"

import "unsafe"

// C reads the callers' slices in place, through structs in which Data is an
// integer. That needs no pinning: the slice argument keeps every Data alive, the
// heap does not move, a stack cannot move during a call that never calls back,
// and C keeps nothing but the addresses of registered memory.

func sysPostSend(qp handle, requests []SendRequest) error {
	return check(C.post_send(C.uintptr_t(qp), (*C.struct_go_send)(unsafe.Pointer(unsafe.SliceData(requests))), C.size_t(len(requests))))
}

func sysPostRecv(qp handle, requests []RecvRequest) error {
	return check(C.post_recv(C.uintptr_t(qp), (*C.struct_go_recv)(unsafe.Pointer(unsafe.SliceData(requests))), C.size_t(len(requests))))
}

func sysPoll(cq handle, into []Completion) int {
	first := (*C.struct_go_completion)(unsafe.Pointer(unsafe.SliceData(into)))
	return int(C.poll_cq(C.uintptr_t(cq), first, C.long(len(into))))
}

func sysArm(cq handle) error { return check(C.arm_cq(C.uintptr_t(cq))) }

func sysPollOrArm(cq handle, into []Completion, armed *int32) int {
	first := (*C.struct_go_completion)(unsafe.Pointer(unsafe.SliceData(into)))
	return int(C.poll_or_arm_cq(C.uintptr_t(cq), first, C.long(len(into)), (*C.int)(armed)))
}
