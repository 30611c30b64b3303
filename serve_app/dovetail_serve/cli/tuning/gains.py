"""The table with which `dovetail tune` ends."""

from collections import defaultdict
from collections.abc import Mapping

from rich import box
from rich.console import Console
from rich.table import Column, Table

from dovetail_kernels.interface.tuning import TuningCase, TuningResult


def show_gains(results: Mapping[TuningCase, TuningResult]) -> None:
    """Only the cases that get a new tile have a line."""
    console = Console(highlight=False, markup=False)
    for message in dict.fromkeys(each for result in results.values() for each in result.rejected):
        console.print(message, soft_wrap=True)

    changed: defaultdict[str, dict[int, TuningResult]] = defaultdict(dict)
    for case in sorted(results):
        if results[case].tile:
            changed[case.problem][case.rows] = results[case]
    for problem, by_rows in changed.items():
        console.print(f"\n{problem}", style="bold", soft_wrap=True)
        console.print(_table(by_rows))
    count = sum(map(len, changed.values()))
    console.print(f"\n{count} of {len(results)} cases get a new tile. The rest keep the default.")


def _table(by_rows: Mapping[int, TuningResult]) -> Table:
    headings = ("rows", "default µs", "tuned µs", "speed-up")
    figures = (Column(heading, justify="right") for heading in headings)
    table = Table(*figures, "tile", box=box.SIMPLE_HEAD, show_edge=False)
    for rows, result in by_rows.items():
        default = result.default_microseconds
        table.add_row(
            str(rows),
            f"{default:.1f}" if default else "dropped",
            f"{result.microseconds:.1f}",
            f"{default / result.microseconds:.2f}x" if default else "",
            result.tile,
        )
    return table
