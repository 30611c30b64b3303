"""The engine beyond plain decode: mixed steps, drafts, quantised weights and the first token."""

import statistics
import time
from collections.abc import Iterator

from benchmarks import options
from benchmarks.decoding import (
    ENDLESS,
    SAMPLER,
    add_batch,
    end_batch,
    mean_step,
    metric,
    random_engine,
    sizes,
    start_batch,
    their_model,
    their_token_times,
)
from benchmarks.options import Run
from benchmarks.timing import ms, print_table
from dovetail_engine.core.engine import Engine
from dovetail_engine.protocol.params import SamplingParams

ONE_TOKEN = SamplingParams(max_tokens=1, **SAMPLER)
REPEATING = SamplingParams(max_tokens=None, temperature=0, logit_bias={7: 100})
"""Random weights have no text to repeat. This repeats one token, so every draft is accepted."""


def first_token(engine: Engine, run: Run, prompt: int) -> float:
    """The median seconds from a new prompt to its token, beside whatever else is running."""
    times = []
    for _ in range(1 if run.toy else 5):
        started = time.perf_counter()
        (sequence,) = add_batch(engine, "prompt", 1, prompt, ONE_TOKEN)
        while not sequence.finished:
            engine.step()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def mixed_step(engine: Engine, run: Run, batch: int) -> float:
    """The mean seconds of a step that also prefills one prompt."""
    prompt, steps = sizes(run)
    start_batch(engine, batch, prompt, ENDLESS)
    prompts = []
    for step in range(steps + 2):
        if step == 2:  # By now a step that was already in flight has passed.
            started = time.perf_counter()
        prompts += add_batch(engine, f"prompt {step}", 1, prompt, ONE_TOKEN)
        engine.step()
    seconds = (time.perf_counter() - started) / steps
    if sum(not sequence.finished for sequence in prompts) > 1:
        raise RuntimeError("Some steps had no room for their prompt.")
    end_batch(engine)
    while engine.load:
        engine.step()
    return seconds


def repeating_rate(engine: Engine, run: Run, batch: int) -> float:
    prompt, steps = sizes(run)
    start_batch(engine, batch, prompt, REPEATING)
    for _ in range(4):  # A drafter needs a match to follow.
        engine.step()
    started = time.perf_counter()
    tokens = sum(len(engine.step()) for _ in range(steps))
    rate = tokens / (time.perf_counter() - started)
    end_batch(engine)
    return rate


def with_drafts(run: Run, shape: str, plain_rates: list[float]) -> Iterator[list[object]]:
    engine = random_engine(run, shape, speculation="ngram")
    for batch, plain in zip(run.batches, plain_rates, strict=True):
        before = metric(engine, "spec_decode_num_draft_tokens_total")
        rate = repeating_rate(engine, run, batch)
        drafted = metric(engine, "spec_decode_num_draft_tokens_total") - before
        yield [batch, f"{drafted:.0f}", f"{rate:.0f}", f"{plain:.0f}", f"{rate / plain:.2f}×"]


def quantised(run: Run, shape: str, scheme: str, floats: list[float]) -> Iterator[list[object]]:
    engine = random_engine(run, shape, scheme)
    for batch, peer in zip(run.batches, floats, strict=True):
        step = mean_step(engine, run, batch).whole
        yield [batch, ms(step), ms(peer), f"{peer / step:.2f}×"]


def report(run: Run, shape: str) -> None:
    engine = random_engine(run, shape)
    prompt = sizes(run)[0]
    lengths = [prompt, 4 * prompt] + [16 * prompt] * (not run.toy)
    firsts = [first_token(engine, run, length) for length in lengths]
    decodes = [mean_step(engine, run, batch).whole for batch in run.batches]
    mixed = [mixed_step(engine, run, batch) for batch in run.batches]
    plain_rates = [repeating_rate(engine, run, batch) for batch in run.batches]
    del engine

    rows: list[list[object]] = [
        [batch, ms(both), ms(decode), ms(firsts[0]), f"{(decode + firsts[0]) / both:.2f}×"]
        for batch, both, decode in zip(run.batches, mixed, decodes, strict=True)
    ]
    columns = ["decode rows", "mixed ms", "decode alone, ms", "prompt alone, ms", "speed-up"]
    print_table(f"Mixed steps with a prompt of {prompt} tokens, {shape}", columns, rows)

    columns = ["batch", "draft tokens", "tok/s", "tok/s without drafts", "speed-up"]
    title = f"Drafts that are all accepted, {shape}"
    print_table(title, columns, with_drafts(run, shape, plain_rates))

    for scheme in ["Q8_0"] if run.toy else ["Q8_0", "Q4_K"]:
        columns = ["batch", "step ms", "step ms with float weights", "speed-up"]
        print_table(
            f"Decoding in {scheme}, {shape}", columns, quantised(run, shape, scheme, decodes)
        )

    theirs = their_model(run, shape)
    rows = []
    for length, ours in zip(lengths, firsts, strict=True):
        peer = statistics.median(their_token_times(theirs, 1, length, 1)[0] for _ in range(5))
        rows.append([length, ms(ours), ms(peer), f"{peer / ours:.1f}×"])
    columns = ["prompt tokens", "ms", "transformers ms", "speed-up"]
    print_table(f"Time to first token, {shape}", columns, rows)


def main() -> None:
    run = options.parse(__doc__, batches=[1, 32, 256], shapes=["Qwen3-0.6B"])
    for shape in run.shapes:
        report(run, shape)


if __name__ == "__main__":
    main()
