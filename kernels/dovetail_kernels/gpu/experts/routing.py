"""Routes rows to experts, sorts their copies by expert, and adds the copies up again.

Nothing is read on the host and nothing is atomic, so a step can be captured and keeps its bits.
"""

import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels.composed.experts import Routing

_BLOCK_SIZE = 1024


@triton.jit
def _topk_softmax_kernel(
    logits_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    topk_ids_ptr: tl.tensor,
    topk_weights_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALISE: tl.constexpr,
    BLOCK_E: tl.constexpr,
) -> None:
    """A row's best experts, in ascending order of id, and their `softmax(logits) * scales`.

    `logits` is `[M, NUM_EXPERTS]`, and both results are `[M, TOP_K]`. Padding gets -1 and 0.
    """
    row = tl.program_id(0).to(tl.int64)
    offs_e = tl.arange(0, BLOCK_E)
    mask_e = offs_e < NUM_EXPERTS
    logits = tl.load(logits_ptr + row * NUM_EXPERTS + offs_e, mask=mask_e, other=float("-inf"))
    logits = tl.where(logits == logits, logits, float("-inf"))

    remaining = mask_e
    for _ in range(TOP_K):
        best_logit = tl.max(tl.where(remaining, logits, float("-inf")))
        best_expert = tl.min(tl.where(remaining & (logits == best_logit), offs_e, BLOCK_E))
        remaining &= offs_e != best_expert
    chosen = mask_e & ~remaining

    numerator = tl.exp(logits - tl.max(logits))
    denominator = tl.sum(tl.where(chosen, numerator, 0.0) if RENORMALISE else numerator)
    weights = numerator / denominator
    if scales_ptr is not None:
        weights *= tl.load(scales_ptr + offs_e, mask=mask_e, other=0.0)

    is_token = tl.load(positions_ptr + row) >= 0
    offs_out = row * TOP_K + tl.cumsum(chosen.to(tl.int32), 0) - 1
    tl.store(topk_ids_ptr + offs_out, tl.where(is_token, offs_e, -1), mask=chosen)
    tl.store(topk_weights_ptr + offs_out, tl.where(is_token, weights, 0.0), mask=chosen)


@triton.jit(do_not_specialize=["num_copies"])
def _sort_by_expert_kernel(
    topk_ids_ptr: tl.tensor,
    places_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    adapters_ptr: tl.tensor,
    lora_entries_ptr: tl.tensor,
    num_copies: int,
    TOP_K: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """A stable counting sort of `topk_ids`: each copy's sorted row, and each expert's first row.

    There is a program for each expert. One more stores the total, and marks the padding with -1.
    """
    expert = tl.program_id(0)
    num_experts = tl.num_programs(0) - 1
    is_padding = expert == num_experts

    next_row = 0
    for start in range(0, num_copies, BLOCK_SIZE):
        offs = start + tl.arange(0, BLOCK_SIZE)
        ids = tl.load(topk_ids_ptr + offs, mask=offs < num_copies, other=-1)
        is_earlier = (ids >= 0) & (ids < expert)
        next_row += tl.sum(is_earlier.to(tl.int32))
    tl.store(starts_ptr + expert, next_row)

    for start in range(0, num_copies, BLOCK_SIZE):
        offs = start + tl.arange(0, BLOCK_SIZE)
        ids = tl.load(topk_ids_ptr + offs, mask=offs < num_copies, other=-2)
        matches = ids == tl.where(is_padding, -1, expert)
        counts = tl.cumsum(matches.to(tl.int32), 0)
        tl.store(places_ptr + offs, tl.where(is_padding, -1, next_row + counts - 1), mask=matches)
        if adapters_ptr is not None:
            slots = tl.load(adapters_ptr + offs // TOP_K, mask=matches, other=-1)
            entries = tl.where(slots < 0, -1, slots * num_experts + expert)
            tl.store(lora_entries_ptr + next_row + counts - 1, entries, mask=matches & ~is_padding)
        next_row += tl.max(counts)


def route(
    logits: Tensor,
    positions: Tensor,
    renormalise: bool,
    out: Routing,
    scales: Tensor | None,
    adapters: Tensor | None,
) -> None:
    M, num_experts = logits.shape
    top_k = out.experts.shape[1]
    _topk_softmax_kernel[(M,)](
        logits,
        positions,
        out.experts,
        out.weights,
        scales,
        NUM_EXPERTS=num_experts,
        TOP_K=top_k,
        RENORMALISE=renormalise,
        BLOCK_E=triton.next_power_of_2(num_experts),
        num_warps=1,
    )
    _sort_by_expert_kernel[(num_experts + 1,)](
        out.experts,
        out.places,
        out.starts,
        adapters,
        out.lora_entries,
        num_copies=M * top_k,
        TOP_K=top_k,
        BLOCK_SIZE=_BLOCK_SIZE,
    )


@triton.jit
def _permute_kernel(
    x_ptr: tl.tensor,
    places_ptr: tl.tensor,
    out_ptr: tl.tensor,
    TOP_K: tl.constexpr,
    N: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """`out[places[m, k]] = x[m]`. `x` is `[M, N]` and `out` is `[M * TOP_K, N]`."""
    row = tl.program_id(0).to(tl.int64)
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask_n = offs_n < N
    x = tl.load(x_ptr + row * N + offs_n, mask=mask_n)
    for k in tl.static_range(TOP_K):
        sorted_row = tl.load(places_ptr + row * TOP_K + k).to(tl.int64)
        tl.store(out_ptr + sorted_row * N + offs_n, x, mask=mask_n & (sorted_row >= 0))


def permute(x: Tensor, routing: Routing, out: Tensor) -> None:
    M, N = x.shape
    top_k = routing.places.shape[1]
    grid = (M, triton.cdiv(N, _BLOCK_SIZE))
    _permute_kernel[grid](x, routing.places, out, TOP_K=top_k, N=N, BLOCK_N=_BLOCK_SIZE)


@triton.jit
def _combine_kernel(
    x_ptr: tl.tensor,
    places_ptr: tl.tensor,
    topk_weights_ptr: tl.tensor,
    out_ptr: tl.tensor,
    TOP_K: tl.constexpr,
    N: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """`out[m] = Σ x[places[m, k]] * topk_weights[m, k]`, added in order of `k`."""
    row = tl.program_id(0).to(tl.int64)
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask_n = offs_n < N
    acc = tl.zeros([BLOCK_N], tl.float32)
    for k in tl.static_range(TOP_K):
        sorted_row = tl.load(places_ptr + row * TOP_K + k).to(tl.int64)
        x = tl.load(x_ptr + sorted_row * N + offs_n, mask=mask_n & (sorted_row >= 0), other=0.0)
        acc += x.to(tl.float32) * tl.load(topk_weights_ptr + row * TOP_K + k)
    tl.store(out_ptr + row * N + offs_n, acc.to(out_ptr.dtype.element_ty), mask=mask_n)


def combine(x: Tensor, routing: Routing, out: Tensor) -> None:
    M, N = out.shape
    top_k = routing.places.shape[1]
    grid = (M, triton.cdiv(N, _BLOCK_SIZE))
    _combine_kernel[grid](
        x, routing.places, routing.weights, out, TOP_K=top_k, N=N, BLOCK_N=_BLOCK_SIZE
    )
