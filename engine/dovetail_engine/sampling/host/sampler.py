"""Sampling from logits in host memory: inline, or in the actors of a pool."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from dovetail_engine.protocol.sampling import STAGES, LogitChange, SampledToken, SamplingMetadata
from dovetail_engine.sampling import drawing
from dovetail_engine.sampling.host.plugins import PluginError, Plugins
from dovetail_engine.sampling.host.staging import StagingBuffer
from dovetail_kernels.cpu.backend import CpuKernels

_DUMPED = 12


class SamplerPool(Protocol):
    """Processes that each run a `HostSampler` on the staging buffer."""

    def start(self, staging: StagingBuffer, wait: bool) -> None:
        """Start the processes, unless that was done before."""

    @property
    def ready(self) -> bool:
        """Whether a row could be taken now."""

    def sample(
        self, plans: dict[int, SamplingMetadata], wanted: Callable[[int], bool]
    ) -> Iterator[tuple[int, SampledToken]]:
        """Picks by staging row, as they come. A row not wanted when its turn comes is left out."""


def busy_plan(size: int) -> SamplingMetadata:
    """A plan that calls on every kernel of the dense path."""
    changes = dict.fromkeys(STAGES, LogitChange(np.zeros(1, np.int32)))
    mask = np.full(-(-size // 32), -1, np.int32)
    return SamplingMetadata(1.0, 0.9, 0.0, 0, 0, 0, logprobs=2, mask=mask, changes=changes)


class HostSampler:
    def __init__(self, plugins: Plugins, threads: int, path: str) -> None:
        self._kernels, self._plugins, self._path = CpuKernels(threads), plugins, path

    def warm_up(self) -> None:
        self.sample(torch.zeros(1, 2), [busy_plan(2)])

    def sample(self, raw: Tensor, plans: Sequence[SamplingMetadata]) -> list[SampledToken]:
        """`raw` is left as it is, so a row can be tried again if this process dies."""
        kernels, plans, errors = self._kernels, list(plans), {}
        edited = raw
        if any(plan.mask is not None or plan.changes or plan.plugins for plan in plans):
            edited = torch.from_numpy(raw.numpy().copy())
            drawing.apply_edits(kernels, edited, plans)
        if any(plan.greedy_from for plan in plans):
            summary = kernels.summarise(raw)
            top1 = np.exp(summary.peak.numpy().astype(float) - summary.logsumexp.numpy())
            sure = [
                p.greedy_from and best >= p.greedy_from for p, best in zip(plans, top1, strict=True)
            ]
            plans = [replace(p, top_k=1) if yes else p for p, yes in zip(plans, sure, strict=True)]
        for row, plan in enumerate(plans):
            if plan.plugins and plan.forced is None:
                try:
                    plans[row] = replace(plan, forced=self._plugins.run(edited[row], plan))
                except PluginError as error:
                    errors[row] = SampledToken(None, str(error), self._path)
        arrays = kernels.download(drawing.draw(kernels, raw, edited, plans))
        picks = drawing.picks_from(arrays, plans, self._path)
        for row, plan in enumerate(plans):
            if plan.dump:
                dump = {"before": self._best(raw[row]), "after": self._best(edited[row])}
                picks[row] = picks[row]._replace(dump=dump)
        return [errors.get(row, pick) for row, pick in enumerate(picks)]

    def _best(self, row: Tensor) -> dict[str, Any]:
        values, ids = (x[0] for x in self._kernels.top_k(row[None], _DUMPED))
        return {"ids": ids[ids >= 0].tolist(), "logits": values[ids >= 0].tolist()}
