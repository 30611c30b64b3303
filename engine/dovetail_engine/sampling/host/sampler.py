"""Samples from logits in host memory: inline, or in one of a pool's actors."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dovetail_engine.protocol.sampling import (
    CHANGE_ORDER,
    LogitChange,
    SampledToken,
    SamplingMetadata,
)
from dovetail_engine.sampling import drawing
from dovetail_engine.sampling.drawing import SamplingBatch
from dovetail_engine.sampling.host.plugins import PluginError, Plugins
from dovetail_kernels.backends import host_kernels

_DUMPED = 12


def warm_up_metadata(vocab_size: int) -> SamplingMetadata:
    """A row that calls on every kernel of the dense path."""
    changes = dict.fromkeys(CHANGE_ORDER, LogitChange(np.zeros(1, np.int32)))
    mask = np.full(-(-vocab_size // 32), -1, np.int32)
    return SamplingMetadata(
        temperature=1.0,
        top_p=0.9,
        min_p=0.0,
        top_k=0,
        seed=0,
        counter=0,
        logprobs=2,
        processed=True,
        sampling_mask=True,
        mask=mask,
        changes=changes,
    )


class HostSampler:
    def __init__(self, plugins: Plugins, threads: int, path: str) -> None:
        self._kernels = host_kernels(threads)
        self._plugins = plugins
        self._path = path

    def warm_up(self) -> None:
        self.sample(torch.zeros(1, 2), [warm_up_metadata(2)])

    def sample(self, raw: Tensor, rows: Sequence[SamplingMetadata]) -> list[SampledToken]:
        """`raw` is left as it is, so a row can be tried again if this process dies."""
        kernels = self._kernels
        rows = self._greedy_where_sure(raw, rows)
        errors = {}
        edited = raw
        if any(row.mask is not None or row.changes or row.plugins for row in rows):
            edited = torch.from_numpy(raw.numpy().copy())
            drawing.apply_edits(kernels, edited, SamplingBatch.of(rows))
        for index, row in enumerate(rows):
            if row.plugins and row.forced is None:
                try:
                    rows[index] = replace(row, forced=self._plugins.run(edited[index], row))
                except PluginError as error:
                    errors[index] = SampledToken(None, str(error), self._path)
        batch = SamplingBatch.of(rows)
        arrays = kernels.runtime.download(drawing.draw(kernels, raw, edited, batch))
        sampled = drawing.sampled_tokens(arrays, batch, self._path)
        for index, row in enumerate(rows):
            if row.dump:
                dump = {"before": self._best(raw[index]), "after": self._best(edited[index])}
                sampled[index] = sampled[index]._replace(dump=dump)
        return list((sampled | errors).values())

    def _greedy_where_sure(
        self, raw: Tensor, rows: Sequence[SamplingMetadata]
    ) -> list[SamplingMetadata]:
        if not any(row.greedy_from for row in rows):
            return list(rows)
        summary = self._kernels.sampling.summarise(raw)
        top1 = np.exp(summary.peak.numpy().astype(float) - summary.logsumexp.numpy())
        return [
            replace(row, top_k=1) if row.greedy_from and best >= row.greedy_from else row
            for row, best in zip(rows, top1, strict=True)
        ]

    def _best(self, row: Tensor) -> dict[str, Any]:
        values, ids = (x[0] for x in self._kernels.sampling.top_k(row[None], _DUMPED))
        return {"ids": ids[ids >= 0].tolist(), "logits": values[ids >= 0].tolist()}
