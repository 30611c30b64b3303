"""The GPU tests and benchmarks, into one report, within eight minutes."""

import argparse
import os
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import torch

LIMIT_S = 470
BOTH_SHAPES = ["--shapes", "Qwen3-0.6B", "Qwen3-8B"]
PYTEST = ["pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-k", "triton"]
KERNEL_TESTS = [
    "tests/kernels/gemm/test_linear.py",
    "tests/kernels/ops/test_rowwise.py",
    "tests/kernels/gemm/test_quantised.py",
    "tests/kernels/ops/test_attention.py",
    "tests/kernels/sampling/test_sampler.py",
    "tests/kernels/sampling/test_tail.py",
]

TESTS = [[*PYTEST, file] for file in [*KERNEL_TESTS, "tests/engine/worker/test_triton.py"]]
BENCHMARKS = {
    "The engine": ["benchmarks.decoding", *BOTH_SHAPES],
    "The decoder's kernels": ["benchmarks.layers", *BOTH_SHAPES],
    "The tail's kernels": ["benchmarks.tail", *BOTH_SHAPES],
    "The tail's paths": ["benchmarks.paths"],
}


def run_together(commands: list[list[str]], seconds: float) -> list[tuple[bool, str]]:
    """Whether each module passed in the time, and what it printed."""
    deadline, results = time.monotonic() + seconds, []
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", *command],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for command in commands
    ]
    for process in processes:
        try:
            printed, _ = process.communicate(timeout=max(deadline - time.monotonic(), 1))
        except subprocess.TimeoutExpired:
            process.kill()
            printed = process.communicate()[0] + "\nStopped: out of time.\n"
        results.append((process.returncode == 0, printed))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="toy sizes, in the interpreter")
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"))
    flags, started = parser.parse_args(), time.monotonic()
    if not flags.rehearse and not torch.cuda.is_available():
        sys.exit("torch finds no GPU. To try the report out without one, add ARGS=--rehearse.")
    os.environ["HF_HUB_OFFLINE"] = "1"
    if flags.rehearse:
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    where = (
        "Rehearsal on no GPU: the figures mean nothing"
        if flags.rehearse
        else torch.cuda.get_device_name()
    )
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "transformers"))
    limit = 4 * LIMIT_S if flags.rehearse else LIMIT_S  # The interpreter is slow.
    failed = []

    with flags.output.open("w", buffering=1) as report:

        def write(text: str) -> None:
            print(text, flush=True)
            print(text, file=report)

        write(f"# {where}\n\n{versions}.")
        # The tests spend their time in Triton's compiler, so they run side by side.
        write("\n## Tests")
        for command, (passed, printed) in zip(TESTS, run_together(TESTS, limit / 2), strict=True):
            write(f"\n`{command[-1]}`\n\n```\n{printed}```")
            failed += [] if passed else [command[-1]]
        if flags.rehearse:
            os.environ["DOVETAIL_KERNELS"] = "triton"  # The tests choose for themselves.
        for title, command in BENCHMARKS.items():
            left = limit - (time.monotonic() - started)
            ((passed, printed),) = run_together([command + ["--toy"] * flags.rehearse], left)
            write(f"\n## {title}\n\n{printed}")
            failed += [] if passed else [command[0]]
        verdict = f"Failed: {', '.join(failed)}" if failed else "Everything passed"
        write(f"\n{verdict}, in {time.monotonic() - started:.0f} s.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
