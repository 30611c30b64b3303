"""Loads a worker's weights for the first time, and later writes new ones over them."""

import copy
import functools
from dataclasses import replace

import torch

from dovetail_engine import machine
from dovetail_engine.cache.capacity import Capacity
from dovetail_engine.layers.causal_lm import CausalLM
from dovetail_engine.layers.layer_range import LayerRange
from dovetail_engine.layers.linear_methods import Packer
from dovetail_engine.layers.model import Model
from dovetail_engine.layers.mtp import MTP_MARK
from dovetail_engine.layers.packers import CheckingPacker, FirstPacker, OverwritingPacker
from dovetail_engine.layers.vision.tower import Tower
from dovetail_engine.layers.weights import TensorSource, WeightLoader
from dovetail_engine.protocol.errors import ModelError
from dovetail_kernels.interface import Kernels


class LoadedWeights:
    """An update reads one matrix at a time, so it needs no second copy of the weights."""

    def __init__(
        self,
        model: Model,
        layer_range: LayerRange,
        source: TensorSource,
        kernels: Kernels,
        dtype: torch.dtype,
        capacity: Capacity,
    ) -> None:
        """This gives `model` its weights."""
        self._bare_model = copy.deepcopy(model)
        self._layer_range = layer_range
        self._kernels = kernels
        self._new_loader = functools.partial(
            WeightLoader,
            kernels=kernels,
            dtype=dtype,
            positions=capacity.max_model_len,
            short_window=capacity.short_window,
            rope_tables={},
        )
        packer = FirstPacker(kernels)
        model.load(layer_range, self._new_loader(source, packer=packer))
        self._kept = packer.kept

    def check(self, source: TensorSource) -> None:
        """Raise a `ModelError` unless `overwrite` can take all of these. It changes nothing."""
        self._load_again(source, CheckingPacker(self._kept))

    def overwrite(self, source: TensorSource) -> None:
        """If this raises, old and new weights are mixed."""
        self._load_again(source, OverwritingPacker(self._kept, self._kernels))

    def _load_again(self, source: TensorSource, packer: Packer) -> None:
        model = copy.deepcopy(self._bare_model)
        if isinstance(model, CausalLM) and MTP_MARK not in source:
            # Trainers drop the multi-token head. It only drafts, so the old one can stay.
            model = replace(model, mtp=None)
        model.load(self._layer_range, self._new_loader(source, packer=packer))
        machine.release_freed_memory()


class LoadedTower:
    """A trainer that tunes only the text model may leave the tower out of its updates."""

    def __init__(
        self, bare: Tower, source: TensorSource, kernels: Kernels, dtype: torch.dtype
    ) -> None:
        self._bare = bare
        self._kernels = kernels
        self._dtype = dtype
        self._updated = False
        packer = FirstPacker(kernels)
        self.tower = self._load(source, packer)
        self._kept = packer.kept

    def check(self, source: TensorSource | None) -> None:
        if source is not None:
            self._load(source, CheckingPacker(self._kept))
        elif self._updated:  # A replica that starts later reads only the last update.
            raise ModelError("The weights lack the vision tower, which an earlier update changed.")

    def overwrite(self, source: TensorSource | None) -> None:
        if source is not None:
            self._updated = True
            self._load(source, OverwritingPacker(self._kept, self._kernels))

    def _load(self, source: TensorSource, packer: Packer) -> Tower:
        tower = copy.deepcopy(self._bare)
        tower.load(WeightLoader(source, self._kernels, self._dtype, positions=0, packer=packer))
        source.check_all_taken()
        return tower
