"""The step loop: schedule, run, pick, emit."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from dovetail_engine.decoding.tail import Tail
from dovetail_engine.metrics import EngineMetrics
from dovetail_engine.model.runner import Chunk, ModelRunner
from dovetail_engine.request import Output, Request, TokenEvent
from dovetail_engine.scheduling.capacity import Capacity
from dovetail_engine.scheduling.scheduler import Scheduler, Slice
from dovetail_engine.scheduling.sequence import Sequence
from dovetail_engine.text.vocabulary import Vocabulary

_NEUTRAL: dict[str, Any] = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}


class Engine:
    """Not thread-safe, but for `prepare`: one thread adds, aborts and steps."""

    def __init__(
        self,
        runner: ModelRunner,
        tail: Tail,
        capacity: Capacity,
        vocabulary: Vocabulary,
        sampling_defaults: Mapping[str, Any],
        metrics: EngineMetrics,
    ) -> None:
        self.runner, self.tail = runner, tail
        self.capacity, self.vocabulary, self.metrics = capacity, vocabulary, metrics
        self.scheduler = scheduler = Scheduler(capacity, metrics.preemptions.inc)
        self._defaults = _NEUTRAL | dict(sampling_defaults)
        metrics.waiting.set_function(lambda: len(scheduler.waiting))
        metrics.running.set_function(lambda: len(scheduler.running))
        metrics.kv_usage.set_function(lambda: scheduler.pool.usage)

    @property
    def load(self) -> int:
        """Sequences running or waiting."""
        return len(self.scheduler.running) + len(self.scheduler.waiting)

    def prepare(self, request: Request) -> tuple[Sequence, list[Output]]:
        """Check a request and fold its events, giving the outputs that its client has not had."""
        request.check(self.vocabulary.size, self.capacity.max_model_len)
        unset = {k: v for k, v in self._defaults.items() if getattr(request.params, k) is None}
        request = replace(request, params=replace(request.params, **unset))
        sequence = Sequence(request, self.vocabulary, self.capacity.max_model_len)
        if sequence.max_tokens == 0:
            return sequence, [sequence.end_without_token("length")]
        outputs = [sequence.advance(event) for event in request.events if not sequence.finished]
        return sequence, outputs[request.delivered :]

    def add(self, sequences: Iterable[Sequence]) -> None:
        self.scheduler.waiting.extend(s for s in sequences if not s.finished)

    def abort(self, request_id: str) -> None:
        self.scheduler.abort(request_id)

    def step(self) -> list[Output]:
        slices = self.scheduler.schedule()
        if not slices:
            return []
        try:
            return self._run(slices)
        finally:
            self.scheduler.complete(slices)

    def _run(self, slices: list[Slice]) -> list[Output]:
        self._note_starts(slices)
        chunks = [Chunk(s.tokens[start:stop], start, s.pages) for s, start, stop in slices]
        with self.metrics.forward.time():
            hidden = self.runner.forward(chunks)

        # A sequence that has caught up draws its next token from its last row.
        ready, rows, row = [], [], -1
        for sequence, start, stop in slices:
            row += stop - start
            if stop == len(sequence.tokens):
                ready.append(sequence)
                rows.append(row)
        picks = self.tail.pick(hidden[rows], ready) if ready else []
        return [self._emit(*pair) for pair in zip(ready, picks, strict=True)]

    def _note_starts(self, slices: list[Slice]) -> None:
        for sequence, _, _ in slices:
            if not sequence.started:
                sequence.started = True
                self.metrics.queue_time.observe(time.monotonic() - sequence.arrived_at)
                self.metrics.prompt_tokens.inc(len(sequence.request.prompt))

    def _emit(self, sequence: Sequence, pick: TokenEvent | str) -> Output:
        if isinstance(pick, str):
            return sequence.end_without_token("error", pick)
        output = sequence.advance(pick)
        metrics, now = self.metrics, time.monotonic()
        metrics.generation_tokens.inc()
        if sequence.last_token_at is None:
            metrics.first_token.observe(now - sequence.arrived_at)
        else:
            metrics.inter_token.observe(now - sequence.last_token_at)
        sequence.last_token_at = now
        if output.finish_reason:
            metrics.end_to_end.observe(now - sequence.arrived_at)
            metrics.success[output.finish_reason].inc()
        return output
