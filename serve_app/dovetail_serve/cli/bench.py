"""`dovetail bench`."""

import asyncio
from pathlib import Path
from typing import Annotated

import typer

from dovetail_serve.cli.benchmarking.invariance import InvarianceRow, measure_invariance
from dovetail_serve.cli.benchmarking.load import BenchError, Workload


def bench(
    urls: Annotated[list[str], typer.Argument(help="Servers. Ratios are the first's to each.")],
    concurrency: Annotated[str, typer.Option(help="Levels, with commas between.")] = "1,4,16",
    input_tokens: Annotated[int, typer.Option(min=1, help="Tokens in each prompt.")] = 128,
    output_tokens: Annotated[int, typer.Option(min=2, help="Tokens in each answer.")] = 64,
    runs: Annotated[int, typer.Option(min=1, help="Runs for each server and level.")] = 3,
    requests: Annotated[
        int | None, typer.Option(min=1, help="In a run. Default: 2 × concurrency, at least 4.")
    ] = None,
    top_k: Annotated[int, typer.Option(min=0, help="0 turns top-k off.")] = 40,
    api_key: Annotated[str | None, typer.Option(envvar="OPENAI_API_KEY")] = None,
    json: Annotated[Path | None, typer.Option(help="Also write the figures to this file.")] = None,
    model: Annotated[
        list[str] | None, typer.Option(help="Requests take turns among these. Default: the first.")
    ] = None,
    invariance: Annotated[
        bool, typer.Option("--invariance", help="Count the seeded answers that stay the same.")
    ] = False,
) -> None:
    """Measure OpenAI-compatible servers, taking them in turn."""
    from dovetail_serve.cli.benchmarking import load, report

    levels = [int(word) if word.strip().isdecimal() else 0 for word in concurrency.split(",")]
    if min(levels) < 1:
        raise BenchError(f"--concurrency must be positive integers with commas, not {concurrency}.")
    workload = Workload(input_tokens, output_tokens, top_k, requests, api_key, tuple(model or ()))
    rows: list[InvarianceRow] | list[report.ReportRow]
    if invariance:
        report.show_invariance(rows := asyncio.run(measure_invariance(urls, workload)))
    else:
        report.show(
            rows := report.summarise(asyncio.run(load.measure(urls, levels, runs, workload)))
        )
    if json:
        report.save(rows, json)
