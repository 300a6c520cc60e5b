// The library functions, found at run time, and for each a wrapper of the same name,
// because Go cannot call through a C function pointer. Library objects travel as
// integers. Wrappers that return int give 0 or an errno; constructors give 0 and set errno.
#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include "abi.h"

typedef uintptr_t obj;

// Each row has a function's symbol version, its result type, what its wrapper does
// with the result, its name, its parameters and their names again as arguments.
// The version matters: many verbs have an IBVERBS_1.0 twin with other layouts.
#define VERBS(X) \
	X("IBVERBS_1.1", obj *, KEEP, ibv_get_device_list, (int *n), (n)) \
	X("IBVERBS_1.1", void, KEEP, ibv_free_device_list, (obj *list), (list)) \
	X("IBVERBS_1.1", obj, KEEP, ibv_open_device, (obj device), (device)) \
	X("IBVERBS_1.1", int, code, ibv_close_device, (obj context), (context)) \
	X("IBVERBS_1.1", int, code, ibv_query_device, (obj context, struct sdp_ibv_device_attr *a), (context, a)) \
	X("IBVERBS_1.1", int, code, ibv_query_port, (obj context, uint8_t port, struct sdp_ibv_port_attr *a), (context, port, a)) \
	X("IBVERBS_1.1", int, code, ibv_get_async_event, (obj context, struct sdp_ibv_async_event *e), (context, e)) \
	X("IBVERBS_1.1", void, KEEP, ibv_ack_async_event, (struct sdp_ibv_async_event *e), (e)) \
	X("IBVERBS_1.1", obj, KEEP, ibv_alloc_pd, (obj context), (context)) \
	X("IBVERBS_1.1", int, code, ibv_dealloc_pd, (obj pd), (pd)) \
	X("IBVERBS_1.1", struct sdp_ibv_mr *, KEEP, ibv_reg_mr, (obj pd, uintptr_t addr, size_t n, int access), (pd, addr, n, access)) \
	X("IBVERBS_1.1", int, code, ibv_dereg_mr, (obj mr), (mr)) \
	X("IBVERBS_1.0", struct sdp_ibv_comp_channel *, KEEP, ibv_create_comp_channel, (obj context), (context)) \
	X("IBVERBS_1.0", int, code, ibv_destroy_comp_channel, (obj channel), (channel)) \
	X("IBVERBS_1.1", obj, KEEP, ibv_create_cq, (obj context, int size, uintptr_t tag, obj channel, int vector), (context, size, tag, channel, vector)) \
	X("IBVERBS_1.1", int, code, ibv_destroy_cq, (obj cq), (cq)) \
	X("IBVERBS_1.1", int, code, ibv_get_cq_event, (obj channel, obj *cq, uintptr_t *tag), (channel, cq, tag)) \
	X("IBVERBS_1.1", void, KEEP, ibv_ack_cq_events, (obj cq, unsigned n), (cq, n)) \
	X("IBVERBS_1.1", obj, KEEP, ibv_create_qp, (obj pd, struct sdp_ibv_qp_init_attr *a), (pd, a)) \
	X("IBVERBS_1.1", int, code, ibv_destroy_qp, (obj qp), (qp))

#define CM(X) \
	X("RDMACM_1.0", struct sdp_rdma_event_channel *, KEEP, rdma_create_event_channel, (void), ()) \
	X("RDMACM_1.0", void, KEEP, rdma_destroy_event_channel, (obj channel), (channel)) \
	X("RDMACM_1.0", int, code, rdma_get_cm_event, (obj channel, struct sdp_rdma_cm_event **e), (channel, e)) \
	X("RDMACM_1.0", int, code, rdma_ack_cm_event, (obj e), (e)) \
	X("RDMACM_1.0", int, code, rdma_create_id, (obj channel, obj *id, void *context, int space), (channel, id, context, space)) \
	X("RDMACM_1.0", int, code, rdma_destroy_id, (obj id), (id)) \
	X("RDMACM_1.0", int, code, rdma_migrate_id, (obj id, obj channel), (id, channel)) \
	X("RDMACM_1.0", int, code, rdma_set_option, (obj id, int level, int name, void *value, size_t n), (id, level, name, value, n)) \
	X("RDMACM_1.0", int, code, rdma_bind_addr, (obj id, void *addr), (id, addr)) \
	X("RDMACM_1.0", int, code, rdma_listen, (obj id, int backlog), (id, backlog)) \
	X("RDMACM_1.0", int, code, rdma_resolve_addr, (obj id, void *src, void *dst, int ms), (id, src, dst, ms)) \
	X("RDMACM_1.0", int, code, rdma_resolve_route, (obj id, int ms), (id, ms)) \
	X("RDMACM_1.0", int, code, rdma_create_qp, (obj id, obj pd, struct sdp_ibv_qp_init_attr *a), (id, pd, a)) \
	X("RDMACM_1.0", int, code, rdma_connect, (obj id, struct sdp_rdma_conn_param *p), (id, p)) \
	X("RDMACM_1.0", int, code, rdma_accept, (obj id, struct sdp_rdma_conn_param *p), (id, p)) \
	X("RDMACM_1.0", int, code, rdma_reject, (obj id, const void *data, uint8_t n), (id, data, n)) \
	X("RDMACM_1.0", int, code, rdma_notify, (obj id, int event), (id, event)) \
	X("RDMACM_1.0", int, code, rdma_disconnect, (obj id), (id))

