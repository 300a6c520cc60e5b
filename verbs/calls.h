// The library functions, found at run time, and a wrapper for each, because Go
// cannot call through a C function pointer. Library objects travel as integers.
// Wrappers that return int give 0 or an errno; constructors give 0 and set errno.
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "abi.h"

typedef uintptr_t obj;

// The version matters: many verbs have an IBVERBS_1.0 twin with other layouts.
#define VERBS(X) \
	X("IBVERBS_1.1", obj *, ibv_get_device_list, int *) \
	X("IBVERBS_1.1", void, ibv_free_device_list, obj *) \
	X("IBVERBS_1.1", obj, ibv_open_device, obj) \
	X("IBVERBS_1.1", int, ibv_close_device, obj) \
	X("IBVERBS_1.1", int, ibv_query_device, obj, struct sdp_ibv_device_attr *) \
	X("IBVERBS_1.1", int, ibv_query_port, obj, uint8_t, struct sdp_ibv_port_attr *) \
	X("IBVERBS_1.1", int, ibv_get_async_event, obj, struct sdp_ibv_async_event *) \
	X("IBVERBS_1.1", void, ibv_ack_async_event, struct sdp_ibv_async_event *) \
	X("IBVERBS_1.1", obj, ibv_alloc_pd, obj) \
	X("IBVERBS_1.1", int, ibv_dealloc_pd, obj) \
	X("IBVERBS_1.1", struct sdp_ibv_mr *, ibv_reg_mr, obj, uintptr_t, size_t, int) \
	X("IBVERBS_1.1", int, ibv_dereg_mr, obj) \
	X("IBVERBS_1.0", struct sdp_ibv_comp_channel *, ibv_create_comp_channel, obj) \
	X("IBVERBS_1.0", int, ibv_destroy_comp_channel, obj) \
	X("IBVERBS_1.1", obj, ibv_create_cq, obj, int, uintptr_t, obj, int) \
	X("IBVERBS_1.1", int, ibv_destroy_cq, obj) \
	X("IBVERBS_1.1", int, ibv_get_cq_event, obj, obj *, uintptr_t *) \
	X("IBVERBS_1.1", void, ibv_ack_cq_events, obj, unsigned) \
	X("IBVERBS_1.1", obj, ibv_create_qp, obj, struct sdp_ibv_qp_init_attr *) \
	X("IBVERBS_1.1", int, ibv_destroy_qp, obj)

#define CM(X) \
	X("RDMACM_1.0", struct sdp_rdma_event_channel *, rdma_create_event_channel, void) \
	X("RDMACM_1.0", void, rdma_destroy_event_channel, obj) \
	X("RDMACM_1.0", int, rdma_get_cm_event, obj, struct sdp_rdma_cm_event **) \
	X("RDMACM_1.0", int, rdma_ack_cm_event, obj) \
	X("RDMACM_1.0", int, rdma_create_id, obj, obj *, void *, int) \
	X("RDMACM_1.0", int, rdma_destroy_id, obj) \
	X("RDMACM_1.0", int, rdma_set_option, obj, int, int, void *, size_t) \
	X("RDMACM_1.0", int, rdma_bind_addr, obj, void *) \
	X("RDMACM_1.0", int, rdma_listen, obj, int) \
	X("RDMACM_1.0", int, rdma_resolve_addr, obj, void *, void *, int) \
	X("RDMACM_1.0", int, rdma_resolve_route, obj, int) \
	X("RDMACM_1.0", int, rdma_create_qp, obj, obj, struct sdp_ibv_qp_init_attr *) \
	X("RDMACM_1.0", int, rdma_connect, obj, struct sdp_rdma_conn_param *) \
	X("RDMACM_1.0", int, rdma_accept, obj, struct sdp_rdma_conn_param *) \
	X("RDMACM_1.0", int, rdma_reject, obj, const void *, uint8_t) \
	X("RDMACM_1.0", int, rdma_notify, obj, int) \
	X("RDMACM_1.0", int, rdma_disconnect, obj)

#define DECLARE(version, result, name, ...) result (*name)(__VA_ARGS__);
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
#define FIND(version, result, name, ...) if (!(lib.name = find(so, #name, version))) goto fail;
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

