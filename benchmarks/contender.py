"""Times one engine on one model, in a process of its own. `benchmarks.race` starts it.

vLLM may be in another environment, so each engine is imported only when it is chosen.
"""

import json
import logging
import random
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

MARK = "RESULT "
"""A line that starts with this holds a load and the seconds of its runs, as JSON."""
WARNING = "Dovetail warns: "
"""A tile or a graph that is dropped costs speed, so the report shows such lines."""

SAMPLER = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "ignore_eos": True}
_WARM_UP_TOKENS = 16

Generate = Callable[[list[list[int]], int], int]
"""Gives each prompt an answer of so many tokens, and returns how many tokens came."""


class Load(NamedTuple):
    """Requests that all arrive at once."""

    streams: int
    prompt: int
    output: int

    @property
    def timed_tokens(self) -> int:
        """A load that asks for one token measures its prompt."""
        return self.streams * (self.prompt if self.output == 1 else self.output)


class Job(NamedTuple):
    engine: str
    config: dict[str, Any]
    scheme: str | None
    quantised: str
    """Dovetail quantises the matrices that have this in their names."""
    folder: str
    """It holds the same config for vLLM, as a published checkpoint would."""
    batch_invariant: bool
    window: int | None
    loads: list[Load]
    runs: int


def dovetail(job: Job) -> Generate:
    from benchmarks.shapes import random_source
    from dovetail_engine.builder import build_engine
    from dovetail_engine.protocol.options import EngineOptions
    from dovetail_engine.protocol.params import SamplingParams
    from dovetail_engine.protocol.request import fan_out
    from dovetail_engine.worker.device import choose_device

    logging.basicConfig(level=logging.WARNING, format=WARNING + "%(message)s")
    options = EngineOptions(max_model_len=job.window, batch_invariant=job.batch_invariant)
    source = random_source(job.config, choose_device(options), job.scheme, job.quantised)
    engine = build_engine(source, options)

    def generate(prompts: list[list[int]], tokens: int) -> int:
        requests = fan_out("race", prompts, SamplingParams(max_tokens=tokens, **SAMPLER))
        engine.add(sequence for sequence, _ in engine.prepare_all(requests))
        count = 0
        while engine.load:
            for output in engine.step():
                if output.finish_reason == "error":
                    raise RuntimeError(output.stop_reason)
                count += output.event is not None
        return count

    return generate


def vllm(job: Job) -> Generate:
    from vllm import LLM, SamplingParams

    llm = LLM(job.folder, load_format="dummy", skip_tokenizer_init=True, max_model_len=job.window)

    def generate(prompts: list[list[int]], tokens: int) -> int:
        params = SamplingParams(max_tokens=tokens, detokenize=False, **SAMPLER)
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        results = llm.generate(inputs, params, use_tqdm=False)
        return sum(len(result.outputs[0].token_ids) for result in results)

    return generate


def seconds(generate: Generate, load: Load, vocab_size: int, draws: random.Random) -> float:
    """The prompts are new each time, so that no cache has them."""
    prompts = [draws.choices(range(vocab_size), k=load.prompt) for _ in range(load.streams)]
    started = time.perf_counter()
    count = generate(prompts, load.output)
    elapsed = time.perf_counter() - started
    if count != load.streams * load.output:
        raise RuntimeError(f"{count} tokens came, and not {load.streams * load.output}.")
    return elapsed


def main() -> None:
    job = Job(**json.loads(sys.argv[1]))
    generate = {"dovetail": dovetail, "vllm": vllm}[job.engine](job)
    vocab_size = job.config["vocab_size"]
    draws = random.Random(0)
    for load in map(Load._make, job.loads):
        warm_up = load._replace(output=min(load.output, _WARM_UP_TOKENS))
        seconds(generate, warm_up, vocab_size, draws)
        times = [seconds(generate, load, vocab_size, draws) for _ in range(job.runs)]
        print(f"\n{MARK}{json.dumps([load, times])}", flush=True)


if __name__ == "__main__":
    main()