#define DECLARE(version, result, convert, name, params, args) result (*name) params;
static struct {
	VERBS(DECLARE)
	CM(DECLARE)
} lib;

static inline void *find(void *so, const char *name, const char *version) {
	void *symbol = NULL;
#ifdef __GLIBC__
	symbol = dlvsym(so, name, version);
#endif
	return symbol ? symbol : dlsym(so, name);
}

// load never closes a library: providers register themselves for good.
static inline int load(char *why, size_t size) {
	void *so;
#define OPEN(file) if (!(so = dlopen(file, RTLD_NOW))) goto fail;
#define FIND(version, result, convert, name, ...) if (!(lib.name = find(so, #name, version))) goto fail;
	OPEN("libibverbs.so.1") VERBS(FIND)
	OPEN("librdmacm.so.1") CM(FIND)
	return 1;
fail:
	snprintf(why, size, "%s", dlerror());
	return 0;
}

// Connection manager calls give -1 and set errno. Verbs give an errno of either
// sign, or sometimes do the same.
static inline int code(int rc) { return rc != -1 ? abs(rc) : errno ? errno : EIO; }

#define KEEP(result) result
#define WRAP(version, result, convert, name, params, args) static inline result name params { return convert(lib.name args); }
VERBS(WRAP)
CM(WRAP)

static inline struct sdp_ibv_device *as_device(obj device) { return (void *)device; }
static inline struct sdp_ibv_context *as_context(obj context) { return (void *)context; }
static inline struct sdp_rdma_cm_id *as_id(obj id) { return (void *)id; }

// create_qp makes the queue pair of an id or, with none, a free-standing one.
static inline obj create_qp(obj id, obj pd, struct sdp_ibv_qp_init_attr *a) {
	if (!id)
		return ibv_create_qp(pd, a);
	return rdma_create_qp(id, pd, a) ? 0 : as_id(id)->qp;
}

// get_cq_events returns a count, or a negated errno if there was nothing. Each
// event costs a read, which must be the library's because it runs a provider's
// hook. Acknowledging at once means that destroying a queue never waits for Go.
static inline long get_cq_events(obj channel, uint64_t *tags, long room) {
	long n = 0;
	while (n < room) {
		obj cq;
		uintptr_t tag;
		errno = 0;
		if (lib.ibv_get_cq_event(channel, &cq, &tag))
			return n > 0 ? n : -code(-1);
		lib.ibv_ack_cq_events(cq, 1);
		tags[n++] = tag;
	}
	return n;
}

static inline int get_async_event(obj context, uint32_t *type, uint64_t *tag) {
	struct sdp_ibv_async_event e;
	errno = 0;
	if (lib.ibv_get_async_event(context, &e))
		return code(-1);
	*type = e.event_type;
	if (*type == SDP_IBV_EVENT_CQ_ERR)
		*tag = ((struct sdp_ibv_cq *)e.element)->cq_context;
	else if ((*type >= SDP_IBV_EVENT_QP_FATAL && *type <= SDP_IBV_EVENT_PATH_MIG_ERR) || *type == SDP_IBV_EVENT_QP_LAST_WQE_REACHED)
		*tag = ((struct sdp_ibv_qp *)e.element)->qp_context;
	lib.ibv_ack_async_event(&e);
	return 0;
}

static inline int handshake(obj id, _Bool accept, struct sdp_rdma_conn_param p, void *data) {
	p.private_data = data;
	if (accept)
		return rdma_accept(id, &p);
	// Software iWARP makes a TCP connection inside this call. A signal, such as the runtime's for
	// preemption, would restart it, and the second try would find its addresses taken by the first.
	sigset_t all, before;
	sigfillset(&all);
	pthread_sigmask(SIG_BLOCK, &all, &before);
	int result = rdma_connect(id, &p);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	return result;
}
