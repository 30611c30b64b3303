"""The decode tail: from final states to tokens, by the path that each row needs."""

import itertools
import logging
import operator
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from dovetail_engine.cache.capacity import Capacity
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.protocol.outputs import TokenEvent
from dovetail_engine.protocol.sampling import Draw, SampledToken, SampleTiming, SamplingMetadata
from dovetail_engine.sampling import drawing
from dovetail_engine.sampling.host.plugins import Plugins
from dovetail_engine.sampling.host.sampler import HostSampler, SamplerPool, busy_plan
from dovetail_engine.sampling.host.staging import StagingBuffer
from dovetail_engine.telemetry.metrics import PATHS
from dovetail_engine.worker.head_selector import HeadSelector
from dovetail_kernels.interface import Kernels, Weight

log = logging.getLogger(__name__)

Wanted = Callable[[Draw], bool]
"""Whether a row's client is still there."""

Picks = dict[int, SampledToken]
"""By `Draw.state`."""


def _sample_in_pool(pool: SamplerPool, rows: dict[int, Draw], wanted: Wanted) -> Picks:
    """Once a row fails, the rest of its request share its fate, so that no more actors are lost."""
    picks: Picks = {}
    failures: dict[str, SampledToken] = {}

    def still_wanted(index: int) -> bool:
        return wanted(rows[index]) and rows[index].request not in failures

    for index, pick in pool.sample({i: row.plan for i, row in rows.items()}, still_wanted):
        picks[rows[index].state] = pick
        if pick.error:
            failures[rows[index].request] = pick
    return {r.state: failures[r.request] for r in rows.values() if r.request in failures} | picks


