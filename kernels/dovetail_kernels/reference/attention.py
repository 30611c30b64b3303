"""Attention over one whole sequence, in float64 and on dense tensors."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from dovetail_kernels.interface.attention import Heads, Rotary
from dovetail_kernels.interface.rowwise import Norm
from dovetail_kernels.kv_pages import MAX_CODE, MAX_SCALE, MIN_SCALE, SCALE_DTYPE
from dovetail_kernels.reference.linear import round_to_bf16
from dovetail_kernels.reference.rowwise import rms_norm

# Under `fast`, a softmax advances in spans, and starts afresh in each segment.
_SPAN = 128
_SEGMENT = 512


def rope(qkv: Tensor, heads: Heads, rotary: Rotary) -> tuple[Tensor, Tensor, Tensor]:
    """Split one whole sequence into queries, keys and values, each `[tokens, heads, dim]`."""
    by_head = qkv.double().unflatten(1, (-1, heads.dim))
    queries, keys, values = by_head.split([heads.query, heads.kv, heads.kv], dim=1)
    queries = _rotate(_normalise(queries, rotary.query_norm), rotary)
    keys = _rotate(_normalise(keys, rotary.key_norm), rotary)
    return queries, keys, _normalise(values, rotary.value_norm)


def through_fp8(x: Tensor, given: Tensor | None = None) -> Tensor:
    """Keys or values, `[tokens, heads, dim]`, as an FP8 cache gives them back.

    `given` has a checkpoint's scale for each head.
    """
    x = x.float()
    wanted = x.abs().amax(-1, keepdim=True) / MAX_CODE if given is None else given[:, None]
    scales = wanted.clamp(MIN_SCALE, MAX_SCALE).to(SCALE_DTYPE).float()
    codes = (x / scales).clamp(-MAX_CODE, MAX_CODE).to(torch.float8_e4m3fn)
    return codes.double() * scales.double()


def causal(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    window: int | None,
    scale: float | None = None,
    sinks: Tensor | None = None,
    *,
    rounded: bool = False,
    horizons: Tensor | None = None,
) -> Tensor:
    """Causal attention over one whole sequence, to `[tokens, heads * dim]`.

    With `horizons`, each token also sees the later ones up to the position given for it.

    With `rounded`, all factors are rounded to bf16 as `fast` rounds them for a bf16 cache: the
    scaled queries, the keys, the values, and the softmax's weights before they are normalised.
    """
    position = torch.arange(len(queries), device=queries.device)
    age = position[:, None] - position[None, :]
    last_seen = position if horizons is None else horizons
    masked = (position[None, :] > last_seen[:, None]) | (age >= (window or len(queries)))
    scores = _scores(queries, keys, scale, rounded).masked_fill(masked, -torch.inf)
    return _average(scores, values, sinks, rounded)


def bidirectional(
    queries: Tensor, keys: Tensor, values: Tensor, *, rounded: bool = False
) -> Tensor:
    """The same as `causal`, except that each token sees all."""
    return _average(_scores(queries, keys, None, rounded), values, None, rounded)


def _normalise(x: Tensor, norm: Norm | None) -> Tensor:
    return x if norm is None else rms_norm(x, norm)


def _rotate(x: Tensor, rotary: Rotary) -> Tensor:
    if rotary.table is None:
        return x
    cos, sin = rotary.table[: len(x), None].double().chunk(2, dim=-1)
    low, high = x[..., : rotary.dim].chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, x[..., rotary.dim :]], -1)


def _for_each_query_head(x: Tensor, heads: int, rounded: bool) -> Tensor:
    x = round_to_bf16(x) if rounded else x.double()
    return x.repeat_interleave(heads // x.shape[1], dim=1)


def _scores(queries: Tensor, keys: Tensor, scale: float | None, rounded: bool) -> Tensor:
    """`[heads, queries, keys]`."""
    _, heads, dim = queries.shape
    scale = 1 / math.sqrt(dim) if scale is None else scale
    scaled = round_to_bf16(queries.float() * scale) if rounded else queries.double() * scale
    return torch.einsum("qhd,khd->hqk", scaled, _for_each_query_head(keys, heads, rounded))


def _average(scores: Tensor, values: Tensor, sinks: Tensor | None, rounded: bool) -> Tensor:
    """The values' mean under the softmax of the scores. A sink takes weight, and has no value."""
    peak = scores.amax(-1, keepdim=True)
    if rounded:
        running = _running_peaks(scores)
        weights = round_to_bf16((scores - running).exp()) * (running - peak).exp()
    else:
        weights = (scores - peak).exp()
    total = weights.sum(-1, keepdim=True)
    if sinks is not None:
        total = total + (sinks.double()[:, None, None] - peak).exp()
    values = _for_each_query_head(values, len(scores), rounded)
    return torch.einsum("hqk,khd->qhd", weights / total, values).flatten(1)


def _running_peaks(scores: Tensor) -> Tensor:
    """For each score, the largest from the start of its segment to the end of its span."""
    keys = scores.shape[-1]
    padded = functional.pad(scores, (0, -keys % _SEGMENT), value=-torch.inf)
    of_spans = padded.unflatten(-1, (-1, _SEGMENT // _SPAN, _SPAN)).amax(-1)
    running = of_spans.cummax(-1).values.flatten(-2).repeat_interleave(_SPAN, dim=-1)
    return running[..., :keys].clamp(min=torch.finfo(scores.dtype).min)
