"""The largest logit, logsumexp and entropy of each row, computed by blocks and then merged."""

import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels.gpu.sampling.ranking import FLOAT_MAX, sanitise
from dovetail_kernels.interface.sampling import Summary

_BLOCK_V = 2048


@triton.jit
def softmax_stats(logits: tl.tensor, AXIS: tl.constexpr) -> tl.tuple:
    """For sanitised logits x: `m_i = max(x)`, `Σ exp(x - m_i)` and `Σ (x - m_i) exp(x - m_i)`."""
    m_i = tl.maximum(tl.max(logits, AXIS), -FLOAT_MAX)
    shifted = tl.maximum(logits - tl.expand_dims(m_i, AXIS), -200.0)
    p = tl.exp(shifted)
    l_i = tl.sum(p, AXIS)
    moment = tl.sum(p * shifted, AXIS)
    return m_i, l_i, moment


@triton.jit
def _softmax_stats_kernel(
    logits_ptr: tl.tensor,
    stride_logits: int,
    vocab_size: int,
    stats_ptr: tl.tensor,
    BLOCK_V: tl.constexpr,
) -> None:
    """The `softmax_stats` of each block, into `stats`, which is `[rows, blocks, 3]`."""
    row = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1)
    offs_v = block * BLOCK_V + tl.arange(0, BLOCK_V)
    logit_ptrs = logits_ptr + row * stride_logits + offs_v
    logits = tl.load(logit_ptrs, mask=offs_v < vocab_size, other=float("-inf"))
    m_i, l_i, moment = softmax_stats(sanitise(logits), 0)
    out_ptr = stats_ptr + (row * tl.num_programs(1) + block) * 3
    tl.store(out_ptr, m_i)
    tl.store(out_ptr + 1, l_i)
    tl.store(out_ptr + 2, moment)


@triton.jit
def _merge_stats_kernel(
    stats_ptr: tl.tensor,
    num_blocks: int,
    max_ptr: tl.tensor,
    logsumexp_ptr: tl.tensor,
    entropy_ptr: tl.tensor,
    PADDED_BLOCKS: tl.constexpr,
) -> None:
    """Merge a row's blocks. `logsumexp = m_i + log(l_i)`, `entropy = log(l_i) - moment / l_i`."""
    row = tl.program_id(0).to(tl.int64)
    offs_block = tl.arange(0, PADDED_BLOCKS)
    mask = offs_block < num_blocks
    stats_ptrs = stats_ptr + (row * num_blocks + offs_block) * 3
    m_j = tl.load(stats_ptrs, mask=mask, other=-FLOAT_MAX)
    l_j = tl.load(stats_ptrs + 1, mask=mask, other=0.0)
    m_i = tl.max(m_j)
    shifts = tl.maximum(m_j - m_i, -200.0)
    alpha = tl.exp(shifts)
    l_i = tl.sum(alpha * l_j)
    moment_j = tl.load(stats_ptrs + 2, mask=mask, other=0.0)
    moment = tl.sum(alpha * (moment_j + shifts * l_j))
    tl.store(max_ptr + row, tl.where(l_i > 0.0, m_i, float("-inf")))
    tl.store(logsumexp_ptr + row, m_i + tl.log(l_i))
    tl.store(entropy_ptr + row, tl.where(l_i > 0.0, tl.log(l_i) - moment / l_i, 0.0))


def merge_stats(stats: Tensor) -> Summary:
    """`stats` is `[rows, blocks, 3]`, each as `softmax_stats` gives it."""
    rows, num_blocks, _ = stats.shape
    summary = Summary.empty(rows, stats.device)
    _merge_stats_kernel[(rows,)](
        stats,
        num_blocks,
        summary.peak,
        summary.logsumexp,
        summary.entropy,
        PADDED_BLOCKS=triton.next_power_of_2(num_blocks),
    )
    return summary


def summarise(logits: Tensor) -> Summary:
    rows, vocab_size = logits.shape
    num_blocks = triton.cdiv(vocab_size, _BLOCK_V)
    stats = logits.new_empty((rows, num_blocks, 3))
    _softmax_stats_kernel[(rows, num_blocks)](
        logits, logits.stride(0), vocab_size, stats, BLOCK_V=_BLOCK_V
    )
    return merge_stats(stats)
