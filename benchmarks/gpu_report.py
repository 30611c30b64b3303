"""The GPU tests and benchmarks, into one report. Each part has its own time, and can run alone."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import torch

BOTH_SHAPES = ["--shapes", "Qwen3-0.6B", "Qwen3-8B"]
# Three files test nothing but Triton, so their tests do not have its name.
SELECTED = "triton or test_matmul.py or test_split_attention.py or test_batch_invariance.py"
PYTEST = ["pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-k", SELECTED]
TEST_FILES = [
    "tests/kernels/linear/test_linear.py",
    "tests/kernels/linear/test_matmul.py",
    "tests/kernels/linear/test_quantised.py",
    "tests/kernels/rowwise/test_rowwise.py",
    "tests/kernels/attention/test_attention.py",
    "tests/kernels/attention/test_split_attention.py",
    "tests/kernels/experts/test_experts.py",
    "tests/kernels/recurrent/test_delta_net.py",
    "tests/kernels/sampling/test_sampler.py",
    "tests/kernels/sampling/test_tail.py",
    "tests/engine/worker/test_triton.py",
    "tests/engine/worker/test_batch_invariance.py",
]
BENCHMARKS = {
    "decoding": ("The engine's decode steps", BOTH_SHAPES),
    "workloads": ("Mixed steps, drafts, quantised weights and prompts", ["--shapes", "Qwen3-8B"]),
    "layers": ("The decoder's kernels", BOTH_SHAPES),
    "tail": ("The tail's kernels", BOTH_SHAPES),
    "paths": ("The tail's paths", []),
}
PARTS = ["tests", *BENCHMARKS]


def run_together(
    commands: list[list[str]], seconds: float, **variables: str
) -> list[tuple[bool, str]]:
    """Whether each module passed in the time, and what it printed."""
    deadline = time.monotonic() + seconds
    results = []
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", *command],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=os.environ | variables,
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


def run_part(part: str, seconds: float, rehearse: bool) -> Iterator[tuple[str, bool, str]]:
    """The name, the outcome and the report's text of each command in a part."""
    if part == "tests":
        # The tests spend their time in Triton's compiler, so they run side by side. Those that are
        # slow in the interpreter, such as the long contexts, are not slow on a GPU.
        marks = [] if rehearse else ["-m", ""]
        results = run_together([[*PYTEST, *marks, file] for file in TEST_FILES], seconds)
        for file, (passed, printed) in zip(TEST_FILES, results, strict=True):
            yield file, passed, f"\n## `{file}`\n\n```\n{printed}```"
        return
    title, arguments = BENCHMARKS[part]
    command = [f"benchmarks.{part}", *arguments, *["--toy"] * rehearse]
    variables = {"DOVETAIL_KERNELS": "triton"} if rehearse else {}
    ((passed, printed),) = run_together([command], seconds, **variables)
    yield part, passed, f"\n## {title}\n\n{printed}"


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--seconds", type=float, help="the limit for each part (default: 480)")
    parser.add_argument("--rehearse", action="store_true", help="toy sizes, in the interpreter")
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"))
    flags = parser.parse_args()
    if flags.seconds is None:
        flags.seconds = 1800 if flags.rehearse else 480  # The interpreter is slow.
    return flags


def main() -> None:
    flags = parse_flags()
    started = time.monotonic()
    failed = []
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
    try:
        flags.output.parent.mkdir(parents=True, exist_ok=True)
        report = flags.output.open("w", buffering=1, encoding="utf-8")
    except OSError as error:
        sys.exit(f"The report cannot be written to {flags.output}: {error.strerror}.")

    def write(text: str) -> None:
        print(text, flush=True)
        print(text, file=report)

    with report:
        write(f"# {where}\n\n{versions}. Parts: {', '.join(flags.parts)}.")
        for part in flags.parts:
            for name, passed, text in run_part(part, flags.seconds, flags.rehearse):
                write(text)
                failed += [] if passed else [name]
        verdict = f"Failed: {', '.join(failed)}" if failed else "Everything passed"
        write(f"\n{verdict}, in {time.monotonic() - started:.0f} s.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
