"""Lets the last of several programs finish their common work, which saves a second launch.

Each program stores its part and counts itself in. The last to arrive reads all the parts in a fixed
order, so the result does not depend on which one that is. No program waits for another.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_FEWEST_COUNTERS = 1 << 16


class ArrivalCounters:
    """They are zero between launches, so all the kernels on a stream can share them."""

    def __init__(self, device: torch.device) -> None:
        # Outgrown buffers are kept, because graphs hold their addresses.
        self._buffers = [torch.zeros(_FEWEST_COUNTERS, dtype=torch.int32, device=device)]

    def take(self, count: int) -> Tensor:
        """At least `count` int32 zeros."""
        newest = self._buffers[-1]
        if count > len(newest):
            self._buffers.append(newest.new_zeros(triton.next_power_of_2(count)))
        return self._buffers[-1]


@triton.jit
def arrives_last(counter_ptr: tl.tensor, num_programs: int) -> tl.tensor:
    """Count this program in. The last one sets the counter back to zero.

    It must load the others' parts with `cache_modifier=".cg"`, since its L1 cache may be stale.
    """
    # One thread does the atomic, so the barrier puts all the threads' stores before its release.
    tl.debug_barrier()
    is_last = tl.atomic_add(counter_ptr, 1, sem="acq_rel", scope="gpu") == num_programs - 1
    tl.store(counter_ptr, 0, mask=is_last)
    return is_last
