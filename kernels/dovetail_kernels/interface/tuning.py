"""Timing a back end's tiles on its device. A tile changes a kernel's speed, and never its bits."""

from typing import NamedTuple, Protocol


class TuningError(Exception):
    """The stored table cannot be read or written. The message is for the user."""


class TuningCase(NamedTuple):
    problem: str
    """The name of an operation on one shape and format."""
    rows: int


class TuningResult(NamedTuple):
    tile: str | None
    """None if no candidate is clearly faster than the default."""
    microseconds: float
    default_microseconds: float | None
    """None if the default tile cannot be used on this device."""
    rejected: tuple[str, ...] = ()
    """Each candidate that gave other bits or did not compile, with the reason."""


class Tuning(Protocol):
    def describe_table(self) -> str:
        """Say where the tiles come from."""

    def dropped_tiles(self) -> list[str]:
        """Say which tiles the start-up check has dropped so far, and why."""

    def check_writable(self) -> None:
        """Raise the `TuningError` that storing a result would, so that no work is wasted."""

    def cases(self) -> list[TuningCase]:
        """Each problem that has been run so far, at row counts up to the most that it was given."""

    def stored_result(self, case: TuningCase) -> TuningResult | None:
        """What an earlier `tune` stored, unless the start-up check has dropped that tile."""

    def tune(self, case: TuningCase) -> TuningResult:
        """Time the candidates that give the plain tile's bits, and store one for later starts."""
