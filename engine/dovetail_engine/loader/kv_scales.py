"""A checkpoint's scales for an FP8 KV cache, under the names that quantisers give them."""

from torch import Tensor

from dovetail_engine.protocol.errors import ModelError

KV_SCALES = ".k_scale", ".v_scale"
"""What follows the name of a layer's attention, in the plain names of its two scales."""

_PUBLISHED = {
    "k_scale": "k",  # compressed-tensors
    "v_scale": "v",
    "k_proj.k_scale": "k",  # ModelOpt
    "v_proj.v_scale": "v",
    "qkv_proj.k_scale": "k",
    "qkv_proj.v_scale": "v",
    "k_proj.output_scale": "k",  # Quark
    "v_proj.output_scale": "v",
    "attn.k_scale": "k",  # vLLM
    "attn.v_scale": "v",
    "kv_scale": "kv",  # AutoFP8
}
"""Whether a tensor in a layer's attention scales the keys, the values or both."""


def kv_scale_names(name: str) -> list[str]:
    """The plain names of the scales that this tensor holds, if any."""
    layer, _, inner = name.partition(".self_attn.")
    return [f"{layer}.self_attn.{letter}_scale" for letter in _PUBLISHED.get(inner, "")]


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
