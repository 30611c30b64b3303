"""A context is cut into spans at fixed positions, and each span has a softmax of its own.

So the spans can be shared among programs in any way without changing a sum. The first ones are
short, so that a short context fills the GPU. The others are long, so that a long one has few to
merge.
"""

import numpy as np
import triton
import triton.language as tl

SHORT_SPAN = tl.constexpr(128)
LONG_SPAN = tl.constexpr(512)
NO_LIMIT = 1 << 30
_SHORT_CONTEXT = 2048


def long_spans_from(window: int | None) -> int:
    """The position at which the long spans start. In a short window, they never do."""
    return NO_LIMIT if window and window <= _SHORT_CONTEXT else _SHORT_CONTEXT


def host_span_of(positions: np.ndarray, long_from: int) -> np.ndarray:
    short = np.minimum(positions, long_from)
    return short // SHORT_SPAN.value + (positions - short) // LONG_SPAN.value


@triton.jit
def span_of(position: tl.tensor, long_from: tl.tensor) -> tl.tensor:
    short = tl.minimum(position, long_from)
    return short // SHORT_SPAN + (position - short) // LONG_SPAN


@triton.jit
def span_start(span: tl.tensor, long_from: tl.tensor) -> tl.tensor:
    short = tl.minimum(span, long_from // SHORT_SPAN)
    return short * SHORT_SPAN + (span - short) * LONG_SPAN


@triton.jit
def starts_span(position: tl.tensor, long_from: tl.tensor) -> tl.tensor:
    return position & tl.where(position < long_from, SHORT_SPAN - 1, LONG_SPAN - 1) == 0
