"""From logits to tokens. Every sampling path runs this code, each with its own kernels."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from dovetail_engine.protocol.outputs import TokenEvent, pack_ids
from dovetail_engine.protocol.sampling import CHANGE_ORDER, SETTINGS, SampledToken, SamplingMetadata
from dovetail_kernels.draw import FLOAT_MAX, MAX_CANDIDATES
from dovetail_kernels.interface import Kernels
from dovetail_kernels.interface.sampling import (
    Candidates,
    Changes,
    DrawSettings,
    Masks,
    PenaltyCounts,
)

_FIGURES = 7  # `describe` gives so many tensors.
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
    def truncated(self) -> dict[int, SamplingMetadata]:
        """The rows that report on the distribution that their tokens are drawn from."""
        return {row: metadata for row, metadata in self.metadata.items() if metadata.truncated}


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


def _best(kernels: Kernels, logits: Tensor, count: int) -> Candidates:
    """The kernel finds only so many at once. Those are then struck out, and it runs again."""
    rounds = [kernels.sampling.top_k(logits, min(count, MAX_CANDIDATES))]
    for found in range(MAX_CANDIDATES, count, MAX_CANDIDATES):
        # A row with the id -1 has nothing left, so striking out its token 0 changes nothing.
        logits.scatter_(1, rounds[-1].ids.clamp(min=0), -math.inf)
        rounds.append(kernels.sampling.top_k(logits, min(count - found, MAX_CANDIDATES)))
    if len(rounds) == 1:
        return rounds[0]
    return Candidates(*(torch.cat(parts, 1) for parts in zip(*rounds, strict=True)))


def describe(
    kernels: Kernels, logits: Tensor, tokens: Tensor, alternatives: int | None
) -> list[Tensor]:
    """What `described_event` needs of each row and its token. This overwrites `logits`.

    `alternatives` is None if no row wants logprobs, and then the count of likelier tokens is a
    placeholder that nothing reads.
    """
    chosen = logits.gather(1, tokens.clamp(min=0)[:, None])[:, 0]
    summary = kernels.sampling.summarise(logits)
    likelier = chosen if alternatives is None else kernels.comparisons.count_above(logits, chosen)
    return [chosen, likelier, *summary, *_best(kernels, logits, alternatives or 1)]


def draw(
    kernels: Kernels, raw: Tensor, edited: Tensor | None, batch: SamplingBatch
) -> list[Tensor]:
    """The tokens, and the figures of the described and the truncated rows, all on the device.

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
    drawn = [tokens]
    if kept is not None:
        chosen = _select(kernels, tokens, [*described])
        drawn += describe(kernels, kept, chosen, _most_alternatives(described.values()))
        del kept  # The truncated rows' copy can take its memory.
    if truncated := batch.truncated:
        drawn += _describe_truncated(kernels, edited, tokens, batch.settings, truncated)
    return drawn


def _describe_truncated(
    kernels: Kernels,
    edited: Tensor,
    tokens: Tensor,
    settings: np.ndarray,
    truncated: dict[int, SamplingMetadata],
) -> list[Tensor]:
    """The figures of these rows if any is processed, and then the masks of those that want one.

    Both are read from the same weights, so a mask is exactly the support of the logprobs.
    """
    rows = [*truncated]
    weights = copy_rows(kernels, edited, rows)
    chosen = _select(kernels, tokens, rows)
    uploaded = draw_settings(kernels, SamplingBatch(settings[rows], {}))
    kernels.sampling.truncate(weights, uploaded, chosen)
    masks = []
    if masked := [place for place, row in enumerate(truncated.values()) if row.sampling_mask]:
        wanted = weights if len(masked) == len(rows) else copy_rows(kernels, weights, masked)
        masks.append(kernels.comparisons.flag_above(wanted, -math.inf))
    alternatives = _most_alternatives(row for row in truncated.values() if row.processed)
    if alternatives is None:
        return masks
    return [*describe(kernels, weights, chosen, alternatives), *masks]


def _most_alternatives(rows: Iterable[SamplingMetadata]) -> int | None:
    return max((row.logprobs for row in rows if row.logprobs is not None), default=None)


def _select(kernels: Kernels, tokens: Tensor, rows: list[int]) -> Tensor:
    (index,) = kernels.runtime.upload([np.array(rows, np.int64)])
    return tokens.index_select(0, index)


def described_event(
    figures: Sequence[np.ndarray], row: int, token: int, alternatives: int | None
) -> TokenEvent:
    """One row's event, from the arrays that `describe` gave. With None, it has no logprobs."""
    logit, likelier, peak, logsumexp, entropy = (array[row].item() for array in figures[:-2])

    def logprob(logit: float) -> float:
        value = min(logit, FLOAT_MAX) - logsumexp
        return min(value, 0.0) if value > LOGPROB_FLOOR else LOGPROB_FLOOR

    top1_probability = math.exp(logprob(peak))
    if alternatives is None:
        return TokenEvent(token, top1_probability, entropy)
    best_logits, best_ids = (array[row, :alternatives].tolist() for array in figures[-2:])
    best = zip(best_ids, best_logits, strict=True)
    top = tuple((other, logprob(value)) for other, value in best if other >= 0)
    # A token that ties with the last alternative and is left out must still rank after it.
    ahead = best_ids.index(token) if token in best_ids else max(likelier, len(top))
    return TokenEvent(token, top1_probability, entropy, logprob(logit), top, rank=ahead + 1)


def sampled_tokens(
    arrays: Sequence[np.ndarray], batch: SamplingBatch, path: str
) -> dict[int, SampledToken]:
    """The result of each row that has metadata or has failed, from the arrays that `draw` gave.

    A row's event holds only what that row asked for, so it does not depend on the batch.
    """
    tokens = arrays[0]
    raw = arrays[1 : 1 + _FIGURES]
    processed = arrays[1 + _FIGURES : 1 + 2 * _FIGURES]  # A processed row is also described.
    masks = arrays[-1]
    sampled = {}
    places = itertools.count()
    truncated_places = itertools.count()
    mask_places = itertools.count()
    for row, metadata in batch.metadata.items():
        event = TokenEvent(token := int(tokens[row]))
        place = next(truncated_places) if metadata.truncated else None
        if metadata.described:
            event = described_event(raw, next(places), token, metadata.logprobs)
        if metadata.processed:
            if place is None:
                top = ((token, 0.0),)[: metadata.logprobs]
                drawn = TokenEvent(token, logprob=0.0, top_logprobs=top, rank=1)
            else:
                drawn = described_event(processed, place, token, metadata.logprobs)
            event = event._replace(
                logprob=drawn.logprob, top_logprobs=drawn.top_logprobs, rank=drawn.rank
            )
        if metadata.sampling_mask:
            ids = [token] if place is None else np.flatnonzero(masks[next(mask_places)].view(bool))
            event = event._replace(sampling_mask=pack_ids(ids))
        if metadata.forced is not None and not metadata.plugins:
            event = event._replace(forced=True)
        origin = "decoded" if metadata.forced is None else "forced"
        sampled[row] = SampledToken(event, None, path, origin)
    for row in (tokens < 0).nonzero()[0].tolist():
        sampled[row] = SampledToken(None, NOTHING_LEFT, path)
    return sampled
