"""Shares a step's token budget between the running sequences."""

from dovetail_engine.core.pacing import MIN_PREFILL_ROWS, PrefillPacer
from dovetail_engine.core.sequence import Sequence


class TokenBudget:
    """Decode rows come first, and prompts get the rest. A `pacer` also bounds prompts by time."""

    def __init__(self, max_tokens: int, pacer: PrefillPacer | None) -> None:
        self._max_tokens, self.pacer = max_tokens, pacer

    def share(
        self, ready: list[Sequence], running: list[Sequence], most: int
    ) -> dict[Sequence, int]:
        """How many known tokens each of at most `most` ready sequences computes in this step."""
        decoding = [s for s in ready if len(s.tokens) + s.awaited - s.scheduled == 1]  # `behind`
        chosen = dict.fromkeys(decoding[: min(self._max_tokens, most)], 1)
        if len(decoding) == len(ready):
            return chosen
        prompts, tokens = [s for s in ready if s.behind > 1], self._max_tokens - len(chosen)
        if self.pacer and _would_pause_a_stream(prompts, running):
            dearest = max(_row_work(self.pacer, sequence, 0) for sequence in prompts)
            tokens = min(tokens, self.pacer.rows(dearest))
        return chosen | _share_between_prompts(prompts, tokens, most - len(chosen))

    def work(self, chosen: dict[Sequence, int]) -> int:
        """A step's work as the pacer counts it, or 0 if it has too little prefill to learn from."""
        if not self.pacer or sum(chosen.values()) - len(chosen) < MIN_PREFILL_ROWS // 2:
            return 0
        return sum(rows * _row_work(self.pacer, s, rows // 2) for s, rows in chosen.items())


def _share_between_prompts(prompts: list[Sequence], tokens: int, most: int) -> dict[Sequence, int]:
    """In order, but once a prompt does not fit, shorter ones can take half of what is left."""
    chosen: dict[Sequence, int] = {}
    for index, oldest in enumerate(prompts[:most]):
        if oldest.behind > tokens:
            spare, places = tokens // 2, most - index - 1
            shorter = [sequence for sequence in prompts[index:] if sequence.behind < oldest.behind]
            for sequence in sorted(shorter, key=lambda s: s.behind)[:places]:
                chosen[sequence] = count = min(sequence.behind, spare)
                spare, tokens = spare - count, tokens - count
            chosen[oldest] = tokens
            break
        chosen[oldest] = oldest.behind
        tokens -= oldest.behind
    return {sequence: count for sequence, count in chosen.items() if count}


def _would_pause_a_stream(prompts: list[Sequence], running: list[Sequence]) -> bool:
    """Whether a request that has begun its answer would wait for another request's prefill."""
    prefilling = {sequence.request.id for sequence in prompts}
    return any(s.generated and prefilling != {s.request.id} for s in running)


def _row_work(pacer: PrefillPacer, sequence: Sequence, ahead: int) -> int:
    needs_logits = sequence.behind == 1 or sequence.prompt_scores is not None
    return pacer.row_work(sequence.scheduled + ahead, needs_logits)
