"""The activation of a gated block, for its own kernel and for the products that apply it."""

import triton
import triton.language as tl


@triton.jit
def apply_gating(gate: tl.tensor, up: tl.tensor, GATING: tl.constexpr) -> tl.tensor:
    """The formula of a `Gating`, in fp32. Its bits are fixed under `enable_fp_fusion=False`."""
    gate = gate.to(tl.float32)
    up = up.to(tl.float32)
    if GATING.limit < float("inf"):
        gate = tl.minimum(gate, GATING.limit)
        up = tl.maximum(tl.minimum(up, GATING.limit), -GATING.limit)
    if GATING.offset != 0:
        up += GATING.offset
    argument = gate * GATING.slope
    if GATING.cubic != 0:
        argument *= 1.0 + GATING.cubic * gate * gate
    return gate / (1.0 + tl.exp(-argument)) * up
