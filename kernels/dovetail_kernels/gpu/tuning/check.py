"""The start-up check: a tile is used only once it has given the plain tile's bits on this GPU."""

import contextlib
import traceback
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from dovetail_kernels.gpu.tuning.tiles import Problem, Tile, TileRunner, TileTable, tile_for

_GARBAGE = 101  # Every type can hold it.


class Fault(NamedTuple):
    """Why a tile cannot be used."""

    reason: str
    too_large: bool = False


def faults_on_sample(run: TileRunner, plain: Tile, tiles: Collection[Tile]) -> dict[Tile, Fault]:
    """The tiles that do not run, or that give other bits than `plain`."""
    expected = _take_bytes(run(plain))
    faults = {}
    for tile in tiles:
        result = _result_or_fault(run, tile)
        if isinstance(result, Fault):
            faults[tile] = result
        elif not torch.equal(_take_bytes(result), expected):
            faults[tile] = Fault("its bits differ from the plain tile's")
    return faults


def start_up_faults(problem: Problem, tiles: Collection[Tile]) -> dict[Tile, Fault]:
    """Each tile runs on one row, and on two full blocks of rows with a ragged third."""
    tiles_by_rows = defaultdict(list)
    for tile in tiles:
        tiles_by_rows[1].append(tile)
        tiles_by_rows[2 * tile.block_m + 5].append(tile)
    faults: dict[Tile, Fault] = {}
    for rows, wanted in tiles_by_rows.items():
        if left := [tile for tile in wanted if tile not in faults]:
            faults |= faults_on_sample(problem.sample(rows), problem.plain_tile, left)
    return faults


def checked_table(problem: Problem, table: TileTable) -> tuple[TileTable, dict[Tile, Fault]]:
    """The table with a substitute for each tile that fails, and what is wrong with those."""
    with _restoring_reserved_memory():
        tried = [*dict.fromkeys(table.values())]
        faults = start_up_faults(problem, tried)

        def passes(tile: Tile) -> bool:
            if tile not in tried:
                tried.append(tile)
                faults.update(start_up_faults(problem, [tile]))
            return tile not in faults

        checked = dict(table)
        for max_rows, tile in table.items():
            if tile in faults:
                substitutes = _substitutes(problem, table, max_rows, faults[tile])
                checked[max_rows] = next(filter(passes, substitutes), problem.plain_tile)
    return checked, {tile: faults[tile] for tile in table.values() if tile in faults}


def _substitutes(problem: Problem, table: TileTable, max_rows: float, fault: Fault) -> list[Tile]:
    """What may take the rows of a tile that has failed, from the fastest to the slowest."""
    tile = table[max_rows]
    substitutes = []
    if fault.too_large:  # Each stage has buffers of its own in shared memory.
        substitutes += [tile._replace(num_stages=n) for n in range(tile.num_stages - 1, 1, -1)]
    substitutes.append(tile_for(problem.default_tiles, max_rows))

    larger = [other for limit, other in table.items() if limit > max_rows]
    # A split sum's scratch memory grows with the rows, so such a tile is never given more of them.
    smaller = [other for limit, other in table.items() if limit < max_rows and not other.split_k]
    smaller.reverse()
    substitutes += [*larger[:1], *smaller[:1], tile._replace(plain=True)]
    return [*substitutes, *larger[1:], *smaller[1:]]


def _result_or_fault(run: TileRunner, tile: Tile) -> Tensor | Fault:
    try:
        return run(tile)
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise  # No other tile would do better.
    except Exception as error:  # A compiler can raise anything.
        # The error and its frames refer to each other, and would keep the sample's memory.
        traceback.clear_frames(error.__traceback__)
        if isinstance(error, OutOfResources):
            amounts = f"{error.required}, where the limit is {error.limit}"
            return Fault(f"it does not fit the GPU's {error.name} ({amounts})", too_large=True)
        # Triton's errors quote the source first, and end with the cause.
        cause = str(error).strip().rpartition("\n")[2]
        return Fault(f"it does not compile or launch ({type(error).__name__}: {cause:.200})")


def _take_bytes(result: Tensor) -> Tensor:
    """Copy a result and spoil it, or a tile that wrote nothing would pass on what was left."""
    copy = result.clone(memory_format=torch.contiguous_format)
    result.fill_(_GARBAGE)
    return copy.flatten().view(torch.uint8)


@contextlib.contextmanager
def _restoring_reserved_memory() -> Iterator[None]:
    """Leave torch with as much of the GPU as it had, since the KV cache is sized by that figure.

    Emptying its cache gives back the samples, but also the scratch memory of the steps so far.
    """
    reserved = torch.cuda.memory_reserved()
    yield
    torch.cuda.empty_cache()
    if (scratch_bytes := reserved - torch.cuda.memory_reserved()) > 0:
        torch.empty(scratch_bytes, dtype=torch.uint8, device="cuda")
