"""The memory in which a worker's layers keep earlier tokens: KV buffers and recurrent states."""

from collections.abc import Sequence

import torch

from dovetail_engine.cache.capacity import Capacity
from dovetail_engine.cache.layout import CacheLayout
from dovetail_engine.cache.specs import HistorySpec, LayerSpec, RecurrentSpec, SharedSpec
from dovetail_engine.layers.attention import LayerCache
from dovetail_engine.layers.decoder import Cache
from dovetail_engine.layers.delta_net import LayerState
from dovetail_engine.worker.step_inputs import StepViews
from dovetail_kernels.interface import Kernels
from dovetail_kernels.interface.recurrent import INPUTS_KEPT


class LayerCaches:
    def __init__(
        self,
        kernels: Kernels,
        specs: Sequence[LayerSpec],
        layers: Sequence[int],
        capacity: Capacity,
        dtype: torch.dtype,
    ) -> None:
        """`specs` are those of the whole model, of which the worker holds `layers`."""
        layout = CacheLayout(specs)
        self._layers = layers
        places = layout.buffers(layers)
        self._groups = layout.group_of_layer
        keys = {place.buffer for place in places.values()}
        buffers = {key: kernels.attention.new_cache(capacity.pages, key[0], dtype) for key in keys}
        self._buffers = {}
        for layer, place in places.items():
            heads = layout.groups[self._groups[layer]].heads
            buffer = buffers[place.buffer]
            self._buffers[layer] = kernels.attention.view_cache(buffer, heads, place.part)
        self._states: dict[int, object] = {}
        for layer in layers:
            match specs[layer]:
                case RecurrentSpec(shape):
                    self._states[layer] = kernels.recurrent.new_states(capacity.states, shape)
                case SharedSpec(source):
                    self._buffers[layer] = self._buffers[source]
                    self._groups[layer] = self._groups[source]
                case HistorySpec(width):
                    size = capacity.states, INPUTS_KEPT, width
                    self._states[layer] = torch.empty(size, device=kernels.device)
        self.by_group = {self._groups[layer]: buffer for layer, buffer in self._buffers.items()}
        """A KV buffer for each group of which the worker holds a layer."""

    def bind(self, views: StepViews) -> list[Cache]:
        """Each layer's memory, with a step's places in it."""
        return [
            LayerState(self._states[layer], views.recurrent)
            if layer in self._states
            else self._paged(layer, views)
            for layer in self._layers
        ]

    def _paged(self, layer: int, views: StepViews) -> LayerCache:
        return LayerCache(self._buffers[layer], views.paged[self._groups[layer]])
