"""`dovetail study`."""

import importlib.util
from pathlib import Path
from typing import Annotated

import typer

from dovetail_serve.cli.benchmarking.load import BenchError


def study(
    model: Annotated[str, typer.Argument(help="A thinking model: a hub id or a folder.")],
    questions: Annotated[Path, typer.Argument(help="JSON lines of question and numeric answer.")],
    count: Annotated[int, typer.Option(min=1, help="How many of the questions.")] = 50,
    stop: Annotated[
        list[str] | None, typer.Option(help="MIN_TOKENS,THRESHOLD,RUN. May be repeated.")
    ] = None,
    max_thinking: Annotated[int, typer.Option(min=1, help="A bound for every arm.")] = 4096,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="The first question's seed.")] = 0,
    plot: Annotated[Path | None, typer.Option(help="An image to draw. Needs matplotlib.")] = None,
) -> None:
    """Compare the confidence stop with no stop, and with a budget of the same mean length."""
    from dovetail_serve.cli.benchmarking import early_stop

    if plot and not importlib.util.find_spec("matplotlib"):
        raise BenchError("--plot needs matplotlib: pip install matplotlib")
    stops = [*map(early_stop.parse_stop, stop or ["400,0.95,30", "200,0.95,20", "100,0.9,15"])]
    asked = early_stop.read_questions(questions, count)
    arms = early_stop.run(model, asked, stops, system, max_thinking, seed)
    early_stop.show(arms)
    if plot:
        early_stop.plot(arms, plot)
