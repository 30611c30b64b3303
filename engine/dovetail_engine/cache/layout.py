"""How layers with different cache specs share one pool of pages.

Layers with the same spec are dealt into groups of about equal size, and a sequence has a page
table for each group. The first layers of all groups use one KV buffer, the second layers another,
and so on. A page belongs to one group at a time, so a page that a sliding group frees can serve a
full-attention group next. A model with one kind of layer has one group, and a buffer per layer.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import torch

from dovetail_engine.cache.specs import CacheSpec, LayerSpec, StateSpec
from dovetail_kernels.interface import Heads

_MAX_GROUPS = 8  # Each group costs every sequence a page table.


def _group_size(counts: list[int]) -> int:
    """The size that wastes the smallest share of any spec's groups. The larger wins a tie."""

    def groups(size: int) -> list[int]:
        return [-(-count // size) for count in counts]

    def waste(size: int) -> float:
        return max(size * n / count for n, count in zip(groups(size), counts, strict=True))

    most = max(_MAX_GROUPS, len(counts))
    return min((s for s in range(max(counts), 0, -1) if sum(groups(s)) <= most), key=waste)


class CacheLayout:
    def __init__(self, specs: Sequence[LayerSpec]) -> None:
        """`specs` has an entry for each layer of the whole model."""
        self.specs = specs
        layers_of: dict[CacheSpec, list[int]] = defaultdict(list)
        for layer, spec in enumerate(specs):
            if isinstance(spec, CacheSpec):
                layers_of[spec].append(layer)
        size = _group_size([len(layers) for layers in layers_of.values()])
        self.groups: list[CacheSpec] = []
        self.group_of_layer: dict[int, int] = {}
        """This has the layers that have pages."""
        for spec, layers in layers_of.items():
            count = -(-len(layers) // size)
            # Layers are dealt in turn, so that a pipeline stage holds about as many of each group.
            for place, layer in enumerate(layers):
                self.group_of_layer[layer] = len(self.groups) + place % count
            self.groups += [spec] * count

    def buffers(self, layers: Iterable[int]) -> dict[int, tuple[Heads, int]]:
        """The key of each paged layer's KV buffer, on a worker that holds just these layers."""
        keys, seen = {}, Counter[int]()
        for layer in layers:
            if (group := self.group_of_layer.get(layer)) is not None:
                keys[layer] = self.groups[group].heads, seen[group]
                seen[group] += 1
        return keys

    def token_bytes(self, layers: Iterable[int], dtype: torch.dtype) -> int:
        """What one position of one page takes on that worker."""
        groups = {key: self.group_of_layer[layer] for layer, key in self.buffers(layers).items()}
        return sum(self.groups[group].token_bytes(dtype) for group in groups.values())

    @property
    def is_recurrent(self) -> bool:
        return any(isinstance(spec, StateSpec) for spec in self.specs)

    def state_bytes(self, layers: Iterable[int]) -> int:
        """What one recurrent state takes on that worker."""
        held = (self.specs[layer] for layer in layers)
        return sum(spec.state_bytes for spec in held if isinstance(spec, StateSpec))
