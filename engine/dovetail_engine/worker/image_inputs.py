"""Brings a step's image features to the layers, at an address that never changes."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from dovetail_engine.cache.capacity import Capacity
from dovetail_engine.layers.model import Model
from dovetail_engine.layers.module import ImageInputs, Workspace
from dovetail_engine.layers.rope import mrope_axes
from dovetail_engine.worker.image_rows import FeatureSpan
from dovetail_engine.worker.step_inputs import StepViews


class ImageStaging:
    """Only the first rank of the first stage has `features`. It sends the others a step's rows."""

    def __init__(
        self,
        model: Model,
        workspace: Workspace,
        capacity: Capacity,
        features: Mapping[bytes, Tensor] | None,
    ) -> None:
        assert capacity.images is not None
        self._kernels = workspace.kernels
        self._features = features
        device = workspace.kernels.device
        self._staged = workspace.buffer("image_features", model.config.hidden_size)
        self._counting = torch.arange(capacity.max_batch_tokens, dtype=torch.int32, device=device)
        self._axes = None
        if section := capacity.images.mrope_section:
            ((rope, head_dim),) = set(model.ropes)
            self._axes = mrope_axes(section, rope.rotary_dim(head_dim)).to(device)

    def stage(self, spans: Sequence[FeatureSpan]) -> None:
        row = 0
        for key, first, count in spans:
            if self._features is not None:
                rows = self._features[key][first : first + count]
                out = self._staged[row : row + count]
                self._kernels.rowwise.take_rows(rows, self._counting[:count], out)
            row += count
        if self._kernels.collectives:
            self._kernels.collectives.broadcast(self._staged[:row])

    def inputs(self, views: StepViews) -> ImageInputs:
        assert views.feature_rows is not None
        return ImageInputs(self._staged, views.feature_rows, views.mrope_positions, self._axes)
