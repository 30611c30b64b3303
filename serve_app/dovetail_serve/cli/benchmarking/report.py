"""Summarising the runs of `dovetail bench` as a table or as JSON."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from dovetail_serve.cli.benchmarking.invariance import InvarianceRow
from dovetail_serve.cli.benchmarking.load import LoadRun


@dataclass(frozen=True)
class ReportRow:
    url: str
    concurrency: int
    tokens_per_second: float
    """The rate of the median run. `slowest` and `fastest` give the spread."""
    slowest: float
    fastest: float
    first_token_ms: tuple[float, float]
    """Median and 99th percentile over the requests of all runs, as is `per_token_ms`."""
    per_token_ms: tuple[float, float]
    ratio: float
    """The first server's rate over this one's."""


def _percentiles(seconds: list[float]) -> tuple[float, float]:
    median, tail = 1000 * np.percentile(seconds, [50, 99])
    return float(median), float(tail)


def summarise(runs: list[LoadRun]) -> list[ReportRow]:
    groups: dict[tuple[str, int], list[LoadRun]] = {}
    for run in runs:
        groups.setdefault((run.url, run.concurrency), []).append(run)
    rows = []
    first_rate: dict[int, float] = {}
    for (url, level), group in groups.items():
        rates = [run.tokens_per_second for run in group]
        timings = [timing for run in group for timing in run.timings]
        rate = float(np.median(rates))
        first_token = _percentiles([timing.first_token for timing in timings])
        per_token = _percentiles([timing.per_token for timing in timings])
        ratio = first_rate.setdefault(level, rate) / rate
        rows.append(
            ReportRow(url, level, rate, min(rates), max(rates), first_token, per_token, ratio)
        )
    return rows


def show(rows: list[ReportRow]) -> None:
    table = Table("server", box=box.MARKDOWN)
    figures = ["concurrency", "output tok/s (range)", "first token ms (p99)", "ms per token (p99)"]
    for title in [*figures, "first ÷ this"]:
        table.add_column(title, justify="right")
    for row in rows:
        table.add_row(
            row.url,
            str(row.concurrency),
            f"{row.tokens_per_second:.1f} ({row.slowest:.1f}–{row.fastest:.1f})",
            "{:.0f} ({:.0f})".format(*row.first_token_ms),
            "{:.1f} ({:.1f})".format(*row.per_token_ms),
            f"{row.ratio:.2f}×",
        )
    Console(width=160, markup=False).print(table)


def show_invariance(rows: list[InvarianceRow]) -> None:
    table = Table("server", box=box.MARKDOWN)
    for title in ["the same alone", "in a batch", "from a warm cache", "cached tokens"]:
        table.add_column(title, justify="right")
    for row in rows:
        counts = row.alone, row.in_a_batch, row.from_a_warm_cache
        table.add_row(row.url, *(f"{n} of {row.answers}" for n in counts), str(row.cached_tokens))
    Console(width=160, markup=False).print(table)


def save(rows: list[ReportRow] | list[InvarianceRow], path: Path) -> None:
    path.write_text(json.dumps([asdict(row) for row in rows], indent=2) + "\n")
