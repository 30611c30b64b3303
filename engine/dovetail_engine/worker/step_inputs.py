"""A step's inputs on the device, at addresses that depend only on its row count."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from dovetail_engine.cache.capacity import Capacity
from dovetail_engine.cache.specs import CacheSpec, SlidingWindowSpec
from dovetail_engine.layers.encoder import Encoder
from dovetail_engine.layers.module import EncoderRows
from dovetail_engine.layers.rope import long_rope_offset
from dovetail_engine.protocol.images import TwoWayLayers
from dovetail_engine.protocol.step import SchedulerOutput
from dovetail_engine.worker.image_rows import FeatureSpan, RowChanges
from dovetail_engine.worker.slots import RequestSlots, aligned
from dovetail_kernels.interface import Kernels
from dovetail_kernels.interface.attention import KVCache, PagedBatch, StepShape
from dovetail_kernels.interface.recurrent import (
    COLUMNS,
    COUNT,
    ROW,
    SETTLED,
    START,
    TARGET,
    StateBatch,
)


class InputSection(Protocol):
    """A part of a step's upload that another object lays out and reads."""

    def size(self, rows: int) -> int:
        """Its length in a step that is padded to `rows`. This is a multiple of 4."""

    def lay_out(self, step: SchedulerOutput, rows: int) -> np.ndarray:
        """Its int32 values. The slots know of the step's new requests by now."""


class PageUpdates:
    """A step's new page entries, as `StepKernels.begin` takes them."""

    def __init__(self, slots: RequestSlots) -> None:
        self._slots = slots

    def size(self, rows: int) -> int:
        return 2 * aligned(rows * len(self._slots.page_tables))

    def lay_out(self, step: SchedulerOutput, rows: int) -> np.ndarray:
        section = np.full(self.size(rows), -1, np.int32)
        columns = section.reshape(2, -1)
        count = len(step.page_updates) // 4
        if count > columns.shape[1]:  # A request has come with many pages from the prefix cache.
            self._slots.write_pages(step)
        elif count:
            columns[:, :count] = self._slots.page_entries(step)
        return section


class StepViews(NamedTuple):
    tokens: Tensor
    paged: list[PagedBatch]
    """There is one for each group of layers."""
    recurrent: StateBatch
    """This is empty unless the model has recurrent layers."""
    adapters: Tensor | None
    encoder_rows: EncoderRows | None
    sections: dict[InputSection, Tensor]
    feature_rows: Tensor | None
    mrope_positions: Tensor | None


class _Columns:
    """Where the columns lie that follow the tokens, positions and first pages. 0 means absent."""

    def __init__(self, capacity: Capacity) -> None:
        images = capacity.images
        self.count = 3
        self.mrope = bool(images and images.mrope_section)
        self.horizons = self._add(bool(capacity.encoder_tokens or _two_way(capacity) != "none"))
        self.rope = self._add(3 if self.mrope else bool(capacity.short_window))
        self.like_positions = slice(3, self.count)
        """These equal the positions in a row of text, unless its rope is shifted."""
        self.adapters = self._add(bool(capacity.max_loras))
        self.features = self._add(bool(images))
        self.encoder = self._add(2 * bool(capacity.encoder_tokens))

    def _add(self, width: int) -> int:
        self.count += width
        return self.count - width if width else 0


def _two_way(capacity: Capacity) -> TwoWayLayers:
    return capacity.images.two_way if capacity.images else "none"


