"""The causal convolution at the start of a gated delta net, with its SiLU and its L2 norms."""

import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels.gpu.recurrent.states import (
    COLUMNS,
    COUNT,
    INPUTS_KEPT,
    ROW,
    SOURCE,
    START,
    TARGET,
    ring_slot,
)
from dovetail_kernels.interface.recurrent import DeltaStates, StateBatch


@triton.jit
def _causal_conv1d_kernel(
    projected_ptr: tl.tensor,
    qkv_ptr: tl.tensor,
    w_ptr: tl.tensor,
    conv_state_ptr: tl.tensor,
    sequences_ptr: tl.tensor,
    snapshots_ptr: tl.tensor,
    NUM_K_HEADS: tl.constexpr,
    NUM_V_HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """`qkv[t] = silu(Σ w[j] * projected[t - 3 + j])`, for one head of one sequence.

    Keys then get length 1, and queries length `1 / sqrt(K_DIM)`. `w` is `[4, CHANNELS]`, and
    `conv_state` is a ring of each sequence's last inputs.
    """
    CHANNELS: tl.constexpr = 2 * NUM_K_HEADS * K_DIM + NUM_V_HEADS * V_DIM
    STRIDE_PROJECTED: tl.constexpr = CHANNELS + NUM_V_HEADS * (V_DIM + 2)
    STRIDE_QKV: tl.constexpr = CHANNELS + 2 * NUM_V_HEADS

    seq_ptr = sequences_ptr + tl.program_id(0) * COLUMNS
    head = tl.program_id(1)
    num_tokens = tl.load(seq_ptr + COUNT)
    if num_tokens == 0:
        return
    start = tl.load(seq_ptr + START)
    source = tl.load(seq_ptr + SOURCE)
    target = tl.load(seq_ptr + TARGET)

    # The heads are those of the queries, the keys and then the values.
    is_value = head >= 2 * NUM_K_HEADS
    qk_before = tl.minimum(head, 2 * NUM_K_HEADS) * K_DIM
    v_before = tl.maximum(head - 2 * NUM_K_HEADS, 0) * V_DIM
    offs_d = tl.arange(0, BLOCK_D)
    offs_c = qk_before + v_before + offs_d
    mask = offs_d < tl.where(is_value, V_DIM, K_DIM)
    ring_ptrs = conv_state_ptr + offs_c

    w0 = tl.load(w_ptr + offs_c, mask=mask, other=0.0)
    w1 = tl.load(w_ptr + CHANNELS + offs_c, mask=mask, other=0.0)
    w2 = tl.load(w_ptr + 2 * CHANNELS + offs_c, mask=mask, other=0.0)
    w3 = tl.load(w_ptr + 3 * CHANNELS + offs_c, mask=mask, other=0.0)
    x0 = _load_input(ring_ptrs, source, start, mask, 3, CHANNELS)
    x1 = _load_input(ring_ptrs, source, start, mask, 2, CHANNELS)
    x2 = _load_input(ring_ptrs, source, start, mask, 1, CHANNELS)
    tl.debug_barrier()  # Several threads may hold copies of a value that is about to be replaced.
    _keep_input(ring_ptrs, target, start - 3, x0, mask, num_tokens + 3, CHANNELS)
    _keep_input(ring_ptrs, target, start - 2, x1, mask, num_tokens + 2, CHANNELS)
    _keep_input(ring_ptrs, target, start - 1, x2, mask, num_tokens + 1, CHANNELS)

    first_row = tl.load(seq_ptr + ROW).to(tl.int64)
    for i in range(num_tokens):
        row = first_row + i
        position = start + i
        snapshot = tl.load(snapshots_ptr + row)
        if snapshot >= 0:
            tl.store(ring_slot(ring_ptrs, snapshot, position - 3, CHANNELS), x0, mask=mask)
            tl.store(ring_slot(ring_ptrs, snapshot, position - 2, CHANNELS), x1, mask=mask)
            tl.store(ring_slot(ring_ptrs, snapshot, position - 1, CHANNELS), x2, mask=mask)
        x_ptrs = projected_ptr + row * STRIDE_PROJECTED + offs_c
        x3 = tl.load(x_ptrs, mask=mask, other=0.0).to(tl.float32)
        _keep_input(ring_ptrs, target, position, x3, mask, num_tokens - i, CHANNELS)

        y = x0 * w0
        y = tl.fma(x1, w1, y)
        y = tl.fma(x2, w2, y)
        y = tl.fma(x3, w3, y)
        y = y / (1.0 + tl.exp(-y))
        norm_squared = (tl.sum(y * y) + 1e-6) * tl.where(head < NUM_K_HEADS, K_DIM, 1)
        y *= tl.where(is_value, 1.0, 1.0 / tl.sqrt(norm_squared))
        tl.store(qkv_ptr + row * STRIDE_QKV + offs_c, y, mask=mask)
        x0 = x1
        x1 = x2
        x2 = x3


@triton.jit
def _load_input(
    ring_ptrs: tl.tensor,
    state: tl.tensor,
    start: tl.tensor,
    mask: tl.tensor,
    BACK: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """The input at position `start - BACK`, or zeros if that is before the sequence."""
    ptrs = ring_slot(ring_ptrs, state, start - BACK, CHANNELS)
    return tl.load(ptrs, mask=mask & (start > BACK - 1), other=0.0)


@triton.jit
def _keep_input(
    ring_ptrs: tl.tensor,
    state: tl.tensor,
    position: tl.tensor,
    x: tl.tensor,
    mask: tl.tensor,
    from_end: tl.tensor,
    CHANNELS: tl.constexpr,
) -> None:
    """Store an input if it is near enough to the end of the step to stay in the ring."""
    ptrs = ring_slot(ring_ptrs, state, position, CHANNELS)
    tl.store(ptrs, x, mask=mask & (from_end <= INPUTS_KEPT))


def causal_conv1d(
    projected: Tensor, taps: Tensor, batch: StateBatch, states: DeltaStates, qkv: Tensor
) -> None:
    shape = states.shape
    grid = (batch.sequences.shape[0], 2 * shape.key_heads + shape.value_heads)
    _causal_conv1d_kernel[grid](
        projected,
        qkv,
        taps,
        states.inputs,
        batch.sequences,
        batch.snapshots,
        NUM_K_HEADS=shape.key_heads,
        NUM_V_HEADS=shape.value_heads,
        K_DIM=shape.key_dim,
        V_DIM=shape.value_dim,
        BLOCK_D=triton.next_power_of_2(max(shape.key_dim, shape.value_dim)),
        num_warps=1,
    )
