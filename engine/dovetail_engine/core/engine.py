"""The engine: it takes requests, and each step gives tokens."""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from dovetail_engine.cache.manager import KVCacheManager
from dovetail_engine.control import (
    CheckWeights,
    Command,
    CommandError,
    DescribeWorker,
    LoadAdapter,
    OverwriteWeights,
    ReportFingerprint,
    Result,
)
from dovetail_engine.core.intake import AdapterReader, Intake, Prepared, no_adapters
from dovetail_engine.core.metadata_builder import MetadataBuilder
from dovetail_engine.core.pacing import PrefillPacer
from dovetail_engine.core.scheduler import ScheduledBatch, Scheduler
from dovetail_engine.core.sequence import Sequence
from dovetail_engine.core.stats import StatsRecorder
from dovetail_engine.core.step import Step
from dovetail_engine.core.stop_checks import StopChecks
from dovetail_engine.core.tower_scheduler import TowerScheduler
from dovetail_engine.executor.interface import Executor
from dovetail_engine.images.layout import ImageLayout
from dovetail_engine.images.pixels import PixelCache
from dovetail_engine.protocol.cells import TokenCells
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.fingerprint import Parts
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.protocol.outputs import EngineOutput
from dovetail_engine.protocol.request import Request
from dovetail_engine.protocol.step import DraftTiming
from dovetail_engine.protocol.weights import WeightUpdate
from dovetail_engine.spec_decode.device_drafter import DeviceDrafter
from dovetail_engine.spec_decode.model_drafter import ModelDrafter
from dovetail_engine.spec_decode.speculator import Speculator
from dovetail_engine.spec_decode.step_cost import StepCost
from dovetail_engine.telemetry.metrics import EngineMetrics
from dovetail_engine.text.vocabulary import Vocabulary


