"""The gated delta net: a causal convolution, a recurrence that goes token by token, and a norm.

A program of the recurrence holds one head's `[value_dim, key_dim]` state in its registers, so a
step reads and writes that state once, however many rows the sequence has.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels.gpu.recurrent.conv import causal_conv1d
from dovetail_kernels.gpu.recurrent.states import (
    COLUMNS,
    COUNT,
    MAX_UNSETTLED,
    ROW,
    SETTLED,
    SETTLES,
    SOURCE,
    START,
    TARGET,
)
from dovetail_kernels.interface import recurrent
from dovetail_kernels.interface.recurrent import DeltaShape, DeltaStates, DeltaWeights, StateBatch

_NORM_BLOCK_H = 8


def new_states(count: int, shape: DeltaShape, device: torch.device) -> DeltaStates:
    heads = shape.value_heads
    return DeltaStates(
        matrices=torch.empty(count, heads, shape.value_dim, shape.key_dim, device=device),
        log=torch.empty(count, heads, recurrent.MAX_UNSETTLED, shape.update_size, device=device),
        inputs=torch.empty(count, recurrent.INPUTS_KEPT, shape.channels, device=device),
        shape=shape,
    )


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """`log(1 + exp(x))`. A series takes over where adding one would lose most of the bits."""
    e = tl.exp(-tl.abs(x))
    series = e * (1.0 - e * (0.5 - e * (1.0 / 3.0 - e * 0.25)))
    return tl.maximum(x, 0.0) + tl.where(e < 0.03, series, tl.log(1.0 + e))


@triton.jit
def _update_state(h: tl.tensor, decay: tl.tensor, k: tl.tensor, delta: tl.tensor) -> tl.tensor:
    """`h * decay + outer(delta, k)`. The explicit fma rounds a logged update as a fresh one."""
    deltas, keys = tl.broadcast(delta[:, None], k[None, :])
    return tl.fma(deltas, keys, h * decay)


@triton.jit
def _gated_delta_rule_kernel(
    projected_ptr: tl.tensor,
    qkv_ptr: tl.tensor,
    rates_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    h_ptr: tl.tensor,
    log_ptr: tl.tensor,
    sequences_ptr: tl.tensor,
    snapshots_ptr: tl.tensor,
    NUM_K_HEADS: tl.constexpr,
    NUM_V_HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    TILED: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """The recurrence, for one value head of one sequence. Each `o` replaces its `v` in `qkv`.

        decay = exp(rate * softplus(a + dt_bias))
        delta = sigmoid(b) * (v - decay * h @ k)
        h = decay * h + outer(delta, k)
        o = h @ q

    `h` is `[states, NUM_V_HEADS, V_DIM, K_DIM]`. An entry of the log holds `k`, `delta`, `decay`.
    """
    CHANNELS: tl.constexpr = 2 * NUM_K_HEADS * K_DIM + NUM_V_HEADS * V_DIM
    STRIDE_PROJECTED: tl.constexpr = CHANNELS + NUM_V_HEADS * (V_DIM + 2)
    STRIDE_QKV: tl.constexpr = CHANNELS + 2 * NUM_V_HEADS
    STRIDE_STATE: tl.constexpr = NUM_V_HEADS * V_DIM * K_DIM
    ENTRY_SIZE: tl.constexpr = K_DIM + V_DIM + 1

    seq_ptr = sequences_ptr + tl.program_id(0) * COLUMNS
    head = tl.program_id(1)
    num_tokens = tl.load(seq_ptr + COUNT)
    if num_tokens == 0:
        return
    start = tl.load(seq_ptr + START)
    settled = tl.load(seq_ptr + SETTLED)
    settles = tl.load(seq_ptr + SETTLES)
    source = tl.load(seq_ptr + SOURCE).to(tl.int64)
    target = tl.load(seq_ptr + TARGET).to(tl.int64)

    offs_k = tl.arange(0, BLOCK_K)
    offs_v = tl.arange(0, BLOCK_V)
    mask_k = offs_k < K_DIM
    mask_v = offs_v < V_DIM
    mask_h = mask_v[:, None] & mask_k[None, :]
    offs_h = offs_v[:, None] * K_DIM + offs_k[None, :]
    h_ptr += head * V_DIM * K_DIM
    log_ptr += (target * NUM_V_HEADS + head) * MAX_UNSETTLED * ENTRY_SIZE
    h = tl.load(h_ptr + source * STRIDE_STATE + offs_h, mask=mask_h & (settled > 0), other=0.0)
    tl.debug_barrier()  # Here and below, every thread has read what is written next.

    # Apply the logged updates of the tokens that were kept.
    for i in range(start - settled):
        position = settled + i
        if position == settles:
            tl.store(h_ptr + target * STRIDE_STATE + offs_h, h, mask=mask_h)
        entry_ptr = log_ptr + position % MAX_UNSETTLED * ENTRY_SIZE
        k = tl.load(entry_ptr + offs_k, mask=mask_k, other=0.0)
        delta = tl.load(entry_ptr + K_DIM + offs_v, mask=mask_v, other=0.0)
        decay = tl.load(entry_ptr + ENTRY_SIZE - 1)
        h = _update_state(h, decay, k, delta)

    k_head = head % NUM_K_HEADS if TILED else head // (NUM_V_HEADS // NUM_K_HEADS)
    rate = tl.load(rates_ptr + head)
    dt_bias = tl.load(dt_bias_ptr + head)
    first_row = tl.load(seq_ptr + ROW).to(tl.int64)
    for i in range(num_tokens):
        row = first_row + i
        snapshot = tl.load(snapshots_ptr + first_row + i)
        position = start + i
        if position == settles:
            tl.store(h_ptr + target * STRIDE_STATE + offs_h, h, mask=mask_h)
        if snapshot >= 0:
            tl.store(h_ptr + snapshot.to(tl.int64) * STRIDE_STATE + offs_h, h, mask=mask_h)

        # A projected row ends with each head's b, and then each head's a.
        row_end_ptr = projected_ptr + (row + 1) * STRIDE_PROJECTED + head
        b = tl.load(row_end_ptr - 2 * NUM_V_HEADS).to(tl.float32)
        beta = 1.0 / (1.0 + tl.exp(-b))
        a = tl.load(row_end_ptr - NUM_V_HEADS).to(tl.float32)
        decay = tl.exp(rate * _softplus(a + dt_bias))

        row_ptr = qkv_ptr + row * STRIDE_QKV
        q = tl.load(row_ptr + k_head * K_DIM + offs_k, mask=mask_k, other=0.0)
        k = tl.load(row_ptr + (NUM_K_HEADS + k_head) * K_DIM + offs_k, mask=mask_k, other=0.0)
        v_ptrs = row_ptr + 2 * NUM_K_HEADS * K_DIM + head * V_DIM + offs_v
        v = tl.load(v_ptrs, mask=mask_v, other=0.0)
        delta = beta * (v - decay * tl.sum(h * k[None, :], 1))
        h = _update_state(h, decay, k, delta)
        tl.debug_barrier()
        o = tl.sum(h * q[None, :], 1)
        tl.store(v_ptrs, o, mask=mask_v)

        if position >= settles:
            entry_ptr = log_ptr + position % MAX_UNSETTLED * ENTRY_SIZE
            tl.store(entry_ptr + offs_k, k, mask=mask_k)
            tl.store(entry_ptr + K_DIM + offs_v, delta, mask=mask_v)
            tl.store(entry_ptr + ENTRY_SIZE - 1, decay)


@triton.jit
def _gated_rms_norm_kernel(
    projected_ptr: tl.tensor,
    qkv_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    eps: float,
    CHANNELS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """`out = rms_norm(o) * silu(gate)` for each head, where `o` has replaced `v` in `qkv`."""
    row = tl.program_id(0).to(tl.int64)
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    offs_h = (tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H))[:, None]
    offs = offs_h * HEAD_DIM + offs_d
    mask = (offs_h < NUM_HEADS) & (offs_d < HEAD_DIM)
    o_ptr = qkv_ptr + row * (CHANNELS + 2 * NUM_HEADS) + CHANNELS - NUM_HEADS * HEAD_DIM
    gate_ptr = projected_ptr + row * (CHANNELS + NUM_HEADS * (HEAD_DIM + 2)) + CHANNELS
    o = tl.load(o_ptr + offs, mask=mask, other=0.0)
    gate = tl.load(gate_ptr + offs, mask=mask, other=0.0).to(tl.float32)
    rstd = 1.0 / tl.sqrt(tl.sum(o * o, 1) / HEAD_DIM + eps)
    out = o * rstd[:, None]
    out *= tl.load(weight_ptr + offs_d, mask=offs_d < HEAD_DIM, other=0.0)
    out *= gate / (1.0 + tl.exp(-gate))
    out_ptrs = out_ptr + row * NUM_HEADS * HEAD_DIM + offs
    tl.store(out_ptrs, out.to(out_ptr.dtype.element_ty), mask=mask)


def delta_net(
    projected: Tensor,
    weights: DeltaWeights,
    batch: StateBatch,
    states: DeltaStates,
    scratch: Tensor,
    out: Tensor,
) -> None:
    shape = states.shape
    block_v = triton.next_power_of_2(shape.value_dim)
    causal_conv1d(projected, weights.taps, batch, states, scratch)
    _gated_delta_rule_kernel[(batch.sequences.shape[0], shape.value_heads)](
        projected,
        scratch,
        weights.rates,
        weights.biases,
        states.matrices,
        states.log,
        batch.sequences,
        batch.snapshots,
        NUM_K_HEADS=shape.key_heads,
        NUM_V_HEADS=shape.value_heads,
        K_DIM=shape.key_dim,
        V_DIM=shape.value_dim,
        TILED=shape.tiled,
        BLOCK_K=triton.next_power_of_2(shape.key_dim),
        BLOCK_V=block_v,
        num_warps=8,
    )
    _gated_rms_norm_kernel[(out.shape[0], triton.cdiv(shape.value_heads, _NORM_BLOCK_H))](
        projected,
        scratch,
        weights.norm,
        out,
        weights.eps,
        CHANNELS=shape.channels,
        NUM_HEADS=shape.value_heads,
        HEAD_DIM=shape.value_dim,
        BLOCK_H=_NORM_BLOCK_H,
        BLOCK_D=block_v,
    )