class Sampler:
    def __init__(
        self,
        kernels: Kernels,
        head: Weight,
        vocab_size: int,
        capacity: Capacity,
        options: EngineOptions,
        pool: SamplerPool | None,
    ) -> None:
        if options.sampling_path == "pool" and pool is None:
            raise ModelError("sampling_path=pool needs Ray's actors. Use host, or the server.")
        self.kernels = kernels
        self.timings: dict[str, SampleTiming] = {}
        """The last step's, by path."""
        self._head, self._size = head, vocab_size
        self._options, self._pool = options, pool
        self._race = HeadSelector()
        self._logits = torch.empty(capacity.draws, head.out_features, device=kernels.device)
        self._host = HostSampler(Plugins(options.logits_processors), options.threads or 1, "host")
        self._staging = StagingBuffer(capacity.draws, vocab_size)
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
            few = [SamplingMetadata(1.0, 1.0, 0.0, k, 0, 0)] * rows
            drawing.draw_fused(kernels, hidden[[0] * rows], self._head, self._size, few)
        self._host.warm_up()

    def logits(self, hidden: Tensor) -> Tensor:
        """The raw logits of the tokenizer's ids. They are valid until the next call."""
        logits = self._logits[: len(hidden)]
        self.kernels.linear(hidden, self._head, logits)
        return logits[:, : self._size]

    def score(self, hidden: Tensor, targets: Sequence[int], top: int) -> list[TokenEvent]:
        """Describe the given next token of each row, a slice of rows at a time."""
        events = []
        for start in range(0, len(targets), len(self._logits)):
            tokens = targets[start : start + len(self._logits)]
            raw = self.logits(hidden[start : start + len(tokens)])
            described = drawing.describe(self.kernels, raw, self._upload(tokens), top)
            rows = drawing.descriptions(self.kernels.download(described))
            events += [row.event(token, top) for row, token in zip(rows, tokens, strict=True)]
        return events

    def pick(self, hidden: Tensor, draws: list[Draw], wanted: Wanted) -> list[SampledToken | None]:
        """A token for each draw that is still wanted, from its row of `hidden`."""
        self.timings = {}
        return self._pick(draws, wanted, lambda paths: self._draw(hidden, paths, wanted))

    def revisit(
        self, hidden: Tensor, states: list[int], wanted: Wanted
    ) -> Callable[[list[Draw]], list[SampledToken | None]]:
        """`pick` for later draws from these rows, in several calls but with one read of the head.

        Their time is added to the step's `timings`.
        """
        kernels, started = self.kernels, self.kernels.mark()
        kept = self.logits(self._select(hidden, states))
        self._record("device", SampleTiming(kernels.seconds(started, kernels.mark())))

        def draw(paths: dict[str, list[Draw]]) -> Picks:
            started = kernels.mark()
            rows = [states.index(row.state) for path in PATHS for row in paths[path]]
            return self._draw_dense(self._select(kept, rows), paths, wanted, started)

        return lambda draws: self._pick(draws, wanted, draw)

    def _pick(
        self, draws: list[Draw], wanted: Wanted, draw: Callable[[dict[str, list[Draw]]], Picks]
    ) -> list[SampledToken | None]:
        picks: Picks = {}
        rows = []
        for row in draws:
            if (plan := row.plan).error:
                picks[row.state] = SampledToken(None, plan.error)
            elif plan.forced is not None and plan.logprobs is None and not plan.dump:
                picks[row.state] = SampledToken(TokenEvent(int(plan.forced)), origin="forced")
            elif wanted(row):
                rows.append(row)
        if rows:
            picks |= draw(self._choose_paths(rows))
        return [picks.get(row.state) for row in draws]

    def _choose_paths(self, rows: list[Draw]) -> dict[str, list[Draw]]:
        setting, pool = self._options.sampling_path, self._pool
        paths: dict[str, list[Draw]] = {path: [] for path in PATHS}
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

    def _draw(self, hidden: Tensor, paths: dict[str, list[Draw]], wanted: Wanted) -> Picks:
        """Rows are put in the order of their paths, so each path's logits are one block."""
        kernels, started = self.kernels, self.kernels.mark()
        hidden = self._select(hidden, [row.state for path in PATHS for row in paths[path]])
        plans = [row.plan for row in paths["device"]]
        needs = [plan.candidates or 0 for plan in plans]
        shape = (len(plans), max(needs)) if len(plans) == len(hidden) and all(needs) else None
        fused = shape is not None and self._race.prefers_fused(shape)
        if fused:
            drawn = drawing.draw_fused(kernels, hidden, self._head, self._size, plans)
            picks = self._read_back(drawn, paths["device"], started)
        else:
            picks = self._draw_dense(self.logits(hidden), paths, wanted, started)
        if shape:
            self._race.record(shape, fused, self.timings["device"].sample_seconds)
        return picks

    def _draw_dense(
        self, logits: Tensor, paths: dict[str, list[Draw]], wanted: Wanted, started: object
    ) -> Picks:
        plans = [row.plan for row in paths["device"]]
        raw = logits[: len(plans)]
        edited = drawing.with_edits(self.kernels, raw, plans)
        drawn = drawing.draw(self.kernels, raw, edited, plans) if plans else []
        picks, first = self._read_back(drawn, paths["device"], started), 0
        for path in ("host", "pool"):
            if rows := paths[path]:
                block = logits[len(plans) + first :][: len(rows)]
                picks |= self._sample_on_host(path, block, dict(enumerate(rows, first)), wanted)
                first += len(rows)
        return picks

    def _read_back(self, drawn: list[Tensor], rows: list[Draw], started: object) -> Picks:
        seconds = self.kernels.seconds(started, self.kernels.mark())
        if not rows:
            self._record("device", SampleTiming(seconds))  # The head ran there all the same.
            return {}
        copying = time.perf_counter()
        arrays = self.kernels.download(drawn)
        copied = sum(array.nbytes for array in arrays)
        self._record(
            "device", SampleTiming(seconds, time.perf_counter() - copying, copied, len(rows))
        )
        picks = drawing.picks_from(arrays, [row.plan for row in rows], "device")
        return {row.state: pick for row, pick in zip(rows, picks, strict=True)}

    def _sample_on_host(
        self, path: str, logits: Tensor, rows: dict[int, Draw], wanted: Wanted
    ) -> Picks:
        """`rows` are numbered by their places in the staging buffer."""
        staged, started = self._staging.logits[min(rows) : max(rows) + 1], time.perf_counter()
        try:
            self.kernels.copy_to_host(logits, staged)
        except (RuntimeError, OSError, MemoryError) as error:
            log.exception("Logits could not be copied to the host.")
            failure = SampledToken(
                None, f"The logits could not be copied to the host: {error}", path
            )
            return {row.state: failure for row in rows.values()}
        copied = time.perf_counter()
        if path == "pool" and self._pool:
            picks = _sample_in_pool(self._pool, rows, wanted)
        else:
            inline = self._host.sample(staged, [row.plan for row in rows.values()])
            picks = {row.state: pick for row, pick in zip(rows.values(), inline, strict=True)}
        sampled = time.perf_counter() - copied
        self._record(path, SampleTiming(sampled, copied - started, staged.nbytes, len(picks)))
        return picks

    def _record(self, path: str, timing: SampleTiming) -> None:
        self.timings[path] = SampleTiming(
            *map(operator.add, self.timings.get(path, SampleTiming()), timing)
        )

    def _select(self, rows: Tensor, places: list[int]) -> Tensor:
        if places == list(range(places[0], places[0] + len(places))):
            return rows[places[0] : places[0] + len(places)]
        return rows.index_select(0, self._upload(places))

    def _upload(self, numbers: Sequence[int]) -> Tensor:
        return self.kernels.upload([np.array(numbers, np.int64)])[0]
