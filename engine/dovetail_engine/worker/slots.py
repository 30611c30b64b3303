"""Request slots: a row for each running request, in tables that stay with the worker."""

import numpy as np
import torch
from torch import Tensor

from dovetail_engine.cache.capacity import Capacity
from dovetail_engine.cache.layout import layers_in_a_page
from dovetail_engine.protocol.sampling import SETTINGS
from dovetail_engine.protocol.step import SamplingInput, SchedulerOutput
from dovetail_kernels.interface import Kernels
from dovetail_kernels.interface.sampling import PenaltyCounts

_NEVER = 2**31 - 1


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
        self._strides = np.array([layers_in_a_page(s, capacity.groups) for s in capacity.groups])
        self._settings = np.zeros(capacity.max_batch_size, SETTINGS)
        self.last_tokens = self.page_tables.new_zeros(capacity.max_batch_size)
        self.adapters = np.full(capacity.max_batch_size, -1, np.int32)
        self.second_segments = np.full(capacity.max_batch_size, _NEVER, np.int32)

    def update(self, scheduled: SchedulerOutput) -> None:
        for slot, metadata in scheduled.new_requests.items():
            self._settings[slot] = metadata.settings
            self.adapters[slot] = scheduled.adapters.get(slot, -1)
            self.second_segments[slot] = scheduled.second_segments.get(slot, _NEVER)
        if scheduled.page_updates:
            updates = np.array(scheduled.page_updates, np.int64).reshape(-1, 4)
            groups, slots, indices, pages = updates.T
            places = groups * self.page_tables.shape[1] + slots * self.pages_per_slot + indices
            entries = (pages * self._strides[groups]).astype(np.int32)
            index, source = self._kernels.runtime.upload([places, entries])
            self.page_tables.view(-1).index_copy_(0, index, source)

    def fill_tokens(self, tokens: np.ndarray, uploaded: Tensor) -> None:
        """In the device's copy of `tokens`, put each slot's last token where it is asked for."""
        if len(rows := (tokens < 0).nonzero()[0]):
            places, slots = self._kernels.runtime.upload([rows, ~tokens[rows]])
            uploaded.index_copy_(0, places, self.last_tokens.index_select(0, slots))

    def keep_tokens(self, slots: np.ndarray, tokens: Tensor) -> None:
        """A failed draw gives -1. It is kept as 0, so that the row after it can still be run."""
        (places,) = self._kernels.runtime.upload([slots.astype(np.int64)])
        self.last_tokens.index_copy_(0, places, tokens.clamp(min=0).int())

    def settings(self, inputs: SamplingInput) -> np.ndarray:
        """The sampling settings of each draw."""
        settings = self._settings.take(inputs.slots)
        settings["counter"] += inputs.positions
        for draw, metadata in inputs.metadata.items():
            settings[draw] = metadata.settings
        return settings


class TokenCounts:
    """For penalties: how often each slot's request has seen each token. Only a sampler has them."""

    def __init__(self, kernels: Kernels, capacity: Capacity, vocab_size: int) -> None:
        self._kernels = kernels
        self._size = vocab_size
        # A row is cleared when it is first needed, so on a CPU the others take no memory.
        self._counts = torch.empty(capacity.max_batch_size, vocab_size, device=kernels.device)

    def update(self, inputs: SamplingInput) -> None:
        for slot, history in inputs.new_counts.items():
            self._counts[slot].zero_()
            self._add(slot * self._size + np.unique(np.array(history.prompt, np.int64)), 0.5)
            self._add(slot * self._size + np.array(history.output, np.int64), 1.0)
        if inputs.count_updates:
            slots, tokens = np.array(inputs.count_updates, np.int64).reshape(-1, 2).T
            self._add(slots * self._size + tokens, 1.0)

    def penalties(self, slots: np.ndarray, settings: np.ndarray) -> PenaltyCounts | None:
        """The kernel's argument for rows of these slots and settings, if any has penalties."""
        if not settings["penalised"].any():
            return None
        columns = [settings[name].copy() for name in PenaltyCounts._fields[2:]]
        slots = np.where(settings["penalised"], slots, -1).astype(np.int64)
        return PenaltyCounts(self._counts, *self._kernels.runtime.upload([slots, *columns]))

    def _add(self, places: np.ndarray, amount: float) -> None:
        if len(places):
            amounts = np.full(len(places), amount, np.float32)
            index, source = self._kernels.runtime.upload([places, amounts])
            self._counts.view(-1).index_add_(0, index, source)
