package devicemodel

import (
	"math/bits"
	"syscall"
)

const (
	smallPage = 4 << 10
	largePage = 64 << 10 // some arm64 and ppc64 kernels
)

// All returns every profile.
func All() []Profile {
	return []Profile{
		// mlx5_calc_send_wqe: a request has 196 bytes of headers, is a multiple of 64 bytes,
		// and must fit a limit of the firmware's, here taken to be 512.
		{
			Name: "mlx5", Vendor: 0x02c9, MaxInline: 316, Refusal: syscall.EINVAL, round: roundMLX5, Inline: 236,
			PurgeOnClose: true, QPBuffers: 1, PageSize: smallPage,
		},
		{
			Name: "mlx5-64k", Vendor: 0x02c9, MaxInline: 316, Refusal: syscall.EINVAL, round: roundMLX5, Inline: 236,
			PurgeOnClose: true, QPBuffers: 1, PageSize: largePage,
		},
		// bnxt_re_get_sq_slots, or up to rdma-core 60 bnxt_re_check_qp_limits, refuses and sets no
		// errno. Chips whose requests vary in size would take 208 bytes, from rdma-core 61 on.
		{
			Name: "bnxt_re", Vendor: 0x14e4, MaxInline: 96, round: always(96), Inline: 96,
			PurgeOnClose: true, QPBuffers: 2, PageSize: smallPage,
		},
		// The E810, in either mode: irdma_ucreate_qp, IRDMA_MAX_INLINE_DATA_SIZE and IRDMA_MAX_QP_WRS.
		{
			Name: "irdma-roce", Vendor: 0x8086, QPDepth: 4063, CQSize: 1048574, MaxInline: 101, Refusal: syscall.EINVAL, Inline: 101,
			PurgeOnClose: true, QPBuffers: 1, PageSize: smallPage,
		},
		{
			Name: "irdma-iwarp", Vendor: 0x8086, IWARP: true, QPDepth: 4063, CQSize: 1048574, MaxInline: 101, Refusal: syscall.EINVAL, Inline: 101,
			PurgeOnClose: true, QPBuffers: 1, PageSize: smallPage,
		},
		// The X722: I40IW_MAX_INLINE_DATA_SIZE and I40IW_MAX_QP_WRS.
		{
			Name: "irdma-x722", Vendor: 0x8086, IWARP: true, QPDepth: 895, CQSize: 1048574, MaxInline: 48, Refusal: syscall.EINVAL, Inline: 48,
			PurgeOnClose: true, QPBuffers: 1, PageSize: smallPage,
		},
		// The kernel's erdma_qp_validate_cap, ERDMA_MAX_INLINE and ERDMA_MAX_SEND_WR.
		{
			Name: "erdma", Vendor: 0x1ded, IWARP: true, QPDepth: 8192, MaxInline: 96, Refusal: syscall.EINVAL, Inline: 96,
			QPBuffers: 1, PageSize: smallPage,
		},
		// mana_create_qp_rnic leaves the size as it was asked for, and mana_ib_post_send_request
		// ignores the flag. Linux 6.12 gives no vendor, and later versions give 0x1414.
		{Name: "mana", GrantsAny: true, QPBuffers: 4, PageSize: smallPage},
		// get_max_inline_data rounds the size up. Unless the kernel and the provider both have
		// HNS_ROCE_RSP_EXSGE_FLAGS, set_rc_inl then refuses more than HNS_ROCE_MAX_RC_INL_INN_SZ.
		{
			Name: "hns", Vendor: 0x19e5, MaxInline: 32, GrantsAny: true, round: powerOfTwo, Inline: 32,
			PurgeOnClose: true, QPBuffers: 1, PageSize: smallPage,
		},
		// c4iw_create_qp always grants T4_MAX_SEND_INLINE, and c4iw_alloc has the depths.
		// c4iw_post_send and c4iw_post_receive test a flag that the kernel sets when the connection ends.
		{
			Name: "cxgb4", Vendor: 0x1425, IWARP: true, QPDepth: 8189, CQSize: 65518, MaxInline: 280, Refusal: syscall.EINVAL,
			round: always(280), Inline: 280, PostAfterError: syscall.EINVAL, PageSize: smallPage,
		},
		// The kernel's siw_create_qp, SIW_MAX_INLINE, SIW_MAX_QP_WR and SIW_MAX_CQE.
		{
			Name: "siw", Vendor: 0x626d74, IWARP: true, QPDepth: 32768, CQSize: 3276800, MaxInline: 80, Refusal: syscall.EINVAL, Inline: 80,
			PageSize: smallPage,
		},
		// rxe_qp_chk_cap and rxe_init_sq, which leaves room for one scatter entry in any case.
		{
			Name: "rxe", Vendor: 0xffffff, CQSize: 32767, MaxInline: 512, Refusal: syscall.EINVAL,
			round: func(request int) int { return max(request, 16) }, Inline: 236, PageSize: smallPage,
		},
	}
}

func always(grant int) func(int) int { return func(int) int { return grant } }

func roundMLX5(request int) int {
	const headers, unit = 196, 64
	return (headers+request+unit-1)/unit*unit - headers
}

func powerOfTwo(request int) int {
	if request == 0 {
		return 0
	}
	return 1 << bits.Len(uint(request-1))
}