static inline obj *get_devices(int *n) { return lib.ibv_get_device_list(n); }
static inline void free_devices(obj *list) { lib.ibv_free_device_list(list); }
static inline struct sdp_ibv_device *as_device(obj device) { return (void *)device; }
static inline struct sdp_ibv_context *as_context(obj context) { return (void *)context; }
static inline obj open_device(obj device) { return lib.ibv_open_device(device); }
static inline int close_device(obj context) { return code(lib.ibv_close_device(context)); }
static inline int query_device(obj context, struct sdp_ibv_device_attr *a) { return code(lib.ibv_query_device(context, a)); }
static inline int query_port(obj context, uint8_t port, struct sdp_ibv_port_attr *a) { return code(lib.ibv_query_port(context, port, a)); }
static inline obj alloc_pd(obj context) { return lib.ibv_alloc_pd(context); }
static inline int dealloc_pd(obj pd) { return code(lib.ibv_dealloc_pd(pd)); }
static inline struct sdp_ibv_mr *reg_mr(obj pd, uintptr_t addr, size_t n, int access) { return lib.ibv_reg_mr(pd, addr, n, access); }
static inline int dereg_mr(obj mr) { return code(lib.ibv_dereg_mr(mr)); }
static inline struct sdp_ibv_comp_channel *create_channel(obj context) { return lib.ibv_create_comp_channel(context); }
static inline int destroy_channel(obj channel) { return code(lib.ibv_destroy_comp_channel(channel)); }
static inline obj create_cq(obj context, int size, uintptr_t tag, obj channel, int vector) { return lib.ibv_create_cq(context, size, tag, channel, vector); }
static inline int destroy_cq(obj cq) { return code(lib.ibv_destroy_cq(cq)); }
static inline int destroy_qp(obj qp) { return code(lib.ibv_destroy_qp(qp)); }

// create_qp makes the queue pair of an id or, with none, a free-standing one.
static inline obj create_qp(obj id, obj pd, struct sdp_ibv_qp_init_attr *a) {
	if (!id)
		return lib.ibv_create_qp(pd, a);
	return lib.rdma_create_qp(id, pd, a) ? 0 : ((struct sdp_rdma_cm_id *)id)->qp;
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

static inline struct sdp_rdma_cm_id *as_id(obj id) { return (void *)id; }
static inline struct sdp_rdma_event_channel *create_manager(void) { return lib.rdma_create_event_channel(); }
static inline void destroy_manager(obj manager) { lib.rdma_destroy_event_channel(manager); }
static inline void ack_cm_event(obj event) { lib.rdma_ack_cm_event(event); }
static inline int create_id(obj manager, obj *id) { return code(lib.rdma_create_id(manager, id, NULL, SDP_RDMA_PS_TCP)); }
static inline int destroy_id(obj id) { return code(lib.rdma_destroy_id(id)); }
static inline int set_option(obj id, int name, void *value, size_t n) { return code(lib.rdma_set_option(id, SDP_RDMA_OPTION_ID, name, value, n)); }
static inline int bind_addr(obj id, void *addr) { return code(lib.rdma_bind_addr(id, addr)); }
static inline int listen_on(obj id, int backlog) { return code(lib.rdma_listen(id, backlog)); }
static inline int resolve_addr(obj id, void *src, void *dst, int ms) { return code(lib.rdma_resolve_addr(id, src, dst, ms)); }
static inline int resolve_route(obj id, int ms) { return code(lib.rdma_resolve_route(id, ms)); }
static inline int reject(obj id, void *data, uint8_t n) { return code(lib.rdma_reject(id, data, n)); }
static inline int notify(obj id) { return code(lib.rdma_notify(id, SDP_IBV_EVENT_COMM_EST)); }
static inline int disconnect(obj id) { return code(lib.rdma_disconnect(id)); }

static inline struct sdp_rdma_cm_event *get_cm_event(obj manager) {
	struct sdp_rdma_cm_event *event;
	return lib.rdma_get_cm_event(manager, &event) ? NULL : event;
}

static inline int handshake(obj id, _Bool accept, struct sdp_rdma_conn_param p, void *data) {
	p.private_data = data;
	return code((accept ? lib.rdma_accept : lib.rdma_connect)(id, &p));
}
