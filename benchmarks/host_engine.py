"""The engine's CPU time per token on the one-layer model, beside that of an earlier commit.

Both run through the public `LLM` class with one kernel thread, and take turns in fresh processes.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import torch

from benchmarks.one_layer import save_model
from benchmarks.release import PACKAGES, ROOT, checkout
from benchmarks.timing import device_name, print_table, spread

CASES = {"plain": {}, "repetition penalty 1.1": {"repetition_penalty": 1.1}}

# This runs against either commit, so it uses released names only.
_TURN = """
import json, random, sys, time
import dovetail_engine
from dovetail_engine import LLM, SamplingParams

model, streams, tokens, cases = json.loads(sys.argv[1])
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
figures = {name: microseconds_per_token(extra) for name, extra in cases.items()}
print(json.dumps([dovetail_engine.__file__, figures]))
"""


def turn(root: Path, model: Path, streams: int, tokens: int) -> dict[str, float]:
    sources = os.pathsep.join(str((root / package).parent) for package in PACKAGES)
    command = sys.executable, "-c", _TURN, json.dumps([str(model), streams, tokens, CASES])
    variables = os.environ | {"PYTHONPATH": sources}
    imported, figures = json.loads(subprocess.check_output(command, env=variables))
    if not Path(imported).is_relative_to(root):
        sys.exit(f"The engine had to come from {root}, but came from {imported}.")
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("earlier", nargs="?", default="35d3afe", help="A commit or a folder.")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=200)
    parser.add_argument("--runs", type=int, default=3)
    given = parser.parse_args()

    figures: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder).resolve()
        model = save_model(scratch / "model")
        roots = ROOT, checkout(given.earlier, scratch / "earlier")
        for _ in range(given.runs):
            for side, root in enumerate(roots):
                for name, value in turn(root, model, given.streams, given.tokens).items():
                    figures[name][side].append(value)
    rows = [
        [
            name,
            spread(ours),
            spread(theirs),
            f"{statistics.median(ours) / statistics.median(theirs):.2f}×",
        ]
        for name, (ours, theirs) in figures.items()
    ]
    title = f"CPU µs per output token on {device_name(torch.device('cpu'))}"
    print_table(title, ["request", "this checkout", given.earlier, "ratio"], rows)


if __name__ == "__main__":
    main()
