"""A product of the experts, as the tuner sees it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dovetail_kernels.gpu.arrivals import ArrivalCounters
from dovetail_kernels.gpu.experts import tile_tables
from dovetail_kernels.gpu.experts.matmul import ExpertProduct, expert_matmul
from dovetail_kernels.gpu.experts.routing import RoutedRows
from dovetail_kernels.gpu.linear.problem import MatmulProblem
from dovetail_kernels.gpu.linear.weight import MatmulInput
from dovetail_kernels.gpu.tuning.tiles import Tile, TileRunner, TileTable
from dovetail_kernels.interface.experts import Gate


@dataclass(frozen=True)
class ExpertProblem:
    matmul: MatmulProblem
    """What it shares with a dense product: its weight, its types and its output's layout."""
    gate: Gate
    is_first: bool
    combines: bool

    @property
    def name(self) -> str:
        _, *formats = self.matmul.name.split()
        words = [
            f"experts {self.gate.top_k}/{len(self.matmul.weight.data)}",
            "gate_up" if self.is_first else "down",
            *(word for word in formats if not word.startswith("span=")),  # K is summed in one run.
        ]
        if self.combines:
            words.append("combined")
        if not self.gate.renormalise:
            words.append("unnormalised")
        if self.gate.scales is not None:
            words.append("scaled")
        return " ".join(words)

    @property
    def plain_tile(self) -> Tile:
        return self.matmul.plain_tile

    @property
    def default_tiles(self) -> TileTable:
        matmul = self.matmul
        return tile_tables.default_tiles(
            matmul.weight, matmul.input_dtype.itemsize, self.gate.top_k, self.combines, matmul.chip
        )

    def candidates(self, rows: int) -> Sequence[Tile]:
        matmul = self.matmul
        return tile_tables.candidates(
            matmul.weight, matmul.input_dtype.itemsize, self.gate.top_k, self.combines, rows
        )

    def sample(self, rows: int) -> TileRunner:
        """The first product's run includes the routing, which some of its tiles do themselves."""
        matmul = self.matmul
        stack = matmul.weight
        device = stack.data.device
        product = ExpertProduct(stack, self.is_first, matmul.gating)
        copies = rows * self.gate.top_k
        x = MatmulInput.random(rows if self.is_first else copies, stack, matmul.input_dtype)
        stride = max(matmul.output_stride, product.columns)
        offset = matmul.output_offset
        storage = stack.data.new_empty(offset + copies * stride, dtype=matmul.output_dtype)
        out = storage.as_strided((copies, product.columns), (stride, 1), offset)
        combined = out.new_empty((rows, product.columns)) if self.combines else None

        generator = None if device.type == "meta" else torch.Generator(device).manual_seed(rows)
        logits = torch.rand(rows, len(stack.data), generator=generator, device=device)
        logits[:, -1] = 1.0  # One expert has every row, and so has full tiles.
        positions = torch.arange(rows, dtype=torch.int32, device=device)
        counters = ArrivalCounters(device)
        already_routed = RoutedRows(logits, positions, self.gate, counters)
        already_routed.route()

        def run(tile: Tile) -> Tensor:
            routed = already_routed
            if self.is_first:
                routed = RoutedRows(logits, positions, self.gate, counters)
            expert_matmul(x, product, routed, out, tile, combined)
            return out if combined is None else combined

        return run
