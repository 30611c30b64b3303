"""The decode tail: from final states to tokens, by the path that each row needs."""

import itertools
import logging
import time
from collections import abc
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dovetail_engine.decoding import drawing
from dovetail_engine.decoding.host import HostSampler, SamplerPool, busy_plan
from dovetail_engine.decoding.plan import Pick, RowPlan, Timing, Tokens
from dovetail_engine.decoding.plugins import Plugins
from dovetail_engine.decoding.race import HeadRace
from dovetail_engine.decoding.staging import Staging
from dovetail_engine.errors import ModelError
from dovetail_engine.metrics import PATHS, EngineMetrics
from dovetail_engine.options import EngineOptions
from dovetail_engine.request import TokenEvent
from dovetail_engine.scheduling.capacity import Capacity
from dovetail_engine.scheduling.sequence import Sequence
from dovetail_kernels.draw import noise_counter
from dovetail_kernels.interface import Kernels, Weight

log = logging.getLogger(__name__)

_LEAST_ROWS = 32  # Prompts are scored this many rows at a time, however small the batch.


class _Row(NamedTuple):
    sequence: Sequence
    plan: RowPlan
    state: int  # its row in the step's final states


def _sample_in_pool(pool: SamplerPool, rows: dict[int, _Row]) -> dict[Sequence, Pick]:
    """Once a row fails, the rest of its request share its fate, so that no more actors are lost."""
    picks: dict[Sequence, Pick] = {}
    failures: dict[str, Pick] = {}

    def wanted(index: int) -> bool:
        sequence = rows[index].sequence
        return not sequence.aborted and sequence.request.id not in failures

    for index, pick in pool.sample({i: row.plan for i, row in rows.items()}, wanted):
        picks[rows[index].sequence] = pick
        if pick.error:
            failures[rows[index].sequence.request.id] = pick
    sequences = (row.sequence for row in rows.values())
    return {s: failures[s.request.id] for s in sequences if s.request.id in failures} | picks


