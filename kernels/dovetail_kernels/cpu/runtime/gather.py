"""The kernel with which the ranks of one machine gather, through memory that they share.

Each rank writes its part into a buffer, waits until all have, and copies the whole out. Gathers use
two buffers in turn. A rank cannot pass one gather before all have left the one before it, so no
buffer is written while it is being read, and a gather needs only one wait.
"""

import mmap
import os
from typing import NamedTuple

import torch
from torch import Tensor

from dovetail_kernels.cpu.runtime import atomics
from dovetail_kernels.cpu.runtime.native import Pointer, copy_bytes, entry_point, function, present
from dovetail_kernels.cpu.runtime.program import Absent, Launch

BUFFER_BYTES = 4 << 20
"""A larger gather goes in several rounds. This holds a row of a million logits."""

_HEADER_BYTES = 4096
_TASK_BYTES = 64 << 10

_ARRIVALS = 0  # These two are places in the shared header.
_SLEEPERS = 1

_DONE, _STARTED_AT, MICROSECONDS, ABORTED = range(4)  # These are places in a rank's own words.

_START, _PUBLISH, _MEET, _COLLECT, _END = _PHASES = 1, 2, 4, 8, 16

# A waiting rank spins, then offers its core to others, and then sleeps. These are microseconds.
_YIELD_AFTER = 20
_SLEEP_AFTER = 500


class SharedBuffers:
    """One rank's view. The memory has no name, so it is gone when its last process is."""

    def __init__(self, descriptor: int, ranks: int) -> None:
        size = _HEADER_BYTES + 2 * BUFFER_BYTES
        os.ftruncate(descriptor, size)
        memory = torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)
        os.close(descriptor)
        self.ranks = ranks
        self.header = memory[:_HEADER_BYTES].view(torch.int64)
        self.buffers = memory[_HEADER_BYTES:]
        self.words = torch.zeros(4, dtype=torch.int64)


class Contribution(NamedTuple):
    """What one rank writes: these bytes of each row, from the byte `first` of the whole row on."""

    part: Tensor
    first: int = 0
    ids: Tensor | None = None
    """With these, it writes only the rows whose ids are in `own_ids`."""
    own_ids: range = range(0)


class _GatherArgs(NamedTuple):
    part: Pointer
    part_stride: int
    part_bytes: int
    first: int
    ids: Pointer
    first_id: int
    end_id: int
    out: Pointer
    out_stride: int
    row_bytes: int
    rows: int
    row_block: int
    header: Pointer
    buffers: Pointer
    words: Pointer
    ranks: int
    phases: int


@function
def _meet(header: Pointer, words: Pointer, ranks: int) -> None:
    """Wait until every rank has come to this gather, or this one is aborted."""
    words[_DONE] += 1
    everyone = words[_DONE] * ranks
    if atomics.fetch_and_add(header + _ARRIVALS, 1) + 1 == everyone:
        if atomics.load(header + _SLEEPERS):
            atomics.wake_all_shared(header + _ARRIVALS)
        return
    since = atomics.microseconds()
    while True:
        arrivals = atomics.load(header + _ARRIVALS)
        if arrivals >= everyone or atomics.load(words + ABORTED):
            return
        waited = atomics.microseconds() - since
        if waited > _SLEEP_AFTER:
            atomics.fetch_and_add(header + _SLEEPERS, 1)
            atomics.nap_on_shared(header + _ARRIVALS, arrivals)
            atomics.fetch_and_add(header + _SLEEPERS, -1)
        elif waited > _YIELD_AFTER:
            atomics.yield_core()
        else:
            atomics.pause()


@entry_point
def _gather(arguments: Pointer, task: int) -> None:
    """Once aborted, a rank never arrives again, so it cannot let the others pass."""
    a = arguments[0]
    first_row = task * a.row_block
    end_row = min(first_row + a.row_block, a.rows)
    if atomics.load(a.words + ABORTED):
        return
    if a.phases & _START:
        a.words[_STARTED_AT] = atomics.microseconds()
    if a.phases & _PUBLISH:
        target = a.buffers + (a.words[_DONE] % 2 * BUFFER_BYTES + a.first)
        for row in range(first_row, end_row):
            if not present(a.ids) or a.first_id <= a.ids[row] < a.end_id:
                copy_bytes(a.part + row * a.part_stride, target + row * a.row_bytes, a.part_bytes)
    if a.phases & _MEET:
        _meet(a.header, a.words, a.ranks)
    if a.phases & _COLLECT and not atomics.load(a.words + ABORTED):
        source = a.buffers + (a.words[_DONE] - 1) % 2 * BUFFER_BYTES
        for row in range(first_row, end_row):
            copy_bytes(source + row * a.row_bytes, a.out + row * a.out_stride, a.row_bytes)
    if a.phases & _END:
        a.words[MICROSECONDS] += atomics.microseconds() - a.words[_STARTED_AT]


def gather(shared: SharedBuffers, own: Contribution, out: Tensor, threads: int) -> list[Launch]:
    """`own.part` and `out` are bytes."""
    rows, row_bytes = out.shape
    if row_bytes > BUFFER_BYTES:
        raise ValueError(f"A row of {row_bytes} bytes is too long to gather.")
    round_rows = BUFFER_BYTES // row_bytes
    launches = []
    for start in range(0, rows, round_rows):
        count = min(round_rows, rows - start)
        arguments = _GatherArgs(
            part=own.part[start:],
            part_stride=own.part.stride(0),
            part_bytes=own.part.shape[1],
            first=own.first,
            ids=Absent(torch.int32) if own.ids is None else own.ids[start:],
            first_id=own.own_ids.start,
            end_id=own.own_ids.stop,
            out=out[start:],
            out_stride=out.stride(0),
            row_bytes=row_bytes,
            rows=count,
            row_block=count if threads == 1 else -(-_TASK_BYTES // row_bytes),
            header=shared.header,
            buffers=shared.buffers,
            words=shared.words,
            ranks=shared.ranks,
            phases=sum(_PHASES),
        )
        launches += _launches(arguments)
    return launches


def _launches(arguments: _GatherArgs) -> list[Launch]:
    """One thread does all of a small gather. The copies of a large one are shared out."""
    tasks = -(-arguments.rows // arguments.row_block)
    if tasks == 1:
        return [Launch(_gather, 1, arguments)]
    return [
        Launch(
            _gather, tasks if phase in (_PUBLISH, _COLLECT) else 1, arguments._replace(phases=phase)
        )
        for phase in _PHASES
    ]


class _LocalIdsArgs(NamedTuple):
    ids: Pointer
    out: Pointer
    rows: int
    first: int
    last: int


@entry_point
def _local_ids(arguments: Pointer, _: int) -> None:
    a = arguments[0]
    for row in range(a.rows):
        a.out[row] = min(max(a.ids[row], a.first), a.last) - a.first


def local_ids(ids: Tensor, own: range, out: Tensor) -> Launch:
    return Launch(_local_ids, 1, _LocalIdsArgs(ids, out, len(ids), own[0], own[-1]))
