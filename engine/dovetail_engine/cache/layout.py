"""How layers with different cache specs share one pool of pages.

Layers with the same spec are dealt into groups of about equal size, and a sequence has a page
table for each group. The first layers of all groups use one KV buffer, the second layers another,
and so on. A page belongs to one group at a time, so a page that a sliding group frees can serve a
full-attention group next. A model with one kind of layer has one group, and a buffer per layer.

Where one kind of layer has smaller heads, as in Gemma 4, several such layers share each page of a
buffer, so that every group's page is about as full.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from dovetail_engine.cache.specs import CacheSpec, LayerSpec, StateSpec
from dovetail_kernels.interface.attention import UNPADDED_DIM, AttentionKernels, Heads

_MAX_GROUPS = 12  # Each group costs every sequence a page table.


class Placement(NamedTuple):
    """Where a layer's keys and values are, on one worker."""

    buffer: tuple[Heads, int]
    """The heads that the buffer is made for, and its number among those."""
    part: int
    """Which part of each page is the layer's."""


def _width(heads: Heads) -> int:
    return heads.kv * heads.dim


def _tiles(heads: Heads, wider: Heads) -> bool:
    padded = heads.dim % UNPADDED_DIM or wider.dim % UNPADDED_DIM
    return not padded and _width(wider) % _width(heads) == 0


def buffer_heads(heads: Heads, specs: Iterable[CacheSpec]) -> Heads:
    """The heads of the buffers that hold such a layer: as wide as the widest, if it tiles those.

    Their size divides that of every layer in them, since a cache may keep a scale for each head.
    """
    kinds = [spec.heads for spec in specs]
    widest = max(kinds, key=_width)
    if not _tiles(heads, widest):
        return heads
    dim = math.gcd(*(kind.dim for kind in kinds if _tiles(kind, widest)))
    cuts = widest.dim // dim
    return Heads(widest.query * cuts, widest.kv * cuts, dim)


def layers_in_a_page(spec: CacheSpec, specs: Iterable[CacheSpec]) -> int:
    """Such a layer's kernels see that many pages for each, so its page table counts in those."""
    return _width(buffer_heads(spec.heads, specs)) // _width(spec.heads)


def _group_size(buffers: list[float]) -> int:
    """The size that wastes the smallest share of any spec's groups. The larger wins a tie.

    Sizes count buffers, and `buffers` is how many each spec's layers would fill.
    """

    def groups(size: int) -> list[int]:
        return [math.ceil(count / size) for count in buffers]

    def waste(size: int) -> float:
        return max(size * n / count for n, count in zip(groups(size), buffers, strict=True))

    most = max(_MAX_GROUPS, len(buffers))
    sizes = range(math.ceil(max(buffers)), 0, -1)
    return min((size for size in sizes if sum(groups(size)) <= most), key=waste)


class CacheLayout:
    def __init__(self, specs: Sequence[LayerSpec]) -> None:
        """`specs` has an entry for each layer of the whole model."""
        self.specs = specs
        layers_of: dict[CacheSpec, list[int]] = defaultdict(list)
        for layer, spec in enumerate(specs):
            if isinstance(spec, CacheSpec):
                layers_of[spec].append(layer)
        filled = {s: len(some) / layers_in_a_page(s, layers_of) for s, some in layers_of.items()}
        size = _group_size([*filled.values()])
        self.groups: list[CacheSpec] = []
        self.group_of_layer: dict[int, int] = {}
        """This has the layers that have pages."""
        for spec, layers in layers_of.items():
            count = math.ceil(filled[spec] / size)
            # Layers are dealt in turn, so that a pipeline stage holds about as many of each group.
            for place, layer in enumerate(layers):
                self.group_of_layer[layer] = len(self.groups) + place % count
            self.groups += [spec] * count

    def buffers(self, layers: Iterable[int]) -> dict[int, Placement]:
        """Each paged layer's place, on a worker that holds just these layers."""
        keys = {}
        seen = Counter[int]()
        for layer in layers:
            if (group := self.group_of_layer.get(layer)) is not None:
                spec = self.groups[group]
                number, part = divmod(seen[group], layers_in_a_page(spec, self.groups))
                keys[layer] = Placement((buffer_heads(spec.heads, self.groups), number), part)
                seen[group] += 1
        return keys

    def token_bytes(
        self, layers: Iterable[int], attention: AttentionKernels, dtype: torch.dtype
    ) -> int:
        """What one position of one page takes on that worker."""
        buffers = {place.buffer for place in self.buffers(layers).values()}
        return sum(attention.token_bytes(heads, dtype) for heads, _ in buffers)

    @property
    def is_recurrent(self) -> bool:
        return any(isinstance(spec, StateSpec) for spec in self.specs)

    def state_bytes(self, layers: Iterable[int]) -> int:
        """What one recurrent state takes on that worker."""
        specs = (self.specs[layer] for layer in layers)
        return sum(spec.state_bytes for spec in specs if isinstance(spec, StateSpec))
