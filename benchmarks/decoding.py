"""The engine's decode rate on random weights, and the share of time that it waits for the host."""

import contextlib
import gc
import itertools
import random
import statistics
import time
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers

from benchmarks import options
from benchmarks.options import Run
from benchmarks.shapes import SHAPES, kv_bytes, random_model, read_bytes
from benchmarks.timing import copy_bandwidth, ms, print_table
from dovetail_engine.builder import build_engine
from dovetail_engine.core.engine import Engine
from dovetail_engine.loader.config import model_from_config
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.protocol.params import SamplingParams
from dovetail_engine.protocol.request import fan_out

SAMPLER = {"temperature": 0.8, "top_k": 40, "top_p": 0.95}
ENDLESS = SamplingParams(max_tokens=None, **SAMPLER)

_HOLD_CYCLES = 50_000_000  # This is about 25 ms, in which the host can queue a whole step.


class StepTimes(NamedTuple):
    """A decode step's mean seconds: as it is served, and of the device's work alone."""

    whole: float
    forward: float
    tail: float

    @property
    def waiting(self) -> float:
        return 1 - (self.forward + self.tail) / self.whole


def metric(engine: Engine, name: str, **labels: str) -> float:
    labels |= {"model_name": "", "replica": ""}
    return engine.metrics.registry.get_sample_value(f"dovetail_{name}", labels) or 0


def sizes(run: Run) -> tuple[int, int]:
    """The tokens of each prompt, and the steps to time."""
    return (4, 2) if run.toy else (128, 32)


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def random_engine(run: Run, shape: str, scheme: str | None = None, **settings: Any) -> Engine:
    """An engine with slots for two prompts beyond the largest batch. Drop any other first."""
    release_memory()
    defaults = {
        "device": run.device.type,
        "speculation": "off",
        "max_batch_size": max(run.batches) + 2,
        "max_batch_tokens": 16 if run.toy else None,
        "max_model_len": 32 * sizes(run)[0],
    }
    return build_engine(
        random_model(shape, run.device, scheme), EngineOptions(**defaults | settings)
    )


def add_batch(
    engine: Engine, name: str, batch: int, prompt_tokens: int, params: SamplingParams
) -> list[Any]:
    prompts = [random.choices(range(engine.vocabulary.size), k=prompt_tokens) for _ in range(batch)]
    sequences = [engine.prepare(r)[0] for r in fan_out(name, prompts, params)]
    engine.add(sequences)
    return sequences


def start_batch(engine: Engine, batch: int, prompt_tokens: int, params: SamplingParams) -> None:
    """Step until a batch of random prompts is all decoding."""
    sequences = add_batch(engine, "batch", batch, prompt_tokens, params)
    while not all(sequence.generated for sequence in sequences):
        engine.step()


def end_batch(engine: Engine) -> None:
    engine.abort("batch")
    engine.step()  # A step may still be in flight.


@contextlib.contextmanager
def host_ahead(engine: Engine, device: torch.device) -> Iterator[None]:
    """Hold a GPU up before each step, so that the engine's own timings have no wait in them."""
    execute = engine.executor.execute

    def delayed(step: Any) -> None:
        if device.type == "cuda":
            torch.cuda._sleep(_HOLD_CYCLES)
        execute(step)

    with mock.patch.object(engine.executor, "execute", delayed):
        yield


def mean_step(engine: Engine, run: Run, batch: int) -> StepTimes:
    """The wall clock and the engine's own timings, over the steps of a new batch."""

    def device_seconds() -> tuple[float, float]:
        tail = metric(engine, "sample_seconds_sum", path="device")
        return metric(engine, "forward_seconds_sum"), tail

    prompt, steps = sizes(run)
    start_batch(engine, batch, prompt, ENDLESS)
    before = device_seconds()
    engine.step()  # A device may have run ahead while the metrics were read, so this is not timed.
    started = time.perf_counter()
    tokens = sum(len(engine.step()) for _ in range(steps))
    whole = (time.perf_counter() - started) / steps
    after = device_seconds()
    end_batch(engine)
    if tokens != batch * steps:
        raise RuntimeError("The batch did not fit the KV cache.")
    forward, tail = ((b - a) / (steps + 1) for a, b in zip(before, after, strict=True))
    return StepTimes(whole, forward, tail)


