// The parts of the libibverbs and librdmacm ABI that we use, so that building
// needs no RDMA header. Each name is the library's with sdp_ or SDP_ in front.
//
// TestABI reads this file, one declaration a line, and checks it against the
// real headers. A field that starts with "skip" only takes up room, "= path"
// gives a field's place in the real struct, "prefix" marks a struct that the
// library allocates and whose tail we leave out, and "grows" one that has room
// for later versions.
#ifndef SDP_ABI_H
#define SDP_ABI_H

#include <stddef.h>
#include <stdint.h>
#include <sys/socket.h>

enum {
	SDP_IBV_TRANSPORT_IWARP = 1,
	SDP_IBV_ACCESS_LOCAL_WRITE = 1,
	SDP_IBV_ACCESS_REMOTE_WRITE = 2,
	SDP_IBV_ACCESS_RELAXED_ORDERING = 1048576,
	SDP_IBV_QPT_RC = 2,
	SDP_IBV_WR_RDMA_WRITE = 0,
	SDP_IBV_WR_RDMA_WRITE_WITH_IMM = 1,
	SDP_IBV_WR_SEND = 2,
	SDP_IBV_SEND_SIGNALED = 2,
	SDP_IBV_SEND_INLINE = 8,
	SDP_IBV_WC_RECV = 128,
	SDP_IBV_WC_WITH_IMM = 2,
	SDP_IBV_EVENT_CQ_ERR = 0,
	SDP_IBV_EVENT_QP_FATAL = 1,
	SDP_IBV_EVENT_COMM_EST = 4,
	SDP_IBV_EVENT_PATH_MIG_ERR = 7,
	SDP_IBV_EVENT_QP_LAST_WQE_REACHED = 16,
	SDP_RDMA_PS_TCP = 0x106,
	SDP_RDMA_OPTION_ID = 0,
	SDP_RDMA_OPTION_ID_TOS = 0,
	SDP_RDMA_OPTION_ID_AFONLY = 2,
	SDP_RDMA_OPTION_ID_ACK_TIMEOUT = 3,
	SDP_RDMA_OPTION_IB = 1,
	SDP_RDMA_OPTION_IB_PATH = 1,
	SDP_IBV_PATH_FLAG_GMP = 1,
	SDP_IBV_PATH_FLAG_PRIMARY = 2,
	SDP_IBV_PATH_FLAG_BIDIRECTIONAL = 40,
};

struct sdp_ibv_device { // prefix
	void *skip_ops[2];
	int skip_node_type;
	int transport_type;
	char name[64];
	char skip_dev_name[64];
	char dev_path[256];
};

struct sdp_ibv_context { // prefix
	struct sdp_ibv_device *device;
	void *skip_ops0[11];
	void *poll_cq; // = ops.poll_cq
	void *req_notify_cq; // = ops.req_notify_cq
	void *skip_ops1[12];
	void *post_send; // = ops.post_send
	void *post_recv; // = ops.post_recv
	void *skip_ops2[5];
	int cmd_fd;
	int async_fd;
	int num_comp_vectors;
};

struct sdp_ibv_device_attr {
	char skip_fw_ver[64];
	uint64_t skip_guids[2];
	uint64_t max_mr_size;
	uint64_t skip_page_size_cap;
	uint32_t vendor_id;
	uint32_t skip_part[2];
	int max_qp;
	int max_qp_wr;
	int skip_sge[3];
	int max_cq;
	int max_cqe;
	int max_mr;
	int skip_max_pd;
	int max_qp_rd_atom;
	int skip_rd_atom[2];
	int max_qp_init_rd_atom;
	int skip_rest[17];
};

struct sdp_ibv_port_attr { // grows
	int skip_state[2];
	int active_mtu;
	uint32_t skip_rest[29];
};

struct sdp_ibv_mr {
	void *skip_owners[3];
	size_t skip_length;
	uint32_t skip_handle;
	uint32_t lkey;
	uint32_t rkey;
};

struct sdp_ibv_comp_channel { // prefix
	void *skip_context;
	int fd;
};

struct sdp_ibv_cq { // prefix
	struct sdp_ibv_context *context;
	void *skip_channel;
	uintptr_t cq_context;
};

struct sdp_ibv_qp { // prefix
	struct sdp_ibv_context *context;
	uintptr_t qp_context;
};

