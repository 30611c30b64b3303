"""What the kernels that keep recurrent states share."""

import triton
import triton.language as tl

from dovetail_kernels.interface import recurrent

COLUMNS, KEPT, LOGGED = map(
    tl.constexpr, (recurrent.COLUMNS, recurrent.INPUTS_KEPT, recurrent.MAX_UNSETTLED)
)
ROW, COUNT, START = map(tl.constexpr, (recurrent.ROW, recurrent.COUNT, recurrent.START))
SETTLED, SETTLES = map(tl.constexpr, (recurrent.SETTLED, recurrent.SETTLES))
SOURCE, TARGET = map(tl.constexpr, (recurrent.SOURCE, recurrent.TARGET))


@triton.jit
def kept(
    inputs: tl.tensor, state: tl.tensor, position: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tensor:
    """Where a state keeps an input. The position may be just below zero."""
    return inputs + (state.to(tl.int64) * KEPT + (position + KEPT) % KEPT) * CHANNELS
