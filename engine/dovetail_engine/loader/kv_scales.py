"""A checkpoint's scales for an FP8 KV cache, under the names that quantisers give them."""

import re

from torch import Tensor

from dovetail_engine.protocol.errors import ModelError

KV_SCALES = ".k_scale", ".v_scale"
"""What follows the name of a layer's attention, in the plain names of its two scales."""

_PUBLISHED = re.compile(
    r"(?P<attention>.+\.self_attn)\."
    r"(?:(?:attn\.|[kv]_proj\.|qkv_proj\.)?(?P<of>k|v|kv)_scale|(?P<output>[kv])_proj\.output_scale)"
)
"""compressed-tensors has `k_scale`, ModelOpt `k_proj.k_scale`, and Quark `k_proj.output_scale`."""


def kv_scale_names(name: str) -> list[str]:
    """The plain names of the scales that this tensor holds, if any. `kv_scale` holds both."""
    if not (found := _PUBLISHED.fullmatch(name)):
        return []
    return [f"{found['attention']}.{letter}_scale" for letter in found["of"] or found["output"]]


def for_each_head(name: str, stored: Tensor, heads: int) -> Tensor:
    """A scale for each KV head, from a tensor that has one for each or one for all."""
    scales = stored.flatten().float()
    if len(scales) not in (1, heads):
        problem = f"it has {len(scales)} values, and the layer has {heads} KV heads"
    elif not (scales.isfinite() & (scales > 0)).all():
        problem = "a scale must be positive and finite"
    else:
        return scales.expand(heads)
    raise ModelError(f"{name} cannot scale an FP8 KV cache: {problem}. Set kv_cache_dtype to auto.")
