"""What the kernels that keep recurrent states share."""

import triton
import triton.language as tl

from dovetail_kernels.interface import recurrent

INPUTS_KEPT = tl.constexpr(recurrent.INPUTS_KEPT)
MAX_UNSETTLED = tl.constexpr(recurrent.MAX_UNSETTLED)

# The columns of `StateBatch.sequences`.
COLUMNS = tl.constexpr(recurrent.COLUMNS)
ROW = tl.constexpr(recurrent.ROW)
COUNT = tl.constexpr(recurrent.COUNT)
START = tl.constexpr(recurrent.START)
SETTLED = tl.constexpr(recurrent.SETTLED)
SETTLES = tl.constexpr(recurrent.SETTLES)
SOURCE = tl.constexpr(recurrent.SOURCE)
TARGET = tl.constexpr(recurrent.TARGET)


@triton.jit
def ring_slot(
    ring_ptrs: tl.tensor, state: tl.tensor, position: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Where a `[states, INPUTS_KEPT, WIDTH]` ring keeps a position, which may be just below 0."""
    slot = state.to(tl.int64) * INPUTS_KEPT + (position + INPUTS_KEPT) % INPUTS_KEPT
    return ring_ptrs + slot * WIDTH
