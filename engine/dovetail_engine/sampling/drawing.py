"""From logits to tokens. Every sampling path runs this code, each with its own kernels."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from dovetail_engine.protocol.outputs import TokenEvent
from dovetail_engine.protocol.sampling import CHANGE_ORDER, SETTINGS, SampledToken, SamplingMetadata
from dovetail_kernels.draw import FLOAT_MAX
from dovetail_kernels.interface import Kernels
from dovetail_kernels.interface.sampling import Changes, DrawSettings, Masks, PenaltyCounts

_FIGURES = 6  # `describe` gives so many tensors.
LOGPROB_FLOOR = -9999.0
NOTHING_LEFT = "No token can be drawn: every one is masked, or its logit is not a number."


class SamplingBatch(NamedTuple):
    """The settings of some rows of logits, and the metadata of those that are not plain."""

    settings: np.ndarray
    metadata: dict[int, SamplingMetadata]
    """By row, in ascending order."""
    penalties: PenaltyCounts | None = None
    """From the request slots, if any row has penalties."""
    suppressed: Changes | None = None
    """The bans that the checkpoint puts on every row."""
    uploaded: DrawSettings | None = None
    """The settings, if they are on the device already."""

    @classmethod
    def of(cls, rows: Sequence[SamplingMetadata]) -> Self:
        return cls(np.array([row.settings for row in rows], SETTINGS), dict(enumerate(rows)))

    @property
    def described(self) -> dict[int, SamplingMetadata]:
        """The rows whose raw distribution must be summarised."""
        return {row: metadata for row, metadata in self.metadata.items() if metadata.described}

    @property
    def processed(self) -> list[int]:
        """The rows whose logprobs need the distribution that their tokens are drawn from."""
        return [row for row, m in self.metadata.items() if m.processed and m.forced is None]


def copy_rows(kernels: Kernels, logits: Tensor, rows: Sequence[int] | np.ndarray) -> Tensor:
    """The copy keeps the stride of `logits`. For another, Triton could compile kernels anew."""
    return kernels.runtime.copy_rows(logits, np.array(rows, np.int64))


def draw_settings(kernels: Kernels, batch: SamplingBatch) -> DrawSettings:
    if batch.uploaded:
        return batch.uploaded
    columns = [np.ascontiguousarray(batch.settings[name]) for name in DrawSettings._fields]
    return DrawSettings(*kernels.runtime.upload(columns))


def _masks(kernels: Kernels, batch: SamplingBatch) -> Masks | None:
    masks = {row: m.mask for row, m in batch.metadata.items() if m.mask is not None}
    if not masks:
        return None
    of_row = np.full(len(batch.settings), -1, np.int32)
    of_row[[*masks]] = range(len(masks))
    bits, mask_of_row = kernels.runtime.upload([np.stack([*masks.values()]), of_row])
    return Masks(bits, mask_of_row)


def apply_edits(kernels: Kernels, logits: Tensor, batch: SamplingBatch) -> None:
    if masks := _masks(kernels, batch):
        kernels.sampling.mask(logits, masks)
    if batch.suppressed:
        kernels.sampling.change(logits, batch.suppressed)
    for kind in CHANGE_ORDER:
        if kind == "penalties" and batch.penalties:
            kernels.sampling.penalise(logits, batch.penalties)
        changes = {row: m.changes[kind] for row, m in batch.metadata.items() if kind in m.changes}
        if changes:
            counts = [len(change.ids) for change in changes.values()]
            shifts = [np.broadcast_to(c.shift, c.ids.shape) for c in changes.values()]
            columns = [
                np.repeat(np.array([*changes], np.int32), counts),
                np.concatenate([change.ids for change in changes.values()]),
                np.repeat(np.array([c.penalty for c in changes.values()], np.float32), counts),
                np.concatenate(shifts, dtype=np.float32),
            ]
            kernels.sampling.change(logits, Changes(*kernels.runtime.upload(columns)))


def _with_forced(kernels: Kernels, tokens: Tensor, batch: SamplingBatch) -> Tensor:
    forced = {row: m.forced for row, m in batch.metadata.items() if m.forced is not None}
    if not forced:
        return tokens
    column = np.full(len(tokens), -1, np.int64)
    column[[*forced]] = [*forced.values()]
    (forced_tokens,) = kernels.runtime.upload([column])
    return forced_tokens.where(forced_tokens >= 0, tokens)


def describe(kernels: Kernels, raw: Tensor, tokens: Tensor, alternatives: int) -> list[Tensor]:
    """What `described_event` needs of each raw row and its token."""
    chosen = raw.gather(1, tokens.clamp(min=0)[:, None])[:, 0]
    return [
        chosen,
        *kernels.sampling.summarise(raw),
        *kernels.sampling.top_k(raw, max(alternatives, 1)),
    ]


def draw(
    kernels: Kernels, raw: Tensor, edited: Tensor | None, batch: SamplingBatch
) -> list[Tensor]:
    """The tokens, and the figures of the described and the processed rows, all on the device.

    Without `edited`, the edits are applied here, to `raw` in place. Only the described rows are
    copied and summarised, so one that wants logprobs adds no work for the others.
    """
    described = batch.described
    kept = copy_rows(kernels, raw, [*described]) if described else None
    if edited is None:
        apply_edits(kernels, edited := raw, batch)
    tokens = _with_forced(
        kernels, kernels.sampling.sample(edited, draw_settings(kernels, batch)), batch
    )
    if kept is None:
        return [tokens]
    alternatives = max(row.logprobs or 0 for row in described.values())
    figures = describe(kernels, kept, _select(kernels, tokens, [*described]), alternatives)
    if rows := batch.processed:
        weights = copy_rows(kernels, edited, rows)
        chosen = _select(kernels, tokens, rows)
        settings = draw_settings(kernels, SamplingBatch(batch.settings[rows], {}))
        kernels.sampling.truncate(weights, settings, chosen)
        figures += describe(kernels, weights, chosen, alternatives)
    return [tokens, *figures]


def _select(kernels: Kernels, tokens: Tensor, rows: list[int]) -> Tensor:
    (index,) = kernels.runtime.upload([np.array(rows, np.int64)])
    return tokens.index_select(0, index)


def described_event(
    figures: Sequence[np.ndarray], row: int, token: int, alternatives: int
) -> TokenEvent:
    """One row's event, from the arrays that `describe` gave."""
    logit, peak, logsumexp, entropy, best_logits, best_ids = (a[row].tolist() for a in figures)

    def logprob(logit: float) -> float:
        value = min(logit, FLOAT_MAX) - logsumexp
        return min(value, 0.0) if value > LOGPROB_FLOOR else LOGPROB_FLOOR

    best = zip(best_ids[:alternatives], best_logits, strict=False)
    top = tuple((other, logprob(value)) for other, value in best if other >= 0)
    return TokenEvent(token, math.exp(logprob(peak)), entropy, logprob(logit), top)