struct sdp_ibv_qp_init_attr {
	uintptr_t qp_context;
	uintptr_t send_cq;
	uintptr_t recv_cq;
	void *skip_srq;
	uint32_t max_send_wr; // = cap.max_send_wr
	uint32_t max_recv_wr; // = cap.max_recv_wr
	uint32_t max_send_sge; // = cap.max_send_sge
	uint32_t max_recv_sge; // = cap.max_recv_sge
	uint32_t max_inline_data; // = cap.max_inline_data
	int qp_type;
	int skip_sq_sig_all;
};

struct sdp_ibv_sge {
	uint64_t addr;
	uint32_t length;
	uint32_t lkey;
};

struct sdp_ibv_send_wr {
	uint64_t wr_id;
	struct sdp_ibv_send_wr *next;
	struct sdp_ibv_sge *sg_list;
	int num_sge;
	int opcode;
	unsigned send_flags;
	uint32_t imm_data;
	uint64_t remote_addr; // = wr.rdma.remote_addr
	uint32_t rkey; // = wr.rdma.rkey
	uint64_t skip_atomic[2];
	uint32_t skip_xrc;
	void *skip_mw[3];
	uint64_t skip_bind[2];
	unsigned skip_access;
};

struct sdp_ibv_recv_wr {
	uint64_t wr_id;
	struct sdp_ibv_recv_wr *next;
	struct sdp_ibv_sge *sg_list;
	int num_sge;
};

struct sdp_ibv_wc {
	uint64_t wr_id;
	uint32_t status;
	int opcode;
	uint32_t skip_vendor_err;
	uint32_t byte_len;
	uint32_t imm_data;
	uint32_t skip_qps[2];
	unsigned wc_flags;
	uint16_t skip_path[3];
};

struct sdp_ibv_async_event {
	void *element;
	uint32_t event_type;
};

struct sdp_rdma_event_channel {
	int fd;
};

struct sdp_ibv_sa_path_rec {
	uint64_t dgid[2];
	uint64_t sgid[2];
	uint16_t dlid;
	uint16_t slid;
	int skip_raw_traffic;
	uint8_t flow_label[4];
	uint8_t hop_limit;
	uint8_t traffic_class;
	int reversible;
	uint8_t numb_path;
	uint16_t pkey;
	uint8_t sl;
	uint8_t mtu_selector;
	uint8_t mtu;
	uint8_t rate_selector;
	uint8_t rate;
	uint8_t packet_life_time_selector;
	uint8_t packet_life_time;
	uint8_t skip_preference;
};

struct sdp_ibv_path_data {
	uint32_t flags;
	uint32_t skip_reserved;
	uint64_t skip_service_id;
	uint64_t dgid[2]; // = path.dgid
	uint64_t sgid[2]; // = path.sgid
	uint16_t dlid; // = path.dlid
	uint16_t slid; // = path.slid
	uint8_t flowlabel_hoplimit[4]; // = path.flowlabel_hoplimit
	uint8_t tclass; // = path.tclass
	uint8_t reversible_numpath; // = path.reversible_numpath
	uint16_t pkey; // = path.pkey
	uint8_t qosclass_sl[2]; // = path.qosclass_sl
	uint8_t mtu; // = path.mtu
	uint8_t rate; // = path.rate
	uint8_t packetlifetime; // = path.packetlifetime
	uint8_t skip_rest[7];
};

struct sdp_rdma_ib_addr {
	uint64_t skip_gids[4];
	uint16_t skip_pkey;
};

struct sdp_rdma_route {
	struct sockaddr_storage src; // = addr.src_storage
	struct sockaddr_storage dst; // = addr.dst_storage
	struct sdp_rdma_ib_addr skip_addr;
	struct sdp_ibv_sa_path_rec *path_rec;
	int num_paths;
};

struct sdp_rdma_cm_id { // prefix
	uintptr_t verbs;
	void *skip_channel_context[2];
	uintptr_t qp;
	struct sdp_rdma_route route;
	int skip_ps;
	uint8_t port_num;
};

struct sdp_rdma_conn_param {
	const void *private_data;
	uint8_t private_data_len;
	uint8_t responder_resources;
	uint8_t initiator_depth;
	uint8_t flow_control;
	uint8_t retry_count;
	uint8_t rnr_retry_count;
	uint8_t skip_srq;
	uint32_t skip_qp_num;
};

struct sdp_rdma_cm_event { // prefix
	uintptr_t id;
	uintptr_t listen_id;
	uint32_t event;
	int status;
	struct sdp_rdma_conn_param conn; // = param.conn
};

#endif