class Engine:
    """One thread adds, aborts, steps and sends commands. Any thread may call `prepare`."""

    def __init__(
        self,
        executor: Executor,
        options: EngineOptions,
        *,
        vocabulary: Vocabulary,
        sampling_defaults: Mapping[str, Any],
        metrics: EngineMetrics,
        pacer: PrefillPacer | None = None,
        step_cost: StepCost | None = None,
        read_adapter: AdapterReader = no_adapters,
        image_layout: ImageLayout | None = None,
    ) -> None:
        worker_info = executor.control(DescribeWorker())[0]
        self.executor = executor
        self.capacity = capacity = worker_info.capacity
        self.vocabulary = vocabulary
        self.metrics = metrics
        wants_async = options.async_scheduling
        if wants_async is None:
            wants_async = worker_info.queues_work
        self._async = wants_async and executor.max_in_flight == 1
        self._cells = cells = TokenCells(capacity.max_batch_size)
        self._queued: ScheduledBatch | None = None
        """The step whose forward pass has started, and whose draws have not."""
        self._drawing: deque[Step] = deque()
        """The steps before that one, which are still to be collected."""
        self._failed: list[EngineOutput] = []
        """The last outputs of sequences whose adapters or images could not be loaded."""
        self._mixed = False
        """Whether an update has begun to write, and has not ended."""
        self._stats = StatsRecorder(metrics, options)
        pixels = None
        self._tower = None
        if image_layout and worker_info.feature_rows:
            pixels = PixelCache(image_layout)
            self._tower = TowerScheduler(
                executor.run_tower,
                pixels,
                feature_rows=worker_info.feature_rows,
                lookahead=capacity.max_batch_tokens,
                metrics=metrics,
            )
        self.intake = Intake(
            options,
            vocabulary=vocabulary,
            sampling_defaults=sampling_defaults,
            max_model_len=capacity.max_model_len,
            read_adapter=read_adapter,
            stats=self._stats,
            pixels=pixels,
        )
        self._checks = StopChecks(vocabulary, capacity.max_batch_size)
        self._builder = MetadataBuilder(self.intake.rules.grammars, self.intake.plugins, options)

        cache = KVCacheManager(capacity)
        model_drafter = None
        if draft_model := worker_info.draft_model:
            kind = DeviceDrafter if self._async else ModelDrafter
            model_drafter = kind(draft_model, executor.draft, cache, cells, options.prefix_cache)
        self._device_drafter = model_drafter if isinstance(model_drafter, DeviceDrafter) else None
        speculator = None
        if options.speculation != "off":
            speculator = Speculator(
                model=model_drafter,
                cost=step_cost,
                can_resample=executor.can_resample,
                overlapped=self._async,
                recurrent=bool(capacity.states),
            )
        self.scheduler = scheduler = Scheduler(
            capacity,
            cache,
            prefix_cache=options.prefix_cache,
            can_resample=executor.can_resample,
            speculator=speculator,
            pacer=pacer,
            metrics=metrics,
            on_leave=self.intake.remember,
            tower=self._tower,
        )
        metrics.waiting.set_function(lambda: len(scheduler.waiting))
        metrics.running.set_function(lambda: len(scheduler.running))
        metrics.kv_usage.set_function(lambda: cache.pool.usage)

    @property
    def load(self) -> int:
        """How many sequences are running or waiting."""
        return len(self.scheduler.running) + len(self.scheduler.waiting)

    @property
    def reads_images(self) -> bool:
        return self._tower is not None

    def warm_up(self) -> None:
        """Build what grammars and tool calls need. In a request, that would stall every stream."""
        self.intake.rules.warm_up()

    def prepare(self, request: Request) -> Prepared:
        return self.intake.prepare(request)

    def prepare_all(self, requests: list[Request]) -> list[Prepared]:
        """`prepare` for one answer's sequences. Their parameters are shared, and checked once."""
        params = self.intake.with_defaults(requests[0].params)
        return [self.prepare(replace(request, params=params)) for request in requests]

    def add(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            if not sequence.finished:
                self.scheduler.waiting.add(sequence)

    def abort(self, request_id: str) -> None:
        self.scheduler.abort(request_id)

    def control(self, command: Command[Result]) -> list[Result]:
        """Run a command on every worker. Each step runs wholly before it, or wholly after it."""
        try:
            self._start_draws()
        except BaseException:
            self._fail_steps()
            raise
        return self.executor.control(command)

    def device_parts(self) -> Parts:
        """The parts of the fingerprint that the first stage's device decides."""
        return self.control(ReportFingerprint())[0]

    def settle(self) -> list[EngineOutput]:
        """Finish the steps in flight, and start no other."""
        outputs = []
        try:
            self._start_draws()
            while self._drawing:
                outputs += self._finish_step()
        except BaseException:
            self._fail_steps()
            raise
        return outputs

    def cut_off_all(self) -> list[EngineOutput]:
        """End every sequence that generates, where it is. Call `settle` first."""
        generating = [s for s in self._sequences() if s.max_tokens and not s.finished]
        outputs = [sequence.answer.cut_off() for sequence in generating]
        for request_id in {sequence.request.id for sequence in generating}:
            self.abort(request_id)
        return outputs

    def reset_caches(self, recompute: bool = False) -> None:
        """Empty the prefix and replay caches. Call `settle` first.

        With `recompute`, running sequences lose their pages too.
        """
        if recompute:
            self.scheduler.requeue([*self.scheduler.running])
        self.scheduler.reset_prefix_cache()
        self.intake.forget_answers()

    def check_weights(self, update: WeightUpdate) -> None:
        """Raise a `ModelError` unless every worker could take these weights."""
        for problem in filter(None, self.control(CheckWeights(update))):
            raise ModelError(problem)

    def update_weights(self, update: WeightUpdate) -> None:
        """Write checked weights in place. Call `settle` first, and prepare nothing meanwhile.

        A sequence that has tokens is carried over: it goes on from its old keys and values, and
        enters no cache. Any other starts again. If this raises, so does every step until an update
        succeeds.
        """
        self._mixed = True
        self.control(OverwriteWeights(update))
        self._mixed = False
        self.intake.weights = weights = update.parts["weights"]
        self.scheduler.requeue([s for s in self.scheduler.running if not s.generated])
        for sequence in self._sequences():
            sequence.answer.leave_weights()
            if sequence.generated:
                sequence.page_hashes.make_private()
            else:
                sequence.page_hashes.use_weights(weights)
        self.reset_caches()

    def step(self) -> list[EngineOutput]:
        """Start as many steps as the executor can have in flight, then finish the oldest.

        Under `async_scheduling` the next forward pass is queued first, behind the passes that draft
        for it. Its draws start in the next call, when the rules have seen this step's tokens.
        """
        if self._mixed:
            raise ModelError("An update failed part-way, so the weights are mixed. Update again.")
        steps = self._drawing
        depth = self.executor.max_in_flight
        scheduler = self.scheduler
        try:
            self._start_draws()
            if self._tower and self._tower.readers:
                self._run_tower(self._tower)
            while len(steps) < depth and (batch := scheduler.schedule(depth)):
                self._start_forward(batch)
                self._start_draws()
            if not steps:
                if self._tower:
                    self._tower.wait()
                return self._take_failed()
            drawing = steps[0].drawing_on_device() if self._async else None
            drafts = steps[0].batch.drafts
            if drawing is not None and (batch := scheduler.schedule_ahead(drawing, drafts)):
                self._start_forward(batch)
            return self._finish_step()
        except BaseException:
            self._fail_steps()
            raise

    def _sequences(self) -> list[Sequence]:
        return [*self.scheduler.running, *self.scheduler.waiting]

    def _run_tower(self, tower: TowerScheduler) -> None:
        for sequence, message in tower.run(self._tower_adapter):
            self._failed.append(sequence.answer.end_without_token("error", message))
        if self._failed:
            self.scheduler.drop_finished()

    def _tower_adapter(self, sequence: Sequence) -> int | None:
        if not (sequence.adapter and sequence.adapter.adapts_tower):
            return -1
        self._load_adapter(sequence)
        adapters = self.scheduler.admission.adapters
        return None if sequence.finished else adapters.slot_of(sequence.adapter)

    def _take_failed(self) -> list[EngineOutput]:
        failed = self._failed
        self._failed = []
        return failed

    def _start_forward(self, batch: ScheduledBatch) -> None:
        self._queued = batch
        self._stats.scheduled(batch)
        for sequence in batch.admitted:
            self._load_adapter(sequence)
        self.executor.execute(batch.output)

    def _load_adapter(self, sequence: Sequence) -> None:
        """An adapter counts as loaded only once every worker has it. A failure ends its user."""
        adapters = self.scheduler.admission.adapters
        if not (adapter := sequence.adapter) or adapters.is_loaded(adapter):
            return
        try:
            self.executor.control(LoadAdapter(adapters.slot_of(adapter), adapter))
        except CommandError as error:
            sequence.page_hashes.make_private()  # Its rows still run, with half an adapter.
            self._failed.append(sequence.answer.end_without_token("error", str(error)))
        else:
            adapters.mark_loaded(adapter)
            self.metrics.lora_loads.inc()

    def _start_draws(self) -> None:
        """The forward pass has only been queued, so the rules work beside it."""
        if batch := self._queued:
            cells = self._cells if self._async else None
            step = Step(batch, self._builder, self._checks, self._stats, cells)
            self._drawing.append(step)
            self._queued = None
            self.executor.sample(step.inputs)

    def _finish_step(self) -> list[EngineOutput]:
        step = self._drawing[0]
        result = self.executor.collect()
        draft_timings = result.draft_timings
        outputs = step.commit(result)
        while open_rows := step.open_rows:
            result = self.executor.resample(step.next_round(), open_rows)
            outputs += step.commit(result)
        self.scheduler.complete(self._drawing.popleft().batch, succeeded=not result.error)
        if step.verified:
            self._follow_drafts(step, draft_timings)
        if not result.error:
            self.scheduler.record_cost(step.batch, result)
        self._stats.stepped(result)
        if self._failed:
            outputs += self._take_failed()
        return outputs

    def _follow_drafts(self, step: Step, timings: Iterable[DraftTiming]) -> None:
        """Catch up with what the device has known since it verified the step's drafts."""
        assert self._device_drafter is not None
        self._device_drafter.record_costs(timings)
        for sequence, draft in step.verified.items():
            if not sequence.finished:
                self._device_drafter.observe(sequence, step.draft_starts[sequence], draft.tokens)
        if self._queued:
            self.scheduler.correct(self._queued, step.verified)

    def _fail_steps(self) -> None:
        """End the sequences of every step in flight, so that the engine can go on."""
        while self._drawing:
            self.scheduler.complete(self._drawing.popleft().batch, succeeded=False)
        if batch := self._queued:
            self._queued = None
            self.scheduler.complete(batch, succeeded=False)
