"""Records what the engine has done in its metrics and its trace."""

import itertools
import operator
import time

from dovetail_engine.core.scheduler import ScheduledBatch
from dovetail_engine.core.sequence import Sequence, Timestamps
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.protocol.outputs import EngineOutput, TokenEvent
from dovetail_engine.protocol.sampling import SampledToken
from dovetail_engine.protocol.step import ModelOutput
from dovetail_engine.telemetry.metrics import EngineMetrics
from dovetail_engine.telemetry.trace import Trace, TraceEntry

_last_token_at = operator.attrgetter("last_token_at")


class StatsRecorder:
    def __init__(self, metrics: EngineMetrics, options: EngineOptions) -> None:
        self._metrics = metrics
        self._prefix_cache = options.prefix_cache
        self._trace = Trace(options.trace_file) if options.trace_file else None
        self._traced: list[TraceEntry] = []
        self._generated = 0
        self.traces = self._trace is not None

    def scheduled(self, batch: ScheduledBatch) -> None:
        metrics = self._metrics
        if lengths := [
            len(draft) for s, draft in batch.drafts.items() if s.answer.expected is None
        ]:
            metrics.draft_tokens.inc(sum(lengths))
            for position in range(max(lengths)):
                metrics.drafted_at[position].inc(sum(length > position for length in lengths))
        for sequence in batch.admitted:
            timestamps = sequence.timestamps
            if timestamps.started_at is None:
                timestamps.started_at = time.monotonic()
                metrics.queue_time.observe(timestamps.started_at - timestamps.arrived_at)
                metrics.prompt_tokens.inc(len(sequence.request.prompt))
                metrics.prefix_queries.inc(len(sequence.request.prompt) * self._prefix_cache)
                metrics.prefix_hits.inc(sequence.answer.cached_tokens)

    def sampled(
        self, sequence: Sequence, event: TokenEvent, details: SampledToken | None, verification: str
    ) -> None:
        """Record a token, just before its sequence takes it. A plain row has no `details`."""
        self._time_token(sequence.timestamps)
        self._generated += 1
        if self._trace:
            details = details or SampledToken(event)
            if verification == "accepted" and details.origin == "decoded":
                details = details._replace(origin="draft")
            entry = TraceEntry(sequence.request, sequence.generated, details, verification)
            self._traced.append(entry)

    def accepted(self, position: int) -> None:
        """`position` is the token's place in its draft."""
        self._metrics.accepted_tokens.inc()
        self._metrics.accepted_at[position].inc()

    def passed(self, timestamps: list[Timestamps]) -> None:
        """Record a token of each of these sequences, when there is no trace to write."""
        now = time.monotonic()
        self._generated += len(timestamps)
        for then, group in itertools.groupby(timestamps, _last_token_at):
            alike = [*group]
            if then is not None:
                self._metrics.inter_token.observe(now - then, len(alike))
            for each in alike:
                each.last_token_at = now
                if then is None:
                    self._metrics.first_token.observe(now - each.arrived_at)

    def passed_drafts(self, accepted: list[int]) -> None:
        """Some of the sequences that `passed` also took this many draft tokens, at that moment."""
        if total := sum(accepted):
            metrics = self._metrics
            self._generated += total
            metrics.inter_token.observe(0.0, total)
            metrics.accepted_tokens.inc(total)
            for position in range(max(accepted)):
                metrics.accepted_at[position].inc(sum(count > position for count in accepted))

    def replayed(self, sequence: Sequence, outputs: list[EngineOutput]) -> None:
        """A sequence's newest tokens came from the replay cache. Any thread may call this."""
        self._time_token(sequence.timestamps)
        self._metrics.generation_tokens.inc(len(outputs))
        self._metrics.replayed_tokens.inc(len(outputs))
        if sequence.finished:
            self._metrics.prompt_tokens.inc(len(sequence.request.prompt))
            self.ended(sequence, outputs[-1])
        if self._trace:
            entries = []
            for position, output in enumerate(outputs, sequence.generated - len(outputs)):
                sampled = SampledToken(output.event, path="none", origin="replayed")
                entries.append(TraceEntry(sequence.request, position, sampled))
            self._trace.write(entries, None)

    def ended(self, sequence: Sequence, last: EngineOutput) -> None:
        metrics = self._metrics
        metrics.end_to_end.observe(time.monotonic() - sequence.timestamps.arrived_at)
        metrics.success["length" if last.finish_reason == "length" else "stop"].inc()
        metrics.reasoning_tokens.inc(last.reasoning_tokens)
        if last.thinking_closed_by:
            metrics.thinking_closed[last.thinking_closed_by].inc()

    def stepped(self, result: ModelOutput) -> None:
        metrics = self._metrics
        metrics.generation_tokens.inc(self._generated)
        self._generated = 0
        if not result.error:
            metrics.forward.observe(result.forward_seconds)
        if result.gather_seconds:
            metrics.gather.inc(result.gather_seconds)
        for path, timing in result.sample_timings.items():
            metrics.sample[path].observe(timing.sample_seconds)
            if timing.sampled_rows:
                metrics.copy[path].observe(timing.copy_seconds)
                metrics.copy_bytes[path].inc(timing.copy_bytes)
                metrics.sampled_rows[path].inc(timing.sampled_rows)
        for index, stage in enumerate(result.stage_timings):
            metrics.record_stage(index, stage)
        if self._trace:
            self._trace.write(self._traced, result)
            self._traced = []

    def _time_token(self, timestamps: Timestamps) -> None:
        now = time.monotonic()
        if timestamps.last_token_at is None:
            self._metrics.first_token.observe(now - timestamps.arrived_at)
        else:
            self._metrics.inter_token.observe(now - timestamps.last_token_at)
        timestamps.last_token_at = now
