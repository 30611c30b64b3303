"""Request slots: a row for each running request, in tables that stay with the worker."""

import numpy as np
import torch

from dovetail_engine.cache.capacity import Capacity
from dovetail_engine.protocol.sampling import SETTINGS
from dovetail_engine.protocol.step import SamplingInput, SchedulerOutput
from dovetail_kernels.interface import Kernels


def aligned(count: int) -> int:
    """Each int32 input starts on 16 bytes, or Triton would compile another variant for it."""
    return -(-count // 4) * 4


class RequestSlots:
    """A step sends only what has changed. What a slot's last request left in it is never read."""

    def __init__(self, kernels: Kernels, capacity: Capacity) -> None:
        self._kernels = kernels
        self.pages_per_slot = aligned(capacity.pages_for(capacity.max_model_len))
        shape = len(capacity.groups), capacity.max_batch_size * self.pages_per_slot
        self.page_tables = torch.zeros(shape, dtype=torch.int32, device=kernels.device)
        """For each group of layers, the page lists of all slots, end to end."""
        self._settings = np.zeros(capacity.max_batch_size, SETTINGS)

    def update(self, scheduled: SchedulerOutput) -> None:
        for slot, metadata in scheduled.new_requests.items():
            self._settings[slot] = metadata.settings
        if scheduled.page_updates:
            updates = np.array(scheduled.page_updates, np.int64).reshape(-1, 4)
            groups, slots, indices, pages = updates.T
            places = groups * self.page_tables.shape[1] + slots * self.pages_per_slot + indices
            uploaded = self._kernels.upload([places, pages.astype(np.int32)])
            self.page_tables.view(-1).index_copy_(0, *uploaded)

    def settings(self, inputs: SamplingInput) -> np.ndarray:
        """The sampling settings of each draw."""
        settings = self._settings.take(inputs.slots)
        settings["counter"] += inputs.positions
        for draw, metadata in inputs.metadata.items():
            settings[draw] = metadata.settings
        return settings
