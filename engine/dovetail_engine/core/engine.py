"""The step loop: schedule, run, pick, emit."""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch

from dovetail_engine.cache.capacity import Capacity
from dovetail_engine.core.planner import Planner
from dovetail_engine.core.replay import ReplayCache, replay_key
from dovetail_engine.core.scheduler import Scheduler
from dovetail_engine.core.sequence import Sequence
from dovetail_engine.core.stats import StatsRecorder
from dovetail_engine.core.step import Step
from dovetail_engine.executor.pipeline import LaterStages, Pipeline, Split, Unsplit
from dovetail_engine.protocol.errors import OUT_OF_DEVICE_MEMORY
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.protocol.outputs import EngineOutput
from dovetail_engine.protocol.params import SAMPLING_DEFAULTS
from dovetail_engine.protocol.request import Request
from dovetail_engine.protocol.sampling import SampledToken
from dovetail_engine.sampling.rules.factory import RuleFactory
from dovetail_engine.telemetry.metrics import EngineMetrics
from dovetail_engine.text.vocabulary import Vocabulary
from dovetail_engine.worker.worker import Worker


class Engine:
    """Not thread-safe, but for `prepare`: one thread adds, aborts and steps."""

    def __init__(
        self,
        stage: Worker,
        later: LaterStages | None,
        capacity: Capacity,
        vocabulary: Vocabulary,
        sampling_defaults: Mapping[str, Any],
        options: EngineOptions,
        metrics: EngineMetrics,
    ) -> None:
        self.stage, self.capacity = stage, capacity
        self.vocabulary, self.metrics = vocabulary, metrics
        self._pipeline: Pipeline = Split(stage, later, options.stages) if later else Unsplit(stage)
        self._in_flight: deque[Step] = deque()
        self._rulebook = RuleFactory(vocabulary, options)
        self._planner = Planner(self._rulebook, options)
        self._defaults = SAMPLING_DEFAULTS | dict(sampling_defaults)
        self._ledger = StatsRecorder(metrics, options)
        replay_bytes = int(options.replay_cache_mb * 2**20)
        self._replay = ReplayCache(replay_bytes) if replay_bytes else None
        self.scheduler = scheduler = Scheduler(
            capacity, options, on_preempt=metrics.preemptions.inc, on_leave=self._remember
        )
        metrics.waiting.set_function(lambda: len(scheduler.waiting))
        metrics.running.set_function(lambda: len(scheduler.running))
        metrics.kv_usage.set_function(lambda: scheduler.pool.usage)

    @property
    def load(self) -> int:
        """Sequences running or waiting."""
        return len(self.scheduler.running) + len(self.scheduler.waiting)

    def prepare(self, request: Request) -> tuple[Sequence, list[EngineOutput]]:
        """Check a request and fold its events, giving the outputs that its client has not had."""
        request.check(self.vocabulary.size, self.capacity.max_model_len)
        self._planner.plugins.check(request.params)
        unset = {k: v for k, v in self._defaults.items() if getattr(request.params, k) is None}
        request = replace(request, params=replace(request.params, **unset))
        sequence = Sequence(request, self._rulebook, self.capacity.max_model_len)
        if sequence.prompt_scores is not None:
            return sequence, []  # Its first output needs the prompt's scores, which no event holds.
        if sequence.max_tokens == 0:
            return sequence, [sequence.end_without_token("length")]
        outputs = sequence.fold(request.events)[request.delivered :]
        return sequence, outputs + self._replay_rest(sequence)

    def add(self, sequences: Iterable[Sequence]) -> None:
        self.scheduler.waiting.extend(s for s in sequences if not s.finished)

    def abort(self, request_id: str) -> None:
        self.scheduler.abort(request_id)

    def step(self) -> list[EngineOutput]:
        """Fill the pipeline, then see its oldest step through."""
        while len(self._in_flight) < self._pipeline.depth and (slices := self.scheduler.schedule()):
            self._ledger.scheduled(slices)
            self._in_flight.append(Step(slices, self._planner))
            self._pipeline.submit(self._in_flight[-1])
        if not self._in_flight:
            return []
        step, outputs, succeeded = self._in_flight.popleft(), list[EngineOutput](), False
        try:
            self._collect(step, outputs)
            succeeded = True
        except torch.OutOfMemoryError:
            unfinished = [s for s, *_ in step.slices if not s.finished]
            outputs += [s.end_without_token("error", OUT_OF_DEVICE_MEMORY) for s in unfinished]
        finally:
            self.scheduler.complete(step.slices, succeeded)
        return outputs

    def _collect(self, step: Step, outputs: list[EngineOutput]) -> None:
        result = self._pipeline.collect()
        step.keep_scores(result.drawn.scores)
        for sequence, _, stop, _ in step.slices:
            if sequence.max_tokens == 0 and stop == len(sequence.tokens):
                outputs.append(sequence.end_without_token("length"))
                self._ledger.ended(sequence, outputs[-1])
        outputs += (self._commit(*standing) for standing in step.verify(result.drawn.picks))
        if step.open_rows:
            draw = self._pipeline.revisit(step.open_rows)
            while draws := step.draws():
                outputs += (self._commit(*standing) for standing in step.verify(draw(draws)))
        self.scheduler.record_cost(step.rows, result.forward_seconds)
        self._ledger.stepped(result)

    def _commit(self, sequence: Sequence, pick: SampledToken) -> EngineOutput:
        if pick.event is None:
            return sequence.end_without_token("error", pick.error)
        self._ledger.picked(sequence, pick)
        output = sequence.advance(pick.event)
        if output.finish_reason:
            self._ledger.ended(sequence, output)
        return output

    def _replay_rest(self, sequence: Sequence) -> list[EngineOutput]:
        """Go on with the cache's events, just as with those that came with the request."""
        if self._replay is None or sequence.finished:
            return []
        sequence.replay_key = key = replay_key(sequence.request, sequence.thinking_budget)
        if key is None:
            return []
        cached, sequence.events = self._replay.find(key), list(sequence.request.events)
        if cached[: sequence.generated] != sequence.events:
            return []
        if outputs := sequence.fold(cached[sequence.generated :]):
            self._ledger.replayed(sequence, outputs)
        if sequence.finished:
            return [o._replace(cached_tokens=len(sequence.request.prompt)) for o in outputs]
        return outputs

    def _remember(self, sequence: Sequence) -> None:
        """An answer that was cut off is kept too: its client is likely to ask again."""
        if self._replay and sequence.replay_key and sequence.events:
            self._replay.keep(sequence.replay_key, sequence.events)
