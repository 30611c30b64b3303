"""From logits and plans to tokens. Every path runs this code, each with its own kernels."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from dovetail_engine.protocol.outputs import TokenEvent
from dovetail_engine.protocol.sampling import STAGES, SampledToken, SamplingMetadata
from dovetail_kernels.draw import FLOAT_MAX, Changes, DrawSettings, Masks
from dovetail_kernels.interface import Kernels, Weight

LOGPROB_FLOOR = -9999.0
NOTHING_LEFT = "No token can be drawn: every one is masked, or its logit is not a number."


def _settings(kernels: Kernels, plans: Sequence[SamplingMetadata]) -> DrawSettings:
    floats = np.array([(p.temperature, p.top_p, p.min_p) for p in plans], np.float64)
    integers = np.array([(p.top_k, p.seed, p.counter) for p in plans], np.int64)
    return DrawSettings(*kernels.upload([*floats.T.copy(), *integers.T.copy()]))


def _masks(kernels: Kernels, plans: Sequence[SamplingMetadata]) -> Masks | None:
    bits = [plan.mask for plan in plans if plan.mask is not None]
    if not bits:
        return None
    masked = np.array([plan.mask is not None for plan in plans])
    of_row = np.where(masked, masked.cumsum() - 1, -1).astype(np.int32)
    return Masks(*kernels.upload([np.stack(bits), of_row]))


def apply_edits(kernels: Kernels, logits: Tensor, plans: Sequence[SamplingMetadata]) -> None:
    if masks := _masks(kernels, plans):
        kernels.mask(logits, masks)
    for stage in STAGES:
        changes = {row: p.changes[stage] for row, p in enumerate(plans) if stage in p.changes}
        if changes:
            counts = [len(change.ids) for change in changes.values()]
            shifts = [np.broadcast_to(c.shift, c.ids.shape) for c in changes.values()]
            columns = [
                np.repeat(np.array([*changes], np.int32), counts),
                np.concatenate([change.ids for change in changes.values()]),
                np.repeat(np.array([c.penalty for c in changes.values()], np.float32), counts),
                np.concatenate(shifts, dtype=np.float32),
            ]
            kernels.change(logits, Changes(*kernels.upload(columns)))


def with_edits(kernels: Kernels, raw: Tensor, plans: Sequence[SamplingMetadata]) -> Tensor:
    """The edited logits: `raw` itself, unless it is still to be described."""
    edited = any(plan.mask is not None or plan.changes for plan in plans)
    logits = raw.clone() if edited and any(plan.described for plan in plans) else raw
    apply_edits(kernels, logits, plans)
    return logits


def _with_forced(kernels: Kernels, tokens: Tensor, plans: Sequence[SamplingMetadata]) -> Tensor:
    if all(plan.forced is None for plan in plans):
        return tokens
    (forced,) = kernels.upload([np.array([-1 if p.forced is None else p.forced for p in plans])])
    return forced.where(forced >= 0, tokens)


def describe(kernels: Kernels, raw: Tensor, tokens: Tensor, alternatives: int) -> list[Tensor]:
    """What `Described` needs of each raw row and its token."""
    chosen = raw.gather(1, tokens.clamp(min=0)[:, None])[:, 0]
    return [chosen, *kernels.summarise(raw), *kernels.top_k(raw, max(alternatives, 1))]


def draw(
    kernels: Kernels, raw: Tensor, edited: Tensor, plans: Sequence[SamplingMetadata]
) -> list[Tensor]:
    """The tokens, then their descriptions if any row wants one. All are still on the device."""
    tokens = _with_forced(kernels, kernels.sample(edited, _settings(kernels, plans)), plans)
    wanted = [plan.logprobs or 0 for plan in plans if plan.described]
    return [tokens, *describe(kernels, raw, tokens, max(wanted))] if wanted else [tokens]


def draw_fused(
    kernels: Kernels, hidden: Tensor, head: Weight, size: int, plans: Sequence[SamplingMetadata]
) -> list[Tensor]:
    """`draw`, for rows that each need only a few candidates, with no logits made."""
    k = max(plan.candidates or 1 for plan in plans)
    candidates, _ = kernels.head_topk(hidden, head, size, k, _masks(kernels, plans))
    return [kernels.sample_candidates(candidates, _settings(kernels, plans))]


class Described(NamedTuple):
    """One row of what `describe` gives."""

    logit: float
    peak: float
    logsumexp: float
    entropy: float
    best_logits: list[float]
    best_ids: list[int]

    def event(self, token: int, alternatives: int) -> TokenEvent:
        def logprob(logit: float) -> float:
            value = min(logit, FLOAT_MAX) - self.logsumexp
            return min(value, 0.0) if value > LOGPROB_FLOOR else LOGPROB_FLOOR

        best = zip(self.best_ids[:alternatives], self.best_logits, strict=False)
        top = tuple((other, logprob(logit)) for other, logit in best if other >= 0)
        return TokenEvent(
            token, math.exp(logprob(self.peak)), self.entropy, logprob(self.logit), top
        )


def descriptions(arrays: Sequence[np.ndarray]) -> list[Described]:
    return [Described(*row) for row in zip(*(array.tolist() for array in arrays), strict=True)]


def picks_from(
    arrays: Sequence[np.ndarray], plans: Sequence[SamplingMetadata], path: str
) -> list[SampledToken]:
    """A row's event holds only what that row asked for, so it does not depend on the batch."""
    described, picks = descriptions(arrays[1:]), []
    for row, (token, plan) in enumerate(zip(arrays[0].tolist(), plans, strict=True)):
        if token < 0:
            picks.append(SampledToken(None, NOTHING_LEFT, path))
            continue
        event = (
            described[row].event(token, plan.logprobs or 0) if plan.described else TokenEvent(token)
        )
        if plan.logprobs is None:
            event = event._replace(logprob=None)
        picks.append(
            SampledToken(event, None, path, "decoded" if plan.forced is None else "forced")
        )
    return picks