class StepInputs:
    """One buffer holds the tokens, their positions and first pages, the states and the work lists.

    Groups of layers with the same cache spec share a work list. The host's copy is made anew for
    each step, because the transfer of the last one may still be pending.
    """

    def __init__(
        self,
        kernels: Kernels,
        capacity: Capacity,
        slots: RequestSlots,
        caches: dict[int, KVCache],
        encoder: Encoder | None,
        sections: Sequence[InputSection] = (),
    ) -> None:
        """`caches` has a KV buffer for each group of which this worker holds a layer."""
        self._kernels = kernels
        self._capacity = capacity
        self._slots = slots
        self._encoder = encoder
        self._page_updates = PageUpdates(slots)
        self._sections = [self._page_updates, *sections] if kernels.step else [*sections]
        self._caches = {capacity.groups[group]: cache for group, cache in caches.items()}
        self._columns = _Columns(capacity)
        self._counting = torch.arange(capacity.max_batch_tokens).to(kernels.device, torch.int32)
        self._plans = any(map(len, self._smallest_work_lists(rows=1)))
        """Whether the back end has any use for work lists. Asking for none would take time."""
        size = sum(self._sizes(capacity.max_batch_tokens))
        self._buffer = torch.zeros(size, dtype=torch.int32, device=kernels.device)
        self._rows = 0  # Those of the last step, with its padding.

    @property
    def positions(self) -> Tensor:
        """Those of the last step's rows, which the host may know only as upper bounds."""
        return self._buffer[aligned(self._rows) :][: self._rows]

    def upload(self, step: SchedulerOutput, rows: int) -> list[FeatureSpan]:
        """Update the slots, and lay the step out with padding up to `rows`.

        Returns the features of images that the step reads.
        """
        self._slots.admit(step)
        self._rows = rows
        starts, counts, slots = map(np.asarray, (step.starts, step.counts, step.slots))
        positions = starts
        if len(step.tokens) > len(slots):
            first_rows = counts.cumsum() - counts
            positions = (starts - first_rows).repeat(counts) + np.arange(len(step.tokens))
            slots = slots.repeat(counts)
        at = self._columns
        columns = np.zeros((at.count, aligned(rows)), np.int32)
        columns[1] = -1  # This position marks a row of padding.
        columns[:3, : len(slots)] = step.tokens, positions, slots * self._slots.pages_per_slot
        if at.horizons or at.rope:
            columns[at.like_positions] = columns[1]
        if at.adapters:
            columns[at.adapters] = -1
            columns[at.adapters, : len(slots)] = self._slots.adapters[slots]
        features = self._add_images(step, positions, columns) if at.features else []
        if self._encoder:
            entries = self._encoder.position_rows(np.asarray(step.tokens), positions)
            types = positions >= self._slots.second_segments[slots]
            columns[at.encoder : at.encoder + 2, : len(slots)] = entries, types
            columns[at.horizons, : len(slots)] = (starts + counts - 1).repeat(counts)
        elif self._capacity.short_window:
            offset = long_rope_offset(self._capacity.short_window, self._capacity.page_size)
            rope = columns[at.rope : at.like_positions.stop, : len(slots)]
            rope[:, np.isin(slots, step.long_rope)] += offset
        inputs = columns.ravel()
        if self._plans or self._capacity.states or self._sections:
            sections = [section.lay_out(step, rows) for section in self._sections]
            lists = self._work_lists(starts, counts, rows)
            inputs = np.concatenate([inputs, *sections, *self._states(step, rows), *lists])
        self._kernels.runtime.upload_into(inputs, self._buffer)
        if step.inexact:
            self._move_back(step, rows)
        if not self._kernels.step:  # Otherwise `begin` does this, inside the step's capture.
            self._slots.write_pages(step)
            self._slots.fill_tokens(columns[0], self._buffer)
        return features

    def begin(self, views: StepViews) -> None:
        """Complete the uploaded step from the slots, and the slots from it."""
        if step_kernels := self._kernels.step:
            slots = self._slots
            page_updates = views.sections[self._page_updates].view(2, -1)
            step_kernels.begin(views.tokens, slots.last_tokens, slots.page_tables, page_updates)

    def views(self, rows: int) -> StepViews:
        """Where `upload` puts a step of `rows` rows."""
        sizes = self._sizes(rows)
        columns, *parts = self._buffer[: sum(sizes)].split(sizes)
        sections = dict(zip(self._sections, parts, strict=False))
        sequences, snapshots, *lists = parts[len(sections) :]
        at = self._columns
        columns = columns.view(at.count, -1)[:, :rows]
        tokens, positions, first_page = columns[:3]
        rope_positions = columns[at.rope] if at.rope else None
        by_spec = dict(zip(self._caches, lists, strict=False))
        paged = [
            PagedBatch(
                positions,
                first_page,
                table,
                work_list=by_spec.get(spec),
                max_positions=self._capacity.max_model_len,
                last_positions=columns[at.horizons] if self._looks_ahead(spec) else None,
                # Under M-RoPE, each row has its own entry in a table that is made for the step.
                rope_positions=self._counting[:rows] if at.mrope else rope_positions,
            )
            for spec, table in zip(self._capacity.groups, self._slots.page_tables, strict=True)
        ]
        return StepViews(
            tokens=tokens,
            paged=paged,
            recurrent=StateBatch(sequences.view(-1, COLUMNS), snapshots[:rows]),
            adapters=columns[at.adapters] if at.adapters else None,
            encoder_rows=EncoderRows(*columns[at.encoder : at.encoder + 2]) if at.encoder else None,
            sections=sections,
            feature_rows=columns[at.features] if at.features else None,
            mrope_positions=columns[at.rope : at.rope + 3] if at.mrope else None,
        )

    def _looks_ahead(self, spec: CacheSpec) -> bool:
        if _two_way(self._capacity) == "sliding":
            return isinstance(spec, SlidingWindowSpec)
        return bool(self._columns.horizons)

    def _add_images(
        self, step: SchedulerOutput, positions: np.ndarray, columns: np.ndarray
    ) -> list[FeatureSpan]:
        assert self._slots.images is not None
        at = self._columns
        columns[at.features] = -1
        changes = RowChanges(
            tokens=columns[0],
            features=columns[at.features],
            horizons=columns[at.horizons] if at.horizons else None,
            rope_positions=columns[at.rope : at.rope + 3] if at.mrope else None,
        )
        return self._slots.images.change(step, positions, changes)

    def _move_back(self, step: SchedulerOutput, rows: int) -> None:
        """Correct every position of the inexact sequences. A work list holds none."""
        slots = np.asarray(step.slots)
        sequences = np.array(step.inexact)
        is_inexact = np.zeros(len(slots), np.bool_)
        is_inexact[sequences] = True
        moved = is_inexact.repeat(step.counts).nonzero()[0]
        width = aligned(rows)
        columns = [1, *range(self._columns.count)[self._columns.like_positions]]
        places = [column * width + moved for column in columns]
        owners = [slots.repeat(step.counts)[moved]] * len(columns)
        if self._capacity.states:
            sections = sum(section.size(rows) for section in self._sections)
            states = self._columns.count * width + sections
            places.append(states + sequences * COLUMNS + START)
            owners.append(slots[sequences])
        self._slots.move_back(np.concatenate(places), np.concatenate(owners), self._buffer)

    def _sizes(self, rows: int) -> Sequence[int]:
        """The length of each part of the buffer. These depend on the row count alone."""
        sections = [section.size(rows) for section in self._sections]
        others = [*self._states(SchedulerOutput(), rows), *self._smallest_work_lists(rows)]
        return [self._columns.count * aligned(rows), *sections, *map(len, others)]

    def _smallest_work_lists(self, rows: int) -> list[np.ndarray]:
        """Those of a step of one token, padded to `rows`."""
        return self._work_lists(np.zeros(1, np.int32), np.ones(1, np.int32), rows)

    def _states(self, step: SchedulerOutput, rows: int) -> tuple[np.ndarray, np.ndarray]:
        """The two tensors of a `StateBatch`, flat."""
        if not self._capacity.states:
            return np.zeros(0, np.int32), np.zeros(0, np.int32)
        sequences = np.zeros((min(rows, self._capacity.max_batch_size), COLUMNS), np.int32)
        running = sequences[: len(step.slots)]
        counts = np.asarray(step.counts)
        running[:, ROW] = counts.cumsum() - counts
        running[:, COUNT] = counts
        running[:, START] = step.starts
        running[:, SETTLED : TARGET + 1] = np.reshape(step.states, (-1, 4))
        snapshots = np.full(aligned(rows), -1, np.int32)
        snapshots[step.snapshots[::2]] = step.snapshots[1::2]
        return sequences.ravel(), snapshots

    def _work_lists(self, starts: np.ndarray, counts: np.ndarray, rows: int) -> list[np.ndarray]:
        causal = not self._capacity.encoder_tokens
        shape = StepShape(starts, counts, rows, self._capacity.max_batch_size, causal)
        return [
            self._kernels.attention.plan(
                shape, cache, spec.window if isinstance(spec, SlidingWindowSpec) else None
            )
            for spec, cache in self._caches.items()
        ]