def our_steps(run: Run, shape: str, async_scheduling: bool) -> Iterator[StepTimes]:
    engine = random_engine(run, shape, async_scheduling=async_scheduling)
    for batch in run.batches:
        with host_ahead(engine, run.device):
            device = mean_step(engine, run, batch)
        yield device._replace(whole=mean_step(engine, run, batch).whole)


class StepClock(transformers.StoppingCriteria):
    def __init__(self) -> None:
        self.times: list[float] = []

    def __call__(self, tokens: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        tokens[0, -1].item()  # Waits for the device, as `generate` does after each step anyway.
        self.times.append(time.perf_counter())
        return tokens.new_zeros(len(tokens), dtype=torch.bool)


def their_model(run: Run, shape: str) -> Any:
    release_memory()
    config = transformers.AutoConfig.for_model(**SHAPES[shape])
    with run.device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=config.dtype).eval()


def their_token_times(model: Any, batch: int, prompt: int, count: int) -> list[float]:
    """The seconds from the call of `generate` to each of `count` tokens."""
    tokens = torch.randint(model.config.vocab_size, (batch, prompt))
    clock = StepClock()
    started = time.perf_counter()
    tokens = tokens.to(model.device)
    model.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        max_new_tokens=count,
        do_sample=True,
        stopping_criteria=[clock],
        **SAMPLER,
    )
    return [moment - started for moment in clock.times]


def beside_transformers(
    run: Run, shape: str, ours: list[StepTimes], bandwidth: float
) -> Iterator[list[object]]:
    model = model_from_config(SHAPES[shape])
    theirs = their_model(run, shape)
    prompt, steps = sizes(run)
    weights = read_bytes(model)
    head = model.head_weights * model.config.dtype.itemsize
    for batch, (step, _, tail) in zip(run.batches, ours, strict=True):
        times = their_token_times(theirs, batch, prompt, steps + 1)
        peer = statistics.median(b - a for a, b in itertools.pairwise(times))
        pages = batch * (prompt + steps // 2) * kv_bytes(model)
        rates = [f"{batch / step:.0f}", f"{batch / peer:.0f}", f"{peer / step:.1f}×"]
        shares = [f"{size / step / bandwidth:.0%}" for size in (weights, weights + pages)]
        beyond = f"{(tail - head / bandwidth) / step:.0%}"
        tails = [ms(tail), beyond] if tail else ["in the graph"] * 2
        yield [batch, *rates, f"{weights / step / 1e9:.0f}", *shares, ms(step), *tails]


def main() -> None:
    run = options.parse(__doc__, batches=[1, 32, 256], shapes=["Qwen3-0.6B"])
    bandwidth = copy_bandwidth(run.device, 1 << (20 if run.toy else 30))
    print(f"A copy moves {bandwidth / 1e9:.0f} GB/s, counting reads and writes.")
    for shape in run.shapes:
        ours = {setting: list(our_steps(run, shape, setting)) for setting in (True, False)}
        columns = ["batch", "async_scheduling", "step ms", "device ms", "waiting for the host"]
        waits = [
            [batch, setting, ms(each.whole), ms(each.forward + each.tail), f"{each.waiting:.1%}"]
            for setting, times in ours.items()
            for batch, each in zip(run.batches, times, strict=True)
        ]
        print_table(f"The device's wait for the host, {shape}", columns, waits)
        columns = ["batch", "tok/s", "transformers tok/s", "speed-up", "weights GB/s", "of copy"]
        columns += ["with KV pages", "step ms", "tail ms", "tail beyond the head's read, of a step"]
        by_default = ours[run.device.type == "cuda"]
        compared = beside_transformers(run, shape, by_default, bandwidth)
        print_table(f"Decoding {shape}", columns, compared)


if __name__ == "__main__":
    main()
