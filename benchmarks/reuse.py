"""What the prefix cache, replay and drafts save, each beside the same engine without it."""

import argparse
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benchmarks.decoding import metric
from benchmarks.timing import print_table, spread
from dovetail_engine.builder import load_engine
from dovetail_engine.core.engine import Engine
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.protocol.params import SamplingParams
from dovetail_engine.protocol.request import fan_out
from dovetail_engine.text.chat import Chat, ChatTemplate

SOURCE = """\
import csv
from collections import Counter


def load(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def total(orders):
    return sum(float(order["price"]) for order in orders)


def by_city(orders):
    counts = Counter(order["city"] for order in orders)
    return counts.most_common()


def largest(orders, count=3):
    ranked = sorted(orders, key=lambda order: float(order["price"]))
    return ranked[-count:]


def unpaid(orders):
    return [order for order in orders if order["paid"] == "no"]


def report(path):
    orders = load(path)
    print("Orders:", len(orders))
    print("Total:", round(total(orders), 2))
    print("Unpaid:", round(total(unpaid(orders)), 2))
    for city, count in by_city(orders):
        print(city, count)
    for order in largest(orders):
        print(order["name"], order["price"])


if __name__ == "__main__":
    report("sales.csv")
"""
REWRITE = (
    f"```python\n{SOURCE}```\n\nRename the function `total` to `revenue` everywhere in this file. "
    "Reply with the whole file, and nothing else."
)
TOPICS = "tides bread chess owls rust jazz maps sleep glass bees salt trains ink moss wind coins"
CHATS = [f"Tell me something surprising about {topic}." for topic in TOPICS.split()]
SAMPLER = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "ignore_eos": True}


class Timed(NamedTuple):
    first_token: float
    rest: float
    tokens: list[int]
    steps: float


def generate(engine: Engine, prompts: Sequence[list[int]], params: SamplingParams) -> Timed:
    started = time.perf_counter()
    steps = metric(engine, "forward_seconds_count")
    prepared = [engine.prepare(request) for request in fan_out("run", prompts, params)]
    engine.add(sequence for sequence, _ in prepared)
    while not any(sequence.generated for sequence, _ in prepared):
        engine.step()
    first = time.perf_counter()
    while engine.load:
        engine.step()
    tokens = [t for s, _ in prepared for t in s.tokens[len(s.request.prompt) :]]
    steps = metric(engine, "forward_seconds_count") - steps
    return Timed(first - started, time.perf_counter() - first, tokens, steps)


def caches(engine: Engine, runs: int) -> Iterator[list[object]]:
    def tokens(length: int) -> list[int]:
        return random.choices(range(engine.vocabulary.size), k=length)

    trials = []
    for _ in range(runs):
        prefix = tokens(2000)
        params = SamplingParams(temperature=0, ignore_eos=True)
        cold, warm = ([prefix + tokens(24)] for _ in range(2))
        trials.append([generate(engine, prompts, params) for prompts in (cold, warm, warm)])
    kinds = [*zip(*trials, strict=True)]
    times = [statistics.median(trial.first_token for trial in kind) for kind in kinds]
    for name, kind, seconds in zip(
        ("cold", "prefix cached", "replayed"), kinds, times, strict=True
    ):
        passes = max(trial.steps for trial in kind)
        yield [name, f"{seconds * 1e3:.1f}", f"{times[0] / seconds:.0f}×", f"{passes:.0f}"]


def drafts(
    engine: Engine, prompts: list[list[int]], runs: int, batch: int = 1, **params: object
) -> list[object]:
    """Runs with and without take turns, and must give the same tokens.

    Each run starts one further on in `prompts`.
    """
    speculation = engine.scheduler.speculator
    rates = ([], [])
    whole = []
    counters = [f"spec_decode_num_{kind}_tokens_total" for kind in ("accepted", "draft")]
    before = [metric(engine, name) for name in counters]
    for seed in range(runs):
        pair = []
        some = [prompts[(seed + i) % len(prompts)] for i in range(batch)]
        for arm, arm_rates in zip((None, speculation), rates, strict=True):
            engine.scheduler.speculator = arm
            asked = SamplingParams(seed=seed, cache_salt=str(random.random()), **params)
            pair.append(timed := generate(engine, some, asked))
            arm_rates.append((len(timed.tokens) - 1) / timed.rest)
        if pair[0].tokens != pair[1].tokens:
            raise RuntimeError("Drafts changed the answer.")
        whole.append(sum(pair[0][:2]) / sum(pair[1][:2]))
    right, run = (metric(engine, name) - old for name, old in zip(counters, before, strict=True))
    shown = [*map(spread, rates)]
    ratios = [on / off for off, on in zip(*rates, strict=True)], whole
    medians = [f"{statistics.median(ratio):.2f}×" for ratio in ratios]
    return [batch, *shown, *medians, f"{right:.0f} of {run:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("parts", nargs="+", choices=["caches", "rewrite", "chat", "batch"])
    parser.add_argument("--draft-model", help="draft with this model, beside suffix matches")
    parser.add_argument("--runs", type=int, default=3)
    flags = parser.parse_args()
    checkpoint = Checkpoint(flags.model)
    runs = flags.runs
    engine = load_engine(
        checkpoint, EngineOptions(max_model_len=2048, draft_model=flags.draft_model)
    )
    template = ChatTemplate(checkpoint.tokenizer)

    def prompt(text: str) -> list[int]:
        chat = Chat([{"role": "user", "content": text}], {})
        return template.prompt(chat, SamplingParams(), engine.capacity.max_model_len)[0]

    if "caches" in flags.parts:
        columns = ["prompt", "first token ms", "speed-up", "forward passes"]
        print_table("2,000 tokens and 24 more, with 16 out", columns, caches(engine, runs))
    rows = []
    if "rewrite" in flags.parts:
        row = drafts(engine, [prompt(REWRITE)], runs, temperature=0, max_tokens=400)
        rows.append(["rewriting a file", *row])
    if "chat" in flags.parts:
        for temperature in (0, 0.8):
            params = SAMPLER | {"max_tokens": 128, "temperature": temperature}
            row = drafts(engine, [*map(prompt, CHATS)], runs, 1, **params)
            rows.append([f"open chat at {temperature}", *row])
        # Flat draws from the whole vocabulary, which hardly ever repeat.
        noise = {"temperature": 100, "ignore_eos": True}
        row = drafts(engine, [prompt(CHATS[0])], runs, max_tokens=128, **noise)
        rows.append(["nothing to find", *row])
    if "batch" in flags.parts:
        row = drafts(engine, [*map(prompt, CHATS)], runs, 16, max_tokens=48, **SAMPLER)
        rows.append(["open chat at 0.8", *row])
    if rows:
        columns = ["task", "batch", "tok/s without", "tok/s with", "ratio", "with the prompt"]
        print_table("Drafts", [*columns, "right guesses"], rows)


if __name__ == "__main__":
    main()
