"""The host and pool paths: which rows take them, and the copy of those rows' logits."""

import logging
import time
from collections.abc import Callable, Container, Iterator
from typing import Protocol

from torch import Tensor

from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.protocol.sampling import SampledToken, SamplingMetadata
from dovetail_engine.protocol.timings import SampleTiming
from dovetail_engine.sampling.host.plugins import Plugins
from dovetail_engine.sampling.host.sampler import HostSampler
from dovetail_engine.sampling.host.staging import StagingBuffer
from dovetail_kernels.interface import Kernels

log = logging.getLogger(__name__)


class SamplerPool(Protocol):
    """Processes that each run a `HostSampler` on the staging buffer."""

    def start(self, staging: StagingBuffer, wait: bool) -> None:
        """Start the processes, unless that was done before."""

    @property
    def ready(self) -> bool:
        """Whether a row could be taken now."""

    def sample(
        self, rows: dict[int, SamplingMetadata], wanted: Callable[[int], bool]
    ) -> Iterator[tuple[int, SampledToken]]:
        """Results by staging row, as they come. A row not wanted at its turn is left out."""


class HostPaths:
    def __init__(
        self,
        kernels: Kernels,
        staging: StagingBuffer,
        options: EngineOptions,
        pool: SamplerPool | None,
    ) -> None:
        path = options.sampling_path
        if path == "pool" and pool is None:
            raise ModelError("sampling_path=pool needs Ray's actors. Use host, or the server.")
        self._kernels = kernels
        self._staging = staging
        self._options = options
        self._pool = pool
        self.inline = HostSampler(Plugins(options.logits_processors), options.threads or 1, "host")
        kernels.runtime.pin(staging.logits)
        expected = options.logits_processors or options.adaptive_sampling
        if pool and (path == "pool" or (path == "auto" and expected)):
            pool.start(staging, wait=True)

    def choose(self, rows: dict[int, SamplingMetadata]) -> dict[str, list[int]]:
        """The keys of the rows that take each of the two paths. The rest stay on the device."""
        setting = self._options.sampling_path
        pool = self._pool
        paths: dict[str, list[int]] = {"pool": [], "host": []}
        for key, row in rows.items():
            if row.plugins:
                paths["pool" if pool and setting != "host" else "host"].append(key)
            elif setting != "auto" or row.needs_host:
                paths["host"].append(key)
        many = setting == "auto" and len(paths["host"]) > 1 and not self._options.dump_logits
        if pool and (setting == "pool" or many):
            # Rows without plug-ins need no protection, so they run inline until an actor is up.
            pool.start(self._staging, wait=False)
            if pool.ready:
                return {"pool": paths["pool"] + paths["host"], "host": []}
        return paths

    def start(
        self, path: str, logits: Tensor, first: int, rows: list[SamplingMetadata]
    ) -> Callable[[Container[str]], tuple[dict[int, SampledToken], SampleTiming]]:
        """Queue a copy to the staging rows from `first` on, which must be 0 for the pool.

        The function returned waits for it, and gives each row's result by its place in `logits`.
        It takes the requests that have been cancelled, which the pool skips.
        """
        kernels = self._kernels
        staged = self._staging.logits[first : first + len(rows)]
        started = kernels.runtime.mark()
        try:
            kernels.runtime.copy_to_host(logits, staged)
        except (RuntimeError, OSError, MemoryError) as error:
            log.exception("Logits could not be copied to the host.")
            failed = SampledToken(
                None, f"The logits could not be copied to the host: {error}", path
            )
            return lambda _: (dict.fromkeys(range(len(rows)), failed), SampleTiming())
        copied = kernels.runtime.mark()

        def finish(cancelled: Container[str]) -> tuple[dict[int, SampledToken], SampleTiming]:
            copy_seconds = kernels.runtime.seconds(started, copied)
            began = time.perf_counter()
            if path == "pool" and self._pool:
                sampled = _sample_in_pool(self._pool, rows, cancelled)
            else:
                sampled = dict(enumerate(self.inline.sample(staged, rows)))
            seconds = time.perf_counter() - began
            return sampled, SampleTiming(seconds, copy_seconds, staged.nbytes, len(sampled))

        return finish


def _sample_in_pool(
    pool: SamplerPool, rows: list[SamplingMetadata], cancelled: Container[str]
) -> dict[int, SampledToken]:
    """Once a row fails, the rest of its request fail with it, so that no more actors are lost."""
    sampled: dict[int, SampledToken] = {}
    failures: dict[str, SampledToken] = {}

    def wanted(index: int) -> bool:
        return rows[index].request_id not in cancelled and rows[index].request_id not in failures

    for index, result in pool.sample(dict(enumerate(rows)), wanted):
        sampled[index] = result
        if result.error:
            failures[rows[index].request_id] = result
    failed = {i: failures[r.request_id] for i, r in enumerate(rows) if r.request_id in failures}
    return failed | sampled