class Tail:
    def __init__(
        self,
        kernels: Kernels,
        head: Weight,
        vocab_size: int,
        capacity: Capacity,
        options: EngineOptions,
        metrics: EngineMetrics,
        pool: SamplerPool | None,
    ) -> None:
        if options.sampling_path == "pool" and pool is None:
            raise ModelError("sampling_path=pool needs Ray's actors. Use host, or the server.")
        self.kernels, self.plugins = kernels, Plugins(options.logits_processors)
        self.timings: dict[str, Timing] = {}
        """The last step's, by path."""
        self._head, self._size = head, vocab_size
        self._options, self._metrics, self._pool = options, metrics, pool
        self._race = HeadRace()
        rows = max(capacity.max_batch_size, _LEAST_ROWS)
        self._logits = torch.empty(rows, head.out_features, device=kernels.device)
        self._host = HostSampler(self.plugins, options.threads or 1, "host")
        self._staging = Staging(capacity.max_batch_size, vocab_size)
        kernels.pin(self._staging.logits)
        path = options.sampling_path
        expected = options.logits_processors or options.adaptive_sampling
        if pool and (path == "pool" or (path == "auto" and expected)):
            pool.start(self._staging, wait=True)

    def warm_up(self, hidden: Tensor) -> None:
        """Run every variant of every kernel, on as many of these rows as a batch can have."""
        kernels, hidden = self.kernels, hidden[: len(self._logits)]
        plans = [busy_plan(self._size)] * len(hidden)
        raw = self.logits(hidden)
        # The edited copy has another row stride, for which Triton may compile another variant.
        for edited in (raw, drawing.with_edits(kernels, raw, plans)):
            kernels.download(drawing.draw(kernels, raw, edited, plans))
        # On a GPU the fused head is compiled for a few ranges of rows and of k.
        for rows, k in itertools.product((1, 32), (1, 32, 64)) if hidden.is_cuda else [(1, 1)]:
            few = [RowPlan(1.0, 1.0, 0.0, k, 0, 0)] * rows
            drawing.draw_fused(kernels, hidden[[0] * rows], self._head, self._size, few)
        self._host.warm_up()

    def logits(self, hidden: Tensor) -> Tensor:
        """The raw logits of the tokenizer's ids. They are valid until the next call."""
        logits = self._logits[: len(hidden)]
        self.kernels.linear(hidden, self._head, logits)
        return logits[:, : self._size]

    def score(self, hidden: Tensor, targets: abc.Sequence[int], top: int) -> list[TokenEvent]:
        """Describe the given next token of each row, a slice of rows at a time."""
        events = []
        for start in range(0, len(targets), len(self._logits)):
            tokens = targets[start : start + len(self._logits)]
            raw = self.logits(hidden[start : start + len(tokens)])
            described = drawing.describe(self.kernels, raw, self._upload(tokens), top)
            rows = drawing.descriptions(self.kernels.download(described))
            events += [row.event(token, top) for row, token in zip(rows, tokens, strict=True)]
        return events

    def pick(
        self, hidden: Tensor, states: list[int], sequences: list[Sequence]
    ) -> list[Pick | None]:
        """The next token of each sequence, from its row of `hidden`. None if it was aborted."""
        self.timings = {}
        picks: dict[Sequence, Pick] = {}
        rows = []
        for sequence, state in zip(sequences, states, strict=True):
            plan = self._plan(sequence)
            if sequence.grammar and (error := sequence.grammar.error):
                picks[sequence] = Pick(None, f"The grammar failed: {error}")
            elif plan.forced is not None and plan.logprobs is None and not plan.dump:
                picks[sequence] = Pick(TokenEvent(plan.forced), origin="forced")
            elif not sequence.aborted:
                rows.append(_Row(sequence, plan, state))
        if rows:
            picks |= self._draw(hidden, self._choose_paths(rows))
        return [picks.get(sequence) for sequence in sequences]

    def _plan(self, sequence: Sequence) -> RowPlan:
        request, params = sequence.request, sequence.params
        top_k = params.top_k or 0
        plan = RowPlan(
            temperature=params.temperature or 0.0,
            top_p=params.top_p or 0.0,
            min_p=params.min_p or 0.0,
            top_k=top_k if 0 < top_k < self._size else 0,
            seed=(request.seed + 2**63) % 2**64 - 2**63,
            counter=noise_counter(request.choice, sequence.generated),
            logprobs=params.logprobs,
            dump=self._options.dump_logits,
        )
        for rule in sequence.rules:
            rule.edit(plan)
        if params.logits_processor_args and plan.forced is None:
            plan.plugins = self.plugins.due(params, plan.greedy)
        if plan.plugins:
            plan.tokens = Tokens(list(request.prompt), sequence.tokens[len(request.prompt) :])
        return plan

    def _choose_paths(self, rows: list[_Row]) -> dict[str, list[_Row]]:
        setting, pool = self._options.sampling_path, self._pool
        paths: dict[str, list[_Row]] = {path: [] for path in PATHS}
        for row in rows:
            if row.plan.plugins:
                paths["pool" if pool and setting != "host" else "host"].append(row)
            else:
                on_host = setting != "auto" or row.plan.dump or row.plan.greedy_from
                paths["host" if on_host else "device"].append(row)
        many = setting == "auto" and len(paths["host"]) > 1 and not self._options.dump_logits
        if pool and (setting == "pool" or many):
            # Rows without plug-ins need no protection, so they run inline until an actor is up.
            pool.start(self._staging, wait=False)
            if pool.ready:
                paths["pool"] += paths["host"]
                paths["host"] = []
        return paths

    def _draw(self, hidden: Tensor, paths: dict[str, list[_Row]]) -> dict[Sequence, Pick]:
        """Rows are put in the order of their paths, so each path's logits are one block."""
        kernels = self.kernels
        started = kernels.mark()
        states = [row.state for path in PATHS for row in paths[path]]
        if states != list(range(len(hidden))):
            hidden = hidden.index_select(0, self._upload(states))
        plans = [row.plan for row in paths["device"]]
        needs = [plan.candidates or 0 for plan in plans]
        shape = (len(plans), max(needs)) if len(plans) == len(states) and all(needs) else None
        fused = shape is not None and self._race.prefers_fused(shape)
        if fused:
            drawn = drawing.draw_fused(kernels, hidden, self._head, self._size, plans)
        else:
            logits = self.logits(hidden)
            raw = logits[: len(plans)]
            edited = drawing.with_edits(kernels, raw, plans)
            drawn = drawing.draw(kernels, raw, edited, plans) if plans else []
        seconds = kernels.seconds(started, kernels.mark())
        if shape:
            self._race.record(shape, fused, seconds)

        picks = self._read_back(drawn, paths["device"], seconds)
        first = 0
        for path in ("host", "pool"):
            if rows := paths[path]:
                block = logits[len(plans) + first :][: len(rows)]
                picks |= self._sample_on_host(path, block, rows, first)
                first += len(rows)
        return picks

    def _read_back(
        self, drawn: list[Tensor], rows: list[_Row], seconds: float
    ) -> dict[Sequence, Pick]:
        if not rows:
            self._metrics.sample["device"].observe(seconds)  # The head ran there all the same.
            return {}
        started = time.perf_counter()
        arrays = self.kernels.download(drawn)
        copied = sum(array.nbytes for array in arrays)
        self._record("device", len(rows), Timing(seconds, time.perf_counter() - started, copied))
        picks = drawing.picks_from(arrays, [row.plan for row in rows], "device")
        return {row.sequence: pick for row, pick in zip(rows, picks, strict=True)}

    def _sample_on_host(
        self, path: str, logits: Tensor, rows: list[_Row], first: int
    ) -> dict[Sequence, Pick]:
        staged, started = self._staging.logits[first : first + len(rows)], time.perf_counter()
        try:
            self.kernels.copy_to_host(logits, staged)
        except (RuntimeError, OSError, MemoryError) as error:
            log.exception("Logits could not be copied to the host.")
            failure = Pick(None, f"The logits could not be copied to the host: {error}", path)
            return {row.sequence: failure for row in rows}
        copied = time.perf_counter()
        if path == "pool" and self._pool:
            picks = _sample_in_pool(self._pool, dict(enumerate(rows, first)))
        else:
            inline = self._host.sample(staged, [row.plan for row in rows])
            picks = {row.sequence: pick for row, pick in zip(rows, inline, strict=True)}
        timing = Timing(time.perf_counter() - copied, copied - started, staged.nbytes)
        self._record(path, len(picks), timing)
        return picks

    def _record(self, path: str, rows: int, timing: Timing) -> None:
        self.timings[path] = timing
        self._metrics.sample[path].observe(timing.sample_seconds)
        self._metrics.copy[path].observe(timing.copy_seconds)
        self._metrics.copy_bytes[path].inc(timing.copy_bytes)
        self._metrics.sampled_rows[path].inc(rows)

    def _upload(self, numbers: abc.Sequence[int]) -> Tensor:
        return self.kernels.upload([np.array(numbers, np.int64)])[0]
