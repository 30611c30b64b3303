"""Chooses each row's experts, and lists each expert's copies of rows.

Row `m` has the copies `m * top_k + k`, in ascending order of expert. A list is in no fixed order,
since a copy's result does not depend on its place in a tile. Nothing is read on the host.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels.gpu.arrivals import ArrivalCounters, arrives_last
from dovetail_kernels.interface.experts import Gate

_BLOCK_M = 8
_STRUCK_OFF = tl.constexpr(-(2**31))
_SUM_UNIT = tl.constexpr(2.0**-40)


@triton.jit
def choose_experts(
    logits_ptr: tl.tensor,
    rows: tl.tensor,
    mask_m: tl.tensor,
    is_token: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
) -> tuple:
    """The logits of `[BLOCK_M, 1]` rows, and each expert's `k` in its row, or -1 if it has none."""
    BLOCK_E: tl.constexpr = triton.next_power_of_2(NUM_EXPERTS)
    offs_e = tl.arange(0, BLOCK_E)[None, :]
    mask_e = offs_e < NUM_EXPERTS
    logits = tl.load(logits_ptr + rows * NUM_EXPERTS + offs_e, mask=mask_m & mask_e, other=0.0)
    # Padding's logits may be anything. Asking here also makes its position load alongside them.
    logits = tl.where(is_token, logits, 0.0)
    logits = tl.where(mask_e & (logits == logits), logits, float("-inf"))

    # A warp finds the largest of its integers in one instruction. These sort as the floats do.
    bits = logits.to(tl.int32, bitcast=True)
    keys = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    for _ in range(TOP_K):
        is_best = keys == tl.max(keys, 1, keep_dims=True)
        best = tl.min(tl.where(is_best, offs_e, BLOCK_E), 1, keep_dims=True)
        keys = tl.where(offs_e == best, _STRUCK_OFF, keys)
    chosen = keys == _STRUCK_OFF
    return logits, tl.where(chosen, tl.cumsum(chosen.to(tl.int32), 1) - 1, -1)


@triton.jit
def store_choices(
    logits: tl.tensor,
    choices: tl.tensor,
    rows: tl.tensor,
    mask_m: tl.tensor,
    is_token: tl.tensor,
    expert_scales_ptr: tl.tensor,
    topk_ids_ptr: tl.tensor,
    topk_weights_ptr: tl.tensor,
    TOP_K: tl.constexpr,
    RENORMALISE: tl.constexpr,
) -> None:
    """Store each copy's expert and its `softmax(logits) * scales`. Padding gets -1 and 0."""
    offs_e = tl.broadcast_to(tl.arange(0, logits.shape[1])[None, :], logits.shape)
    chosen = choices >= 0
    numerators = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
    if RENORMALISE:
        numerators = tl.where(chosen, numerators, 0.0)
    # A sum of integers is the same in any order, so every kernel that calls this gets its bits.
    units = tl.sum((numerators * (1 / _SUM_UNIT)).to(tl.int64), 1, keep_dims=True)
    weights = numerators / (units.to(tl.float32) * _SUM_UNIT)
    if expert_scales_ptr is not None:
        weights *= tl.load(expert_scales_ptr + offs_e, mask=chosen, other=0.0)
    copies = rows * TOP_K + choices
    tl.store(topk_ids_ptr + copies, tl.where(is_token, offs_e, -1), mask=mask_m & chosen)
    tl.store(topk_weights_ptr + copies, tl.where(is_token, weights, 0.0), mask=mask_m & chosen)


@triton.jit(do_not_specialize=["M"])
def _route_kernel(
    logits_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    expert_scales_ptr: tl.tensor,
    topk_ids_ptr: tl.tensor,
    topk_weights_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    M: int,
    NUM_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALISE: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """Choose the experts of a block of rows, and append their copies to the experts' lists.

    `logits` is `[M, NUM_EXPERTS]`, and `lists` is `[NUM_EXPERTS, M]`. The lists' lengths grow in
    `counters`. The last program moves them to `counts`, so the launch itself leaves zeros there.
    """
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    mask_m = rows < M
    is_token = tl.load(positions_ptr + rows, mask=mask_m, other=-1) >= 0
    logits, choices = choose_experts(logits_ptr, rows, mask_m, is_token, NUM_EXPERTS, TOP_K)

    offs_e = tl.arange(0, logits.shape[1])
    mask_e = offs_e < NUM_EXPERTS
    listed = is_token & (choices >= 0)
    counts = tl.sum(listed.to(tl.int32), 0)
    if tl.num_programs(0) == 1:
        tl.store(counts_ptr + offs_e, counts, mask=mask_e)
        starts = tl.zeros_like(counts)
    else:
        starts = tl.atomic_add(counters_ptr + offs_e, counts, mask=counts > 0, sem="relaxed")
        if arrives_last(counters_ptr + NUM_EXPERTS, tl.num_programs(0)):
            totals = tl.atomic_xchg(counters_ptr + offs_e, 0, mask=mask_e, sem="relaxed")
            tl.store(counts_ptr + offs_e, totals, mask=mask_e)
    places = (offs_e * M + starts)[None, :] + tl.cumsum(listed.to(tl.int32), 0) - 1
    tl.store(lists_ptr + places, rows * TOP_K + choices, mask=listed)
    store_choices(
        logits,
        choices,
        rows,
        mask_m,
        is_token,
        expert_scales_ptr,
        topk_ids_ptr,
        topk_weights_ptr,
        TOP_K,
        RENORMALISE,
    )


class ExpertLists(NamedTuple):
    counts: Tensor  # int32 [experts]
    copies: Tensor  # int32 [experts, rows], of which each expert fills its first `counts`


class RoutedRows:
    """The rows of one `mix`. Their experts are stored by `route`, or by the first product."""

    def __init__(
        self, logits: Tensor, positions: Tensor, gate: Gate, counters: ArrivalCounters
    ) -> None:
        self.num_rows, self.num_experts = logits.shape
        self.logits = logits
        self.positions = positions
        self.gate = gate
        self.counters = counters
        self.topk_ids = logits.new_empty((self.num_rows, gate.top_k), dtype=torch.int32)
        self.topk_weights = logits.new_empty((self.num_rows, gate.top_k))
        self._lists: ExpertLists | None = None

    def route(self) -> ExpertLists:
        """Only the first call launches anything."""
        if self._lists is not None:
            return self._lists
        self._lists = ExpertLists(
            counts=self.topk_ids.new_empty(self.num_experts),
            copies=self.topk_ids.new_empty((self.num_experts, self.num_rows)),
        )
        _route_kernel[(triton.cdiv(self.num_rows, _BLOCK_M),)](
            self.logits,
            self.positions,
            self.gate.scales,
            self.topk_ids,
            self.topk_weights,
            self._lists.counts,
            self._lists.copies,
            self.counters.take(self.num_experts + 1),
            M=self.num_rows,
            NUM_EXPERTS=self.num_experts,
            TOP_K=self.gate.top_k,
            RENORMALISE=self.gate.renormalise,
            BLOCK_M=_BLOCK_M,
            num_warps=_BLOCK_M,
            enable_fp_fusion=False,
        )
        return self._lists
