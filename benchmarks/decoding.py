"""The engine's decode rate on random weights, beside transformers' `generate`."""

import gc
import random
import statistics
import time
from collections.abc import Iterator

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


def metric(engine: Engine, name: str) -> float:
    labels = {"model_name": "", "replica": ""}
    return engine.metrics.registry.get_sample_value(f"dovetail_{name}", labels) or 0


def start_batch(engine: Engine, batch: int, prompt_tokens: int, params: SamplingParams) -> None:
    """Step until a batch of random prompts is all decoding."""
    prompts = [random.choices(range(engine.vocabulary.size), k=prompt_tokens) for _ in range(batch)]
    sequences = [engine.prepare(r)[0] for r in fan_out("batch", prompts, params)]
    engine.add(sequences)
    while not all(sequence.generated for sequence in sequences):
        engine.step()


def our_steps(run: Run, shape: str, prompt: int, steps: int) -> Iterator[list[float]]:
    """For each batch, the median step, its tail, and the time that it leaves the device idle."""
    settings = {"max_batch_size": max(run.batches), "max_model_len": 4 * prompt + steps}
    model = random_model(shape, run.device)
    engine = build_engine(
        model, EngineOptions(device=run.device.type, speculation="off", **settings)
    )
    for batch in run.batches:
        start_batch(engine, batch, prompt, SamplingParams(max_tokens=None, **SAMPLER))
        times = []
        for _ in range(steps):
            started, before = time.perf_counter(), metric(engine, "forward_seconds_sum")
            if len(engine.step()) != batch:
                raise RuntimeError("The batch did not fit the KV cache.")
            whole = time.perf_counter() - started
            forward = metric(engine, "forward_seconds_sum") - before
            tail = engine.executor.worker.sampler.timings["device"].sample_seconds
            times.append((whole, tail, whole - forward - tail))
        engine.abort("batch")
        yield [*map(statistics.median, zip(*times, strict=True))]


class StepClock(transformers.StoppingCriteria):
    def __init__(self) -> None:
        self.times: list[float] = []

    def __call__(self, tokens: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        tokens[0, -1].item()  # Waits for the device, as `generate` does after each step anyway.
        self.times.append(time.perf_counter())
        return tokens.new_zeros(len(tokens), dtype=torch.bool)


def their_steps(run: Run, shape: str, prompt: int, steps: int) -> Iterator[float]:
    config = transformers.AutoConfig.for_model(**SHAPES[shape])
    with run.device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=config.dtype).eval()
    for batch in run.batches:
        tokens, clock = (
            torch.randint(config.vocab_size, (batch, prompt)).to(run.device),
            StepClock(),
        )
        model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=steps + 1,
            do_sample=True,
            stopping_criteria=[clock],
            **SAMPLER,
        )
        yield statistics.median(b - a for a, b in zip(clock.times, clock.times[1:], strict=False))


def compare(run: Run, shape: str, bandwidth: float) -> Iterator[list[object]]:
    model = model_from_config(SHAPES[shape])
    prompt, steps = (4, 2) if run.toy else (128, 32)
    ours = list(our_steps(run, shape, prompt, steps))
    gc.collect()
    torch.cuda.empty_cache()
    theirs = their_steps(run, shape, prompt, steps)
    head = model.head_weights * model.config.dtype.itemsize
    for batch, (step, tail, idle), peer in zip(run.batches, ours, theirs, strict=True):
        pages = batch * (prompt + steps // 2) * kv_bytes(model)
        achieved = (read_bytes(model) + pages) / step
        rates = [f"{batch / step:.0f}", f"{batch / peer:.0f}", f"{peer / step:.1f}×"]
        reading = [f"{achieved / 1e9:.0f}", f"{achieved / bandwidth:.0%}"]
        beyond = f"{(tail - head / bandwidth) / step:.0%}"
        yield [batch, *rates, *reading, ms(step), ms(tail), beyond, ms(idle)]


def main() -> None:
    run = options.parse(__doc__, batches=[1, 32, 256], shapes=["Qwen3-0.6B"])
    bandwidth = copy_bandwidth(run.device, 1 << (20 if run.toy else 30))
    print(f"A copy moves {bandwidth / 1e9:.0f} GB/s, counting reads and writes.")
    columns = ["batch", "tok/s", "transformers tok/s", "speed-up", "GB/s", "of copy", "step ms"]
    columns += ["tail ms", "tail beyond the head's read, of a step", "waiting for the host, ms"]
    for shape in run.shapes:
        print_table(f"Decoding {shape}", columns, compare(run, shape, bandwidth))


if __name__ == "__main__":
    main()
