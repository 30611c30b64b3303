"""The product of copies of rows by their experts' matrices. It gathers its rows as it loads them.

A tile takes its copies from one expert's list. The grid has the most tiles that any routing can
need, so a graph serves every routing, and the programs left over return at once.

A tile whose `block_m` is 1 takes a single copy, and needs no lists. In the first product it chooses
its expert from the logits itself, so that a lone row is spared the launch of `route`.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels.gpu.experts.combine import combine, combine_if_last
from dovetail_kernels.gpu.experts.routing import RoutedRows, choose_experts, store_choices
from dovetail_kernels.gpu.linear.tile import finish_tile, matmul_tile, weight_rows
from dovetail_kernels.gpu.linear.weight import MatmulInput, TritonWeight
from dovetail_kernels.gpu.tuning.tiles import Tile
from dovetail_kernels.interface.rowwise import Gating

_FEWEST_ROWS = 16  # What tensor cores take.


@triton.jit
def _tile_from_lists(
    counts_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    M: int,
    NUM_EXPERTS: tl.constexpr,
    NUM_PID_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tuple:
    """This program's expert or -1, its block of columns, its copies, and which of those exist.

    An expert's programs go down its copies and then across, so that L2 serves most reads.
    """
    pid = tl.program_id(0)
    offs_e = tl.arange(0, triton.next_power_of_2(NUM_EXPERTS))
    counts = tl.load(counts_ptr + offs_e, mask=offs_e < NUM_EXPERTS, other=0)
    programs = tl.cdiv(counts, BLOCK_M) * NUM_PID_N
    past_first = pid - (tl.cumsum(programs, 0) - programs)
    is_mine = (past_first >= 0) & (past_first < programs)
    expert = tl.max(tl.where(is_mine, offs_e, -1))
    count = tl.max(tl.where(is_mine, counts, 0))
    in_expert = tl.max(tl.where(is_mine, past_first, 0))

    num_pid_m = tl.maximum(tl.cdiv(count, BLOCK_M), 1)
    places = in_expert % num_pid_m * BLOCK_M + tl.arange(0, BLOCK_M)
    mask_m = places < count
    copies = tl.load(lists_ptr + expert * M + places, mask=mask_m, other=0)
    return expert, in_expert // num_pid_m, copies, mask_m


@triton.jit(do_not_specialize=["M"])
def _expert_matmul_kernel(
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    w_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    stride_om: int,
    logits_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    expert_scales_ptr: tl.tensor,
    topk_ids_ptr: tl.tensor,
    topk_weights_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    combined_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    M: int,
    N: tl.constexpr,
    K: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALISE: tl.constexpr,
    IS_FIRST: tl.constexpr,
    LAYOUT: tl.constexpr,
    GATING: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    NUM_WARPS: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    PLAIN: tl.constexpr,
) -> None:
    """`out[c] = x[c] @ w[e].T + bias[e]` or its gated activation, for each copy `c` of expert `e`.

    `out` is `[M * TOP_K, N]`. The first product's `x` is `[M, K]`, and a copy reads its row there.
    An expert's `w` has `N` rows, or twice that with a `GATING`. `combined` is `[M, N]`.
    """
    COLUMNS: tl.constexpr = BLOCK_N if GATING is None else BLOCK_N // 2
    NUM_PID_N: tl.constexpr = triton.cdiv(N, COLUMNS)
    block = tl.program_id(0) // NUM_PID_N
    block_n = tl.program_id(0) % NUM_PID_N
    offs_m = tl.arange(0, BLOCK_M)
    if combined_ptr is not None:
        own_rows = (block * BLOCK_M + offs_m).to(tl.int64)[:, None]
        own_positions = tl.load(positions_ptr + own_rows, mask=own_rows < M, other=0)

    if lists_ptr is not None:
        expert, pid_n, copies, mask_m = _tile_from_lists(
            counts_ptr, lists_ptr, M, NUM_EXPERTS, NUM_PID_N, BLOCK_M
        )
    else:
        pid_n = block_n
        copies = tl.full([BLOCK_M], block, tl.int32)
        mask_m = offs_m == 0
        if IS_FIRST:
            is_token = tl.load(positions_ptr + block // TOP_K) >= 0
            # Each warp has the whole row, so that none waits for another while it chooses.
            rows = tl.full([NUM_WARPS, 1], block // TOP_K, tl.int32)
            logits, choices = choose_experts(logits_ptr, rows, True, is_token, NUM_EXPERTS, TOP_K)
            offs_e = tl.arange(0, logits.shape[1])[None, :]
            expert = tl.max(tl.where(is_token & (choices == block % TOP_K), offs_e, -1))
            if tl.program_id(0) % (TOP_K * NUM_PID_N) == 0:
                store_choices(
                    logits,
                    choices,
                    rows,
                    tl.arange(0, NUM_WARPS)[:, None] == 0,
                    is_token,
                    expert_scales_ptr,
                    topk_ids_ptr,
                    topk_weights_ptr,
                    TOP_K,
                    RENORMALISE,
                )
        else:
            expert = tl.load(topk_ids_ptr + block)

    if combined_ptr is not None:
        # No tile arrives for a row of padding, so the first programs share those rows out.
        own_columns = block_n * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        is_padding = (own_positions < 0) & (own_columns < N)
        tl.store(combined_ptr + own_rows * N + own_columns, 0.0, mask=is_padding)
    if expert < 0:
        return

    rows_m = (copies // TOP_K).to(tl.int64)
    copies = copies.to(tl.int64)
    rows_n = weight_rows(pid_n, N, BLOCK_N, GATING is not None)
    rows_n += expert * (N * BLOCK_N // COLUMNS)
    acc = matmul_tile(
        x_ptr,
        x_scales_ptr,
        rows_m if IS_FIRST else copies,
        mask_m,
        w_ptr,
        rows_n,
        start_k=0,
        end_k=K,
        K=K,
        BLOCK_K=BLOCK_K,
        SPAN=None,
        LAYOUT=LAYOUT,
        NUM_STAGES=NUM_STAGES,
        PLAIN=PLAIN,
    )
    out = finish_tile(acc, bias_ptr, rows_n, out_ptr.dtype.element_ty, GATING)
    offs_n = pid_n * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    out_ptrs = out_ptr + copies[None, :] * stride_om + offs_n
    tl.store(out_ptrs, out, mask=mask_m[None, :] & (offs_n < N))
    if combined_ptr is not None:
        combine_if_last(
            out_ptr,
            topk_weights_ptr,
            counters_ptr,
            combined_ptr,
            rows_m,
            mask_m,
            pid_n,
            N,
            TOP_K,
            BLOCK_N,
        )


class ExpertProduct(NamedTuple):
    stack: TritonWeight
    is_first: bool
    """Whether its input has a row for each row of the batch, and not one for each copy."""
    gating: Gating | None = None

    @property
    def columns(self) -> int:
        return self.stack.out_features // 2 if self.gating else self.stack.out_features


def _most_blocks(routed: RoutedRows, block_m: int) -> int:
    """The most blocks of copies that any routing of the rows can need."""
    copies = routed.topk_ids.numel()
    experts = min(copies, routed.num_experts)
    if_all_are_ragged = experts + (copies - experts) // block_m
    return min(if_all_are_ragged, routed.num_experts * triton.cdiv(routed.num_rows, block_m))


def expert_matmul(
    x: MatmulInput,
    product: ExpertProduct,
    routed: RoutedRows,
    out: Tensor,
    tile: Tile,
    combined: Tensor | None = None,
) -> None:
    """With `combined`, add up each row's copies there: in this launch if the tile has `split_k`."""
    stack = product.stack
    lists = routed.route() if tile.block_m > 1 else None
    combines = combined is not None and tile.split_k
    num_pid_n = triton.cdiv(stack.out_features, tile.block_n)
    _expert_matmul_kernel[(_most_blocks(routed, tile.block_m) * num_pid_n,)](
        x.values,
        x.scales,
        stack.data,
        stack.bias,
        out,
        out.stride(0),
        routed.logits,
        routed.positions,
        routed.gate.scales,
        routed.topk_ids,
        routed.topk_weights,
        lists.counts if lists else None,
        lists.copies if lists else None,
        combined if combines else None,
        routed.counters.take(routed.num_rows * num_pid_n) if combines else None,
        M=routed.num_rows,
        N=product.columns,
        K=stack.in_features,
        NUM_EXPERTS=routed.num_experts,
        TOP_K=routed.gate.top_k,
        RENORMALISE=routed.gate.renormalise,
        IS_FIRST=product.is_first,
        LAYOUT=stack.layout,
        GATING=product.gating,
        BLOCK_M=max(tile.block_m, _FEWEST_ROWS),
        BLOCK_N=tile.block_n,
        BLOCK_K=tile.block_k,
        NUM_WARPS=tile.num_warps,
        NUM_STAGES=tile.num_stages,
        PLAIN=tile.plain,
        num_warps=tile.num_warps,
        enable_fp_fusion=False,
    )
    if combined is not None and not combines:
        combine(out, routed, combined)
