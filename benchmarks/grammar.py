"""The decode rate of a batch under a JSON schema, beside the same batch unconstrained."""

import statistics
import sys
import time

from benchmarks.timing import print_table
from dovetail_engine.builder import load_engine
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.protocol.params import SamplingParams
from dovetail_engine.protocol.request import fan_out

BATCH = 16
STEPS = 96
RUNS = 3
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "bio": {"type": "string"},
    },
    "required": ["name", "age", "bio"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": PERSON, "minItems": 20}  # Too long to finish in a run.


def main(model: str) -> None:
    checkpoint = Checkpoint(model)
    engine = load_engine(checkpoint, EngineOptions(replay_cache_mb=0, speculation="off"))
    prompt = checkpoint.tokenizer.encode("Some people, as JSON:\n", 99)
    rates: dict[str, list[float]] = {"unconstrained": [], "JSON schema": []}
    for seed in range(RUNS):
        for name, structure in zip(rates, (None, {"json": SCHEMA}), strict=True):
            sampler = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "ignore_eos": True}
            params = SamplingParams(
                n=BATCH, max_tokens=None, seed=seed, structured_outputs=structure, **sampler
            )
            engine.add(engine.prepare(r)[0] for r in fan_out("batch", [prompt], params))
            engine.step()
            started = time.perf_counter()
            tokens = sum(len(engine.step()) for _ in range(STEPS))
            rates[name].append(tokens / (time.perf_counter() - started))
            engine.abort("batch")
    free = statistics.median(rates["unconstrained"])
    rows = [
        [
            name,
            f"{statistics.median(r):.0f} ({min(r):.0f}–{max(r):.0f})",
            f"{statistics.median(r) / free:.2f}×",
        ]
        for name, r in rates.items()
    ]
    print_table(f"{model}, batch {BATCH}", ["answers", "tok/s (range)", "ratio"], rows)


if __name__ == "__main__":
    main(sys.argv[1])
