// Posting and polling, which the real headers do inline through the context's
// table of operations. Each function takes a whole batch in Go's own layout and
// keeps no pointer into it.
#include <arpa/inet.h>
#include <errno.h>
#include <stdlib.h>

#include "abi.h"

// Go aligns 64-bit integers as it does pointers.
typedef uint64_t go_uint64 __attribute__((aligned(sizeof(void *))));

struct go_send {
	go_uint64 id;
	uintptr_t data, len, cap;
	uint32_t lkey;
	uint8_t op, signal, inlined;
	go_uint64 remote_addr;
	uint32_t rkey, imm;
};

struct go_recv {
	go_uint64 id;
	uintptr_t data, len, cap;
	uint32_t lkey;
};

struct go_completion {
	go_uint64 id;
	uint32_t status, len, imm;
	uint8_t has_imm;
};

enum { CHAIN = 64 }; // requests for each doorbell

typedef int (*post_fn)(void *qp, void *first, void **bad);

static inline int post_send(uintptr_t handle, const struct go_send *r, size_t n) {
	static const int opcodes[] = {SDP_IBV_WR_SEND, SDP_IBV_WR_RDMA_WRITE, SDP_IBV_WR_RDMA_WRITE_WITH_IMM};
	struct sdp_ibv_qp *qp = (void *)handle;
	struct sdp_ibv_send_wr wr[CHAIN];
	struct sdp_ibv_sge sge[CHAIN];
	void *bad;

	while (n > 0) {
		size_t i;
		for (i = 0; i < CHAIN && n > 0; i++, n--, r++) {
			if (r->op >= sizeof opcodes / sizeof *opcodes || r->len > INT32_MAX)
				return EINVAL;
			sge[i] = (struct sdp_ibv_sge){r->data, r->len, r->lkey};
			wr[i] = (struct sdp_ibv_send_wr){
				.wr_id = r->id,
				.next = &wr[i + 1],
				.sg_list = &sge[i],
				.num_sge = r->len > 0, // some NICs read a length of 0 as 2 GiB
				.opcode = opcodes[r->op],
				.send_flags = (r->signal ? SDP_IBV_SEND_SIGNALED : 0) |
					      (r->inlined && r->len > 0 ? SDP_IBV_SEND_INLINE : 0),
				.imm_data = htonl(r->imm),
				.remote_addr = r->remote_addr,
				.rkey = r->rkey,
			};
		}
		wr[i - 1].next = NULL;
		int rc = ((post_fn)qp->context->post_send)(qp, wr, &bad);
		if (rc)
			return abs(rc); // providers disagree on the sign
	}
	return 0;
}

static inline int post_recv(uintptr_t handle, const struct go_recv *r, size_t n) {
	struct sdp_ibv_qp *qp = (void *)handle;
	struct sdp_ibv_recv_wr wr[CHAIN];
	struct sdp_ibv_sge sge[CHAIN];
	void *bad;

	while (n > 0) {
		size_t i;
		for (i = 0; i < CHAIN && n > 0; i++, n--, r++) {
			if (r->len > INT32_MAX)
				return EINVAL;
			sge[i] = (struct sdp_ibv_sge){r->data, r->len, r->lkey};
			wr[i] = (struct sdp_ibv_recv_wr){r->id, &wr[i + 1], &sge[i], r->len > 0};
		}
		wr[i - 1].next = NULL;
		int rc = ((post_fn)qp->context->post_recv)(qp, wr, &bad);
		if (rc)
			return abs(rc);
	}
	return 0;
}

// poll_cq returns a count, or -1 if the queue failed before giving anything.
static inline long poll_cq(uintptr_t handle, struct go_completion *out, long room) {
	struct sdp_ibv_cq *cq = (void *)handle;
	struct sdp_ibv_wc wc[CHAIN];
	long total = 0;

	while (total < room) {
		int want = room - total < CHAIN ? room - total : CHAIN;
		int got = ((int (*)(void *, int, void *))cq->context->poll_cq)(cq, want, wc);
		if (got < 0)
			return total > 0 ? total : -1;
		for (int i = 0; i < got; i++) {
			struct go_completion c = {.id = wc[i].wr_id, .status = wc[i].status};
			if (c.status == 0 && wc[i].opcode & SDP_IBV_WC_RECV) {
				c.len = wc[i].byte_len;
				c.has_imm = (wc[i].wc_flags & SDP_IBV_WC_WITH_IMM) != 0;
				c.imm = c.has_imm ? ntohl(wc[i].imm_data) : 0;
			}
			out[total++] = c;
		}
		if (got < want)
			break;
	}
	return total;
}

static inline int arm_cq(uintptr_t handle) {
	struct sdp_ibv_cq *cq = (void *)handle;
	return abs(((int (*)(void *, int))cq->context->req_notify_cq)(cq, 0));
}

// poll_or_arm_cq is poll_cq, but if the queue is empty it arms it and polls again. It sets armed
// to 1 if it did, and to a negated errno if it could not.
static inline long poll_or_arm_cq(uintptr_t handle, struct go_completion *out, long room, int *armed) {
	long n = poll_cq(handle, out, room);
	if (n != 0)
		return n;
	int rc = arm_cq(handle);
	*armed = rc ? -rc : 1;
	return rc ? 0 : poll_cq(handle, out, room);
}
