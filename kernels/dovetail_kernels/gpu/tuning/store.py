"""The file in which `dovetail tune` keeps its choices, for one GPU, Triton and set of kernels.

It is JSON: for each problem's name and each row count, the fields of a `TimedTile`.
"""

import contextlib
import fcntl
import functools
import hashlib
import json
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import triton

from dovetail_kernels.gpu.tuning.tiles import Tile
from dovetail_kernels.interface.tuning import TuningCase, TuningError

_ROW_COUNTS = {str(1 << exponent) for exponent in range(31)}


class TimedTile(NamedTuple):
    tile: Tile
    microseconds: float
    default_microseconds: float | None
    """None if the default tile cannot be used on this GPU."""


StoredTiles = dict[str, dict[int, TimedTile]]
"""By problem, and by the row count that was timed, which is a power of two."""


class TileStore:
    def __init__(self, folder: str | None, device_name: str) -> None:
        cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        # `Path.expanduser` raises for a container's user who has no home.
        self._folder = Path(os.path.expanduser(folder or f"{cache}/dovetail/tuning"))  # noqa: PTH111
        self._device = re.sub(r"[^A-Za-z0-9.]+", "-", device_name)
        name = f"{self._device}_triton-{triton.__version__}_kernels-{_kernels_digest()}.json"
        self.path = self._folder / name

    def read(self) -> StoredTiles:
        try:
            return _parse(json.loads(self.path.read_bytes()))
        except FileNotFoundError:
            return {}
        except OSError as error:
            raise TuningError(f"{self.path} cannot be read: {error.strerror}.") from None
        except (ValueError, RecursionError) as error:
            raise TuningError(f"{self.path} is damaged: {error}. Mend it or delete it.") from None

    def has_outdated_tables(self) -> bool:
        """Whether this GPU was tuned under another version of Triton or of the kernels."""
        return any(path != self.path for path in self._folder.glob(f"{self._device}_*.json"))

    def check_writable(self) -> None:
        with self._locked():
            self.read()

    def add(self, case: TuningCase, timed: TimedTile) -> None:
        """Readers see the old file or the new one, and other writers' results are kept."""
        with self._locked():
            stored = self.read()
            stored.setdefault(case.problem, {})[case.rows] = timed
            partial = self.path.with_suffix(".partial")
            with partial.open("w", encoding="utf-8") as file:
                file.write(_as_text(stored))
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with (self._folder / ".lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield
        except OSError as error:
            raise TuningError(
                f"The table cannot be stored in {self._folder}: {error.strerror}. "
                "Set tuning_dir to a folder that you can write to."
            ) from None


@functools.cache
def _kernels_digest() -> str:
    """Any change to a kernel can change what its tiles mean, or which of them is fastest."""
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    sources = [path.read_text(encoding="utf-8") for path in paths if path.is_file()]
    return hashlib.sha256(repr(sources).encode()).hexdigest()[:8]


def _as_text(stored: StoredTiles) -> str:
    content = {
        problem: {
            rows: timed._asdict() | {"tile": timed.tile._asdict()}
            for rows, timed in by_rows.items()
        }
        for problem, by_rows in stored.items()
    }
    return json.dumps(content, indent=2, sort_keys=True) + "\n"


def _parse(content: Any) -> StoredTiles:
    if not (isinstance(content, dict) and all(isinstance(each, dict) for each in content.values())):
        raise ValueError("it must be an object that has an object for each problem")
    return {
        problem: dict(_parse_entry(problem, rows, entry) for rows, entry in by_rows.items())
        for problem, by_rows in content.items()
    }


def _parse_entry(problem: str, rows: str, entry: Any) -> tuple[int, TimedTile]:
    place = f"the entry {rows!r:.20} of {problem!r:.100}"
    if rows not in _ROW_COUNTS:
        raise ValueError(f"{place} must be a row count that is a power of two")
    try:
        timed = TimedTile(**entry)
        tile = Tile(**entry["tile"])
    except TypeError:
        fields = f"{', '.join(TimedTile._fields)}, and its tile {', '.join(Tile._fields)}"
        raise ValueError(f"{place} must have the fields {fields}") from None
    if not all(isinstance(value, int) for value in tile):
        raise ValueError(f"the tile in {place} must hold whole numbers, and true or false")
    default_is_valid = timed.default_microseconds is None or _is_time(timed.default_microseconds)
    if not (_is_time(timed.microseconds) and default_is_valid):
        raise ValueError(f"the times in {place} must be positive numbers")
    return int(rows), timed._replace(tile=tile)


def _is_time(value: object) -> bool:
    return isinstance(value, int | float) and 0 < value < math.inf
