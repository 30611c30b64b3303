"""The engine's CPU time per token on the one-layer model, through `LLM` and with one kernel thread.

With `--beside FOLDER`, another checkout takes short turns with this one, each in a process of its
own. So both runs of a pair meet the machine in much the same state.
"""

import argparse
import contextlib
import itertools
import json
import operator
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from benchmarks.one_layer import save_model
from benchmarks.timing import device_name, print_table, spread

ROOT = Path(__file__).resolve().parents[1]
SOURCE_ROOTS = "kernels", "engine"
CASES = {"plain": {}, "repetition penalty 1.1": {"repetition_penalty": 1.1}}

# This runs in either checkout, so it uses documented names only.
_TURNS = """
import json, random, sys, time
import dovetail_engine
from dovetail_engine import LLM, SamplingParams

model, streams, tokens = json.loads(sys.argv[1])
llm = LLM(model, device="cpu", threads=1, max_batch_size=streams)
random.seed(0)

def microseconds_per_token(extra):
    prompts = [random.choices(range(2, 1024), k=16) for _ in range(streams)]
    params = SamplingParams(
        temperature=0.8, top_p=0.95, max_tokens=tokens, ignore_eos=True, **extra
    )
    started = time.process_time()
    results = llm.generate(prompts, params)
    spent = time.process_time() - started
    return spent * 1e6 / sum(len(result.outputs[0].token_ids) for result in results)

microseconds_per_token({})
print(dovetail_engine.__file__, flush=True)
for line in sys.stdin:
    print(microseconds_per_token(json.loads(line)), flush=True)
"""


@contextlib.contextmanager
def engine_from(
    root: Path, model: Path, streams: int, tokens: int
) -> Iterator[Callable[[object], float]]:
    """Yields a function that runs one turn, with these sampling parameters added."""
    sources = os.pathsep.join(str(root / folder) for folder in SOURCE_ROOTS)
    command = sys.executable, "-c", _TURNS, json.dumps([str(model), streams, tokens])
    variables = os.environ | {"PYTHONPATH": sources}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=variables, text=True) as process:
        assert process.stdout is not None
        read = process.stdout.readline
        if not Path(imported := read().strip()).is_relative_to(root):
            sys.exit(f"The engine had to come from {root}, but came from {imported}.")

        def turn(extra: object) -> float:
            print(json.dumps(extra), file=process.stdin, flush=True)
            return float(read())

        yield turn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", type=Path, help="The folder of another checkout.")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=200)
    parser.add_argument("--runs", type=int, default=15)
    given = parser.parse_args()

    roots = [ROOT, given.beside.resolve()] if given.beside else [ROOT]
    costs: dict[tuple[str, int], list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        model = save_model(Path(folder) / "model")
        engines = [engine_from(root, model, given.streams, given.tokens) for root in roots]
        turns = [stack.enter_context(engine) for engine in engines]
        for _, name in itertools.product(range(given.runs), CASES):
            for side, turn in enumerate(turns):
                costs[name, side].append(turn(CASES[name]))
    rows = []
    for name in CASES:
        ours = costs[name, 0]
        peer = costs[name, 1] if given.beside else costs["plain", 0]
        ratio = statistics.median(map(operator.truediv, ours, peer))
        rows.append([name, spread(ours), spread(peer), f"{ratio:.2f}×"])
    title = f"CPU µs per output token on {device_name(torch.device('cpu'))}"
    print_table(title, ["request", "this checkout", str(given.beside or "plain"), "ratio"], rows)


if __name__ == "__main__":
    main()
