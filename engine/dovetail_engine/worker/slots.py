"""Request slots: a row for each running request, in tables that stay with the worker."""

import numpy as np
import torch
from torch import Tensor

from dovetail_engine.cache.capacity import Capacity
from dovetail_engine.cache.layout import layers_in_a_page
from dovetail_engine.protocol import cells
from dovetail_engine.protocol.sampling import SETTINGS
from dovetail_engine.protocol.step import FirstDraw, SamplingInput, SchedulerOutput
from dovetail_engine.worker.image_rows import ImageRows
from dovetail_kernels.interface import Kernels
from dovetail_kernels.interface.sampling import PenaltyCounts

_NEVER = 2**31 - 1
_NO_DRAW = FirstDraw(position=_NEVER, prompt_length=0, plain=False)
_FIRST_DRAW = np.dtype([("position", np.int64), ("prompt_length", np.int64), ("plain", np.bool_)])


def aligned(count: int) -> int:
    """Each int32 input starts on 16 bytes, or Triton would compile another variant for it."""
    return -(-count // 4) * 4


class RequestSlots:
    """A step sends only what has changed. What a slot's last request left in it is never read."""

    def __init__(
        self, kernels: Kernels, capacity: Capacity, last_tokens: Tensor | None = None
    ) -> None:
        """A draft model's slots are given the `last_tokens` of the model that it drafts for."""
        self._kernels = kernels
        self.pages_per_slot = aligned(capacity.pages_for(capacity.max_model_len))
        shape = len(capacity.groups), capacity.max_batch_size * self.pages_per_slot
        self.page_tables = torch.zeros(shape, dtype=torch.int32, device=kernels.device)
        """For each group of layers, the page lists of all slots, end to end."""
        self._strides = np.array([layers_in_a_page(s, capacity.groups) for s in capacity.groups])
        self._settings = np.zeros(capacity.max_batch_size, SETTINGS)
        if last_tokens is None:
            last_tokens = self.page_tables.new_zeros(cells.ROWS * capacity.max_batch_size)
        self.last_tokens = last_tokens
        """The table that `protocol/cells.py` describes, flat."""
        self.cells = cells.TokenCells(len(last_tokens) // cells.ROWS)
        self.first_draws = np.array([_NO_DRAW] * capacity.max_batch_size, _FIRST_DRAW)
        self.adapters = np.full(capacity.max_batch_size, -1, np.int32)
        self.second_segments = np.full(capacity.max_batch_size, _NEVER, np.int32)
        images = capacity.images
        self.images = ImageRows(images, capacity.max_batch_size) if images else None

    def admit(self, scheduled: SchedulerOutput) -> None:
        if self.images:
            self.images.admit(scheduled)
        for slot, metadata in scheduled.new_requests.items():
            self._settings[slot] = metadata.settings
            self.first_draws[slot] = scheduled.first_draws.get(slot, _NO_DRAW)
            self.adapters[slot] = scheduled.adapters.get(slot, -1)
            self.second_segments[slot] = scheduled.second_segments.get(slot, _NEVER)

    def page_entries(self, scheduled: SchedulerOutput) -> list[np.ndarray]:
        """The places of a step's new entries in the flat page tables, and what goes there."""
        updates = np.array(scheduled.page_updates, np.int64).reshape(-1, 4)
        groups, slots, indices, pages = updates.T
        places = groups * self.page_tables.shape[1] + slots * self.pages_per_slot + indices
        return [places, (pages * self._strides[groups]).astype(np.int32)]

    def write_pages(self, scheduled: SchedulerOutput) -> None:
        if scheduled.page_updates:
            index, source = self._kernels.runtime.upload(self.page_entries(scheduled))
            self.page_tables.view(-1).index_copy_(0, index, source)

    def fill_tokens(self, tokens: np.ndarray, uploaded: Tensor) -> None:
        """In the device's copy of `tokens`, replace each placeholder by the token in its cell."""
        if len(rows := (tokens < 0).nonzero()[0]):
            places, sources = self._kernels.runtime.upload([rows, ~tokens[rows]])
            uploaded.index_copy_(0, places, self.last_tokens.index_select(0, sources))

    def move_back(self, places: np.ndarray, slots: np.ndarray, uploaded: Tensor) -> None:
        """Lower the positions at these places by the draft tokens that their slots had rejected."""
        sources = self.cells.at(cells.REJECTED, slots.astype(np.int64))
        index, rejected = self._kernels.runtime.upload([places, sources])
        uploaded.index_add_(0, index, self.last_tokens.index_select(0, rejected), alpha=-1)

    def keep_tokens(self, kept_in: np.ndarray, tokens: Tensor) -> None:
        """A failed draw gives -1. It is kept as 0, so that the row after it can still be run."""
        (places,) = self._kernels.runtime.upload([kept_in.astype(np.int64)])
        self.last_tokens.index_copy_(0, places, tokens.clamp(min=0).int())

    def settings(self, inputs: SamplingInput) -> np.ndarray:
        """The sampling settings of each draw."""
        settings = self._settings.take(inputs.slots)
        settings["counter"] += inputs.positions
        for draw, metadata in inputs.metadata.items():
            settings[draw] = metadata.settings
        return settings

    def settings_at_position_zero(self, slots: np.ndarray) -> np.ndarray:
        """These slots' settings. A row's counter is the one here plus the row's position."""
        settings = self._settings.take(slots)
        settings["counter"] += 1 - self.first_draws["prompt_length"][slots]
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
        if not np.count_nonzero(settings["penalised"]):
            return None
        columns = [settings[name].copy() for name in PenaltyCounts._fields[2:]]
        slots = np.where(settings["penalised"], slots, -1).astype(np.int64)
        return PenaltyCounts(self._counts, *self._kernels.runtime.upload([slots, *columns]))

    def _add(self, places: np.ndarray, amount: float) -> None:
        if len(places):
            amounts = np.full(len(places), amount, np.float32)
            index, source = self._kernels.runtime.upload([places, amounts])
            self._counts.view(-1).index_add_(0, index, source)
