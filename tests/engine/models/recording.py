"""The values that an engine was about to round, so that a reference can break ties alike.

A value that is near a tie may be rounded either way. The difference tips more values in the next
product, and a few products later the error is as large as if nothing had been rounded. So a
reference looks up each row before it rounds it. The engine must have had that row, to within the
error of fp32 arithmetic, and the reference goes on with the engine's.
"""

import contextlib
from collections import defaultdict
from unittest import mock

import torch

_NEIGHBOURS = torch.arange(-4, 4)
_SAME_ROW = 1e-5


class Recording:
    def __init__(self):
        self._rows = defaultdict(list)
        self._tables = {}

    def add(self, kind, rows):
        finite = rows[rows.isfinite().all(1)]  # A layer that shares keys leaves its own unwritten.
        self._rows[kind, rows.shape[1]].append(finite.sort(1).values)

    def nearest(self, kind, x):
        """The engine's version of each row, and the distance to it as a share of the row's size.

        Rows are compared with their values sorted, since GGUF has some in another order.
        """
        rows, order = x.reshape(-1, x.shape[-1]).float().sort(1)
        sizes = rows.abs().amax(1) + rows.square().mean().sqrt()
        table = self._table(kind, rows.shape[1])
        # Most rows are found quickly, among those whose largest value is nearest to their own.
        places = torch.searchsorted(table[:, -1].contiguous(), rows[:, -1].contiguous())
        places = (places[:, None] + _NEIGHBOURS).clamp(0, len(table) - 1)
        distances, best = (table[places] - rows[:, None]).abs().amax(2).min(1)
        places = places[range(len(rows)), best]
        if (lost := distances > _SAME_ROW * sizes).any():
            distances[lost], places[lost] = torch.cdist(rows[lost], table, p=torch.inf).min(1)
        found = torch.empty_like(rows).scatter(1, order, table[places])
        return found.view(x.shape), distances / sizes

    def _table(self, kind, width):
        """The recorded rows, in the order of their largest values."""
        if (kind, width) not in self._tables:
            rows = torch.cat(self._rows[kind, width])
            self._tables[kind, width] = rows[rows[:, -1].argsort()]
        return self._tables[kind, width]


@contextlib.contextmanager
def recording():
    """Records the engines that are built and run inside it. They capture no step."""
    from dovetail_kernels.cpu.attention.backend import CpuAttention
    from dovetail_kernels.cpu.experts.backend import CpuExperts
    from dovetail_kernels.cpu.linear.backend import CpuLinear
    from dovetail_kernels.cpu.runtime.backend import CpuRuntime

    recorded = Recording()
    attend = CpuAttention.attend

    def recording_inputs(product):
        def spy(self, x, *others):
            recorded.add("inputs", x)
            product(self, x, *others)

        return spy

    def attend_spy(self, qkv, batch, cache, window, out, *others):
        attend(self, qkv, batch, cache, window, out, *others)
        recorded.add("qkv", qkv.view(-1, cache.heads.dim))
        recorded.add("attended", out.view(-1, cache.heads.dim))

    with (
        mock.patch.object(CpuRuntime, "capture", lambda _, operations: operations),
        mock.patch.object(CpuLinear, "matmul", recording_inputs(CpuLinear.matmul)),
        mock.patch.object(
            CpuExperts, "grouped_matmul", recording_inputs(CpuExperts.grouped_matmul)
        ),
        mock.patch.object(CpuAttention, "attend", attend_spy),
    ):
        yield recorded