def sampled_tokens(
    arrays: Sequence[np.ndarray], batch: SamplingBatch, path: str
) -> dict[int, SampledToken]:
    """The result of each row that has metadata or has failed, from the arrays that `draw` gave.

    A row's event holds only what that row asked for, so it does not depend on the batch.
    """
    tokens = arrays[0]
    raw = arrays[1 : 1 + _FIGURES]
    processed = arrays[1 + _FIGURES :]
    sampled = {}
    places = itertools.count()
    processed_places = itertools.count()
    for row, metadata in batch.metadata.items():
        event = TokenEvent(token := int(tokens[row]))
        if metadata.described:
            event = described_event(raw, next(places), token, metadata.logprobs or 0)
            event = event if metadata.logprobs is not None else event._replace(logprob=None)
        if metadata.processed:
            drawn = TokenEvent(
                token, logprob=0.0, top_logprobs=((token, 0.0),)[: metadata.logprobs]
            )
            if metadata.forced is None:
                drawn = described_event(
                    processed, next(processed_places), token, metadata.logprobs or 0
                )
            event = event._replace(logprob=drawn.logprob, top_logprobs=drawn.top_logprobs)
        if metadata.forced is not None and not metadata.plugins:
            event = event._replace(forced=True)
        origin = "decoded" if metadata.forced is None else "forced"
        sampled[row] = SampledToken(event, None, path, origin)
    for row in (tokens < 0).nonzero()[0].tolist():
        sampled[row] = SampledToken(None, NOTHING_LEFT, path)
    return sampled
