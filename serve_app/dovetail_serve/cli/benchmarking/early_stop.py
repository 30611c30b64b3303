"""`dovetail study`: what the confidence stop saves, and what it costs in accuracy."""

import json
import logging
import math
import re
import statistics
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rich.progress import Progress, TextColumn, TimeElapsedColumn

from dovetail_engine.protocol.params import ConfidenceStop, SamplingParams
from dovetail_engine.study import Study, Trial
from dovetail_serve.cli.benchmarking.load import BenchError

_NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")
_ANSWER_FORM = r"The answer is -?[0-9]{1,12}(\.[0-9]{1,4})?\."
_Z = 1.96


class ArmSummary(NamedTuple):
    name: str
    fired: int
    accuracy: tuple[float, float, float]
    """Each of these is the mean, then its 95% interval."""
    tokens: tuple[float, float, float]
    saved: tuple[float, float, float]


def _last_number(text: str) -> float | None:
    found = _NUMBER.findall(text)
    return float(found[-1].replace(",", "")) if found else None


def _question(line: str, place: str) -> tuple[str, float]:
    try:
        row = json.loads(line)
    except json.JSONDecodeError as error:
        raise BenchError(f"{place} is not JSON: {error.msg} (column {error.colno}).") from None
    if not isinstance(row, dict):
        raise BenchError(f"{place} must be an object with a question and an answer.")
    question = row.get("question")
    answer = row.get("answer")
    if not isinstance(question, str) or not question.strip():
        raise BenchError(f"{place} needs a question that is text, not {json.dumps(question):.40}.")
    if isinstance(answer, int | float) and not isinstance(answer, bool) and math.isfinite(answer):
        return question, float(answer)
    if not isinstance(answer, str) or (number := _last_number(answer)) is None:
        raise BenchError(
            f"{place} needs an answer that ends in a number, not {json.dumps(answer):.40}."
        )
    return question, number


def read_questions(path: Path, count: int) -> list[tuple[str, float]]:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise BenchError(f"Cannot read {path} as UTF-8 text: {error}") from None
    rows = [(number, line) for number, line in enumerate(lines, start=1) if line.strip()]
    if not rows:
        raise BenchError(f"{path} has no questions.")
    return [_question(line, f"Line {number} of {path}") for number, line in rows[:count]]


def parse_stop(text: str) -> ConfidenceStop:
    try:
        least, threshold, run = text.split(",")
        return ConfidenceStop(int(least), float(threshold), int(run))
    except ValueError as error:
        raise BenchError(f"--stop must be like 400,0.95,30, not {text}: {error}") from None


def wilson(hits: int, count: int) -> tuple[float, float, float]:
    centre = (hits + _Z**2 / 2) / (count + _Z**2)
    reach = _Z / (count + _Z**2) * (hits * (count - hits) / count + _Z**2 / 4) ** 0.5
    return hits / count, centre - reach, centre + reach


def _bootstrap(values: np.ndarray) -> tuple[float, float, float]:
    means = np.random.default_rng(0).choice(values, (2000, len(values))).mean(axis=1)
    low, high = np.percentile(means, [2.5, 97.5])
    return float(values.mean()), float(low), float(high)


def run(
    model: str,
    questions: list[tuple[str, float]],
    stops: list[ConfidenceStop],
    system: str | None,
    max_thinking: int,
    seed: int,
) -> list[ArmSummary]:
    logging.getLogger("dovetail_engine.sampling").setLevel(logging.WARNING)
    opening = [{"role": "system", "content": system}] if system else []
    chats = [[*opening, {"role": "user", "content": question}] for question, _ in questions]
    params = SamplingParams(
        max_tokens=None,
        seed=seed,
        thinking_token_budget=max_thinking,
        structured_outputs={"regex": _ANSWER_FORM},
    )
    with Progress(
        TextColumn("{task.completed:.0f} tokens"), TimeElapsedColumn(), transient=True
    ) as bar:
        task = bar.add_task("", total=None)
        study = Study(model, chats, params, lambda tokens: bar.advance(task, tokens))
        arms = {f"no stop (at most {max_thinking})": (free := study.without_a_stop())}
        for stop in stops:
            name = f"confidence {stop.min_thinking_tokens}, {stop.threshold}, {stop.run_length}"
            arms[name] = trials = study.arm(confidence_stop=stop)
            if any(trial.stopped for trial in trials):
                budget = study.budget_for(statistics.fmean(t.thinking_tokens for t in trials))
                arms[f"budget {budget}"] = study.arm(thinking_token_budget=budget)
    capped = sum(trial.closed_by == "budget" for trial in free)
    print(f"{capped} of {len(free)} thoughts reached --max-thinking with no stop.")
    return [_summarise(name, trials, free, questions) for name, trials in arms.items()]


def _summarise(
    name: str, trials: list[Trial], free: list[Trial], questions: list[tuple[str, float]]
) -> ArmSummary:
    hits = sum(
        _last_number(t.answer) == right for t, (_, right) in zip(trials, questions, strict=True)
    )
    tokens, unstopped = (np.array([t.thinking_tokens for t in arm]) for arm in (trials, free))
    fired = sum(trial.stopped for trial in trials)
    return ArmSummary(
        name, fired, wilson(hits, len(trials)), _bootstrap(tokens), _bootstrap(unstopped - tokens)
    )


def show(arms: list[ArmSummary]) -> None:
    print("| arm | fired | accuracy | thinking tokens | tokens saved |\n|---|---|---|---|---|")
    for arm in arms:
        counts = ["{:.0f} ({:.0f}–{:.0f})".format(*figure) for figure in (arm.tokens, arm.saved)]
        accuracy = "{:.0%} ({:.0%}–{:.0%})".format(*arm.accuracy)
        print(f"| {arm.name} | {arm.fired} | {accuracy} | {' | '.join(counts)} |")


def plot(arms: list[ArmSummary], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 0.4 * len(arms) + 1.2), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for panel, field, label in zip(
        panels, ("tokens", "accuracy"), ("mean thinking tokens", "accuracy"), strict=True
    ):
        mean, low, high = np.array([getattr(arm, field) for arm in arms]).T
        names = [arm.name for arm in arms]
        panel.errorbar(mean, names, xerr=np.abs([mean - low, high - mean]), fmt="o", capsize=3)
        panel.set_xlabel(f"{label}, with 95% interval")
        panel.set_xlim(left=0)
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=110)
