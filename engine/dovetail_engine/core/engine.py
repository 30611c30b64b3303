"""The engine: it takes requests, and each step gives tokens."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from dovetail_engine.cache.capacity import Capacity
from dovetail_engine.core.metadata_builder import MetadataBuilder
from dovetail_engine.core.pacing import PrefillPacer
from dovetail_engine.core.replay import ReplayCache
from dovetail_engine.core.scheduler import ScheduledBatch, Scheduler
from dovetail_engine.core.sequence import Sequence
from dovetail_engine.core.stats import StatsRecorder
from dovetail_engine.core.step import Step
from dovetail_engine.core.stop_checks import StopChecks
from dovetail_engine.executor.interface import Executor
from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.lora import BAD_ADAPTER, AdapterRef, AdapterWeights
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.protocol.outputs import EngineOutput
from dovetail_engine.protocol.params import SAMPLING_DEFAULTS, SamplingParams
from dovetail_engine.protocol.request import Request
from dovetail_engine.protocol.step import MAX_DRAFT
from dovetail_engine.sampling.rules.factory import RuleFactory
from dovetail_engine.spec_decode.drafters import DRAFTERS
from dovetail_engine.spec_decode.model_drafter import DraftModel, ModelDrafter
from dovetail_engine.spec_decode.speculator import Speculator
from dovetail_engine.spec_decode.step_cost import StepCost
from dovetail_engine.telemetry.metrics import EngineMetrics
from dovetail_engine.text.vocabulary import Vocabulary
from dovetail_kernels.interface.recurrent import MAX_UNSETTLED


class Engine:
    """One thread adds, aborts and steps. Any thread may call `prepare`."""

    def __init__(
        self,
        executor: Executor,
        capacity: Capacity,
        vocabulary: Vocabulary,
        sampling_defaults: Mapping[str, Any],
        options: EngineOptions,
        metrics: EngineMetrics,
        pacer: PrefillPacer | None = None,
        cost: StepCost | None = None,
        draft_model: DraftModel | None = None,
        load_adapter: Callable[[AdapterRef], AdapterWeights] | None = None,
    ) -> None:
        self._load_adapter = load_adapter
        self.executor = executor
        self.capacity = capacity
        self.vocabulary = vocabulary
        self.metrics = metrics
        self._in_flight: deque[Step] = deque()
        self._async = bool(options.async_scheduling) and executor.max_in_flight == 1
        self._checks = StopChecks(vocabulary, capacity.max_batch_size)
        self._rules = RuleFactory(vocabulary, options)
        self._builder = MetadataBuilder(self._rules.grammars, options)
        overrides = dict(options.override_generation_config or {})
        self._max_new_tokens = overrides.pop("max_new_tokens", None)
        self._defaults = SAMPLING_DEFAULTS | dict(sampling_defaults) | overrides
        self._defaults["logprobs_mode"] = options.logprobs_mode
        self._stats = StatsRecorder(metrics, options)
        replay_bytes = int(options.replay_cache_mb * 2**20)
        self._replay = ReplayCache(replay_bytes) if replay_bytes else None
        drafter = None if options.speculation == "off" else DRAFTERS["ngram"]
        recurrent = capacity.states or (draft_model and draft_model.proposer.capacity.states)
        longest = MAX_UNSETTLED - 1 if recurrent else MAX_DRAFT
        speculator = drafter and Speculator(
            drafter, executor.can_resample, self._async, cost, longest
        )
        self.scheduler = scheduler = Scheduler(
            capacity, options, speculator, pacer, metrics, self._remember, executor.can_resample
        )
        if speculator and draft_model:
            speculator.model = ModelDrafter(draft_model, scheduler.cache, options.prefix_cache)
        metrics.waiting.set_function(lambda: len(scheduler.waiting))
        metrics.running.set_function(lambda: len(scheduler.running))
        metrics.kv_usage.set_function(lambda: scheduler.cache.pool.usage)

    @property
    def load(self) -> int:
        """How many sequences are running or waiting."""
        return len(self.scheduler.running) + len(self.scheduler.waiting)

    def warm_up(self) -> None:
        """Do now what would otherwise pause every stream at the first grammar or tool call."""
        self._rules.warm_up()

    def step(self) -> list[EngineOutput]:
        """Start as many steps as the executor can have in flight, then finish the oldest.

        Under `async_scheduling` the next forward pass is queued first. Its draws start in the next
        call, when the rules have seen this step's tokens.
        """
        steps = self._in_flight
        depth = self.executor.max_in_flight
        scheduler = self.scheduler
        try:
            if self._async and steps:
                self._start_draws(steps[0])
            while len(steps) < depth and (batch := scheduler.schedule(depth)):
                self._start_draws(self._start_forward(batch))
            if not steps:
                return []
            drawing = steps[0].drawing_on_device() if self._async else None
            if drawing is not None and (batch := scheduler.schedule_ahead(drawing)):
                self._start_forward(batch)
            return self._finish_step()
        except BaseException:
            while steps:
                scheduler.complete(steps.popleft().batch, succeeded=False)
            raise

    def _start_forward(self, batch: ScheduledBatch) -> Step:
        self._in_flight.append(step := Step(batch, self._builder, self._checks, self._stats))
        self._stats.scheduled(batch)
        self.executor.execute(batch.output)
        return step

    def _start_draws(self, step: Step) -> None:
        # On a GPU the forward pass has only been queued, so the rules work beside it.
        step.find_rows()
        self.executor.sample(step.sampling_input(keep_tokens=self._async))

    def _finish_step(self) -> list[EngineOutput]:
        step = self._in_flight[0]
        result = self.executor.collect()
        outputs = step.commit(result)
        while open_rows := step.open_rows:
            result = self.executor.resample(step.sampling_input(), open_rows)
            outputs += step.commit(result)
        self.scheduler.complete(self._in_flight.popleft().batch, succeeded=not result.error)
        if not result.error:
            self.scheduler.record_cost(step.batch, result)
        self._stats.stepped(result)
        return outputs

    def prepare(self, request: Request) -> tuple[Sequence, list[EngineOutput]]:
        """Check a request and fold its events, giving the outputs that its client has not had."""
        request.check(self.vocabulary.size, self.capacity.max_model_len)
        self._builder.plugins.check(request.params)
        request = replace(request, params=self._with_defaults(request.params))
        adapter = self.load_adapter(request.adapter) if request.adapter else None
        sequence = Sequence(request, self._rules, self.capacity.max_model_len, adapter)
        if sequence.prompt_scores is not None or request.pooled:
            return sequence, []  # Its first output needs a pass over the prompt.
        if sequence.max_tokens == 0:
            return sequence, [sequence.end_without_token("length")]
        outputs = sequence.fold(request.events)[request.delivered :]
        return sequence, outputs + self._replay_rest(sequence)

    def prepare_all(self, requests: list[Request]) -> list[tuple[Sequence, list[EngineOutput]]]:
        """`prepare` for one answer's sequences. Their parameters are shared, and checked once."""
        params = self._with_defaults(requests[0].params)
        return [self.prepare(replace(request, params=params)) for request in requests]

    def load_adapter(self, adapter: AdapterRef) -> AdapterWeights:
        """Read and check an adapter, unless it is in use. Any thread may call this."""
        if self._load_adapter is None:
            raise RequestError("This replica has no LoRA adapters.", "model", BAD_ADAPTER)
        return self._load_adapter(adapter)

    def add(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            if not sequence.finished:
                self.scheduler.waiting.add(sequence)

    def abort(self, request_id: str) -> None:
        self.scheduler.abort(request_id)

    def _with_defaults(self, params: SamplingParams) -> SamplingParams:
        unset = {k: v for k, v in self._defaults.items() if getattr(params, k) is None}
        cap = self._max_new_tokens
        if cap and (params.max_tokens is None or params.max_tokens > cap):
            unset |= {"max_tokens": cap, "min_tokens": min(params.min_tokens, cap)}
        return replace(params, **unset) if unset else params

    def _replay_rest(self, sequence: Sequence) -> list[EngineOutput]:
        """Go on with the cache's events, just as with those that came with the request."""
        if self._replay is None or sequence.finished or sequence.expected is not None:
            return []
        sequence.replay_key = key = self._replay.key(sequence.request, sequence.thinking_budget)
        if key is None:
            return []
        cached = self._replay.find(key)
        sequence.events = list(sequence.request.events)
        if cached[: sequence.generated] != sequence.events:
            return []
        if outputs := sequence.fold(cached[sequence.generated :]):
            self._stats.replayed(sequence, outputs)
        if sequence.finished:
            return [o._replace(cached_tokens=len(sequence.request.prompt)) for o in outputs]
        return outputs

    def _remember(self, sequence: Sequence) -> None:
        """An answer that was cut off is kept too: its client is likely to ask again."""
        if self._replay and sequence.replay_key and sequence.events:
            self._replay.keep(sequence.replay_key, sequence.events)
