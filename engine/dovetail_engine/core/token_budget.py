"""Shares a step's token budget between the running sequences."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping

from dovetail_engine.core.pacing import MIN_PREFILL_ROWS, PrefillPacer
from dovetail_engine.core.sequence import Sequence, priority_of

Limits = Mapping[Sequence, int]
"""The most tokens that some sequences can compute, while their images are still being read."""


class TokenBudget:
    """Within each priority, decode rows come first and prompts get the rest.

    A `pacer` also bounds prompts by time, for the sake of streams that are at least as urgent.

    With `two_way`, no chunk ends inside an image's run, whose tokens must all see each other.
    """

    def __init__(self, max_tokens: int, pacer: PrefillPacer | None, two_way: bool = False) -> None:
        self._two_way = two_way
        self._max_tokens = max_tokens
        self.pacer = pacer

    def share(
        self, ready: list[Sequence], running: list[Sequence], most: int, limits: Limits
    ) -> dict[Sequence, int]:
        """How many known tokens each of at most `most` ready sequences computes in this step."""
        chosen: dict[Sequence, int] = {}
        if limits:
            ready = [sequence for sequence in ready if limits.get(sequence) != 0]
        alike = not ready or ready[0].priority == ready[-1].priority
        levels = [ready] if alike else [[*g] for _, g in itertools.groupby(ready, priority_of)]
        for level in levels:
            tokens = self._max_tokens - sum(chosen.values())
            chosen |= self._share_level(level, running, tokens, most - len(chosen), limits)
        return chosen

    def _share_level(
        self, ready: list[Sequence], running: list[Sequence], tokens: int, most: int, limits: Limits
    ) -> dict[Sequence, int]:
        # This spells out `s.behind == 1`, to save a call for each sequence.
        decoding = [
            s for s in ready if len(s.tokens) + s.progress.awaited - s.progress.scheduled == 1
        ]
        chosen = dict.fromkeys(decoding[: min(tokens, most)], 1)
        if len(decoding) == len(ready):
            return chosen
        prompts = [s for s in ready if s.behind > 1]
        wanted = {sequence: limits.get(sequence, sequence.behind) for sequence in prompts}
        room = tokens = tokens - len(chosen)
        if self.pacer and _would_pause_a_stream(prompts, running):
            dearest = max(_row_work(self.pacer, sequence, 0) for sequence in prompts)
            tokens = min(tokens, self.pacer.rows(dearest))
        chunks = _share_between_prompts(wanted, tokens, most - len(chosen))
        if self._two_way and most > len(chosen):
            chunks = _with_whole_runs(chunks, prompts[0], room)
        return chosen | chunks

    def work(self, chosen: dict[Sequence, int]) -> int:
        """A step's work as the pacer counts it, or 0 if it has too little prefill to learn from."""
        if not self.pacer or sum(chosen.values()) - len(chosen) < MIN_PREFILL_ROWS // 2:
            return 0
        return sum(rows * _row_work(self.pacer, s, rows // 2) for s, rows in chosen.items())


class EncoderBudget(TokenBudget):
    """An encoder reads each text whole. Requests of one priority take turns, a text at a time."""

    def share(
        self, ready: list[Sequence], running: list[Sequence], most: int, limits: Limits
    ) -> dict[Sequence, int]:
        turns: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
        chosen: dict[Sequence, int] = {}
        tokens = self._max_tokens
        for sequence in sorted(ready, key=lambda s: (s.priority, next(turns[s.request.id]))):
            if sequence.behind <= tokens or not chosen:
                chosen[sequence] = sequence.behind
                tokens -= sequence.behind
        return chosen


def _share_between_prompts(wanted: Limits, tokens: int, most: int) -> dict[Sequence, int]:
    """In order, but once a prompt does not fit, shorter ones can take half of what is left."""
    chosen: dict[Sequence, int] = {}
    prompts = list(wanted)
    for index, oldest in enumerate(prompts[:most]):
        if wanted[oldest] > tokens:
            spare = tokens // 2
            places = most - index - 1
            shorter = [
                sequence for sequence in prompts[index:] if wanted[sequence] < wanted[oldest]
            ]
            for sequence in sorted(shorter, key=wanted.__getitem__)[:places]:
                chosen[sequence] = count = min(wanted[sequence], spare)
                spare = spare - count
                tokens = tokens - count
            chosen[oldest] = tokens
            break
        chosen[oldest] = wanted[oldest]
        tokens -= wanted[oldest]
    return {sequence: count for sequence, count in chosen.items() if count}


def _with_whole_runs(
    chunks: dict[Sequence, int], oldest: Sequence, room: int
) -> dict[Sequence, int]:
    """Cut each chunk back to the start of the run in which it ends.

    If that leaves the oldest prompt nothing, its run takes the step, whatever the pacer allows.
    """
    start = oldest.progress.scheduled
    if (run := oldest.images.run_at(start)) and chunks.get(oldest, 0) < run.end - start <= room:
        return {oldest: run.end - start}
    whole = {}
    for sequence, count in chunks.items():
        start = sequence.progress.scheduled
        run = sequence.images.run_at(start + count)
        if (count := min(count, run.start - start) if run else count) > 0:
            whole[sequence] = count
    return whole


def _would_pause_a_stream(prompts: list[Sequence], running: list[Sequence]) -> bool:
    """Whether a request that has begun its answer would wait for another request's prefill."""
    prefilling = {sequence.request.id for sequence in prompts}
    streams = (s for s in running if s.generated and s.priority <= prompts[0].priority)
    return any(prefilling != {stream.request.id} for stream in streams)


def _row_work(pacer: PrefillPacer, sequence: Sequence, ahead: int) -> int:
    needs_logits = sequence.behind == 1 or sequence.answer.prompt_scores is not None
    return pacer.row_work(sequence.progress.scheduled + ahead, needs_logits)
