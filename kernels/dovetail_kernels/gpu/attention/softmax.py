"""The state of an online softmax, as in FlashAttention, in base 2.

For each query, `m_i` is the largest score so far, `l_i = Σ exp2(score - m_i)` and
`acc = Σ exp2(score - m_i) * v`. `l_i` has a row for each query, whose values are all the same.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
EMPTY_MAX = tl.constexpr(-1e30)  # It is finite, so that the difference of two is not NaN.


@triton.jit
def empty_state(BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_L: tl.constexpr) -> tl.tuple:
    """The state over no keys."""
    acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    m_i = tl.full([BLOCK_M, 1], EMPTY_MAX, tl.float32)
    l_i = tl.zeros([BLOCK_M, BLOCK_L], tl.float32)
    return acc, m_i, l_i


@triton.jit
def merge_states(
    acc: tl.tensor, m_i: tl.tensor, l_i: tl.tensor, acc_j: tl.tensor, m_j: tl.tensor, l_j: tl.tensor
) -> tl.tuple:
    """The state over two sets of keys. If either is empty, it is exactly the other."""
    m_ij = tl.maximum(m_i, m_j)
    alpha = tl.exp2(m_i - m_ij)
    beta = tl.exp2(m_j - m_ij)
    acc = tl.fma(acc_j, beta, acc * alpha)
    l_ij = tl.fma(l_j, beta, l_i * alpha)
    return acc, m_ij, l_ij


@triton.jit
def normalise(acc: tl.tensor, m_i: tl.tensor, l_i: tl.tensor, sinks: tl.tensor) -> tl.tensor:
    """`acc / l_i`. A head's sink takes its share of `l_i`, and adds no value."""
    total = l_i + tl.exp2(sinks * LOG2_E - m_i)
    return acc * tl.div_rn(1.0, tl.maximum(total, 1e-30))
