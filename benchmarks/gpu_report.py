"""The GPU tests, the race with vLLM and the benchmarks, in a report that is saved as it grows."""

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

PACKAGES = ["torch", "triton", "numba", "transformers", "prometheus-client", "pytest"]

PYTEST = ["pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
TESTS_OF_TRITON = [
    "tests/engine/worker/test_published_shapes.py",
    "tests/engine/worker/test_batch_invariance.py",
    "tests/engine/worker/test_triton.py",
    "tests/engine/worker/test_graphs.py",
    "tests/engine/worker/test_step_tail.py",
    "tests/kernels/test_interpreter_arithmetic.py",
    "tests/kernels/linear/test_matmul.py",
    "tests/kernels/attention/test_split_attention.py",
    "tests/kernels/experts/test_mix.py",
    "tests/kernels/experts/test_routing.py",
    "tests/kernels/sampling/test_step.py",
]
TESTS_OF_EACH_BACK_END = [
    "tests/engine/spec_decode/test_model_drafts.py",
    "tests/kernels/test_checks.py",
    "tests/kernels/interface/test_weights.py",
    "tests/kernels/linear/test_linear.py",
    "tests/kernels/linear/test_quantised.py",
    "tests/kernels/rowwise/test_rowwise.py",
    "tests/kernels/attention/test_attention.py",
    "tests/kernels/recurrent/test_delta_net.py",
    "tests/kernels/sampling/test_sampler.py",
    "tests/kernels/sampling/test_screen.py",
    "tests/kernels/sampling/test_tail.py",
]
SHARDS = {
    "tests/engine/worker/test_published_shapes.py": 6,
    "tests/engine/worker/test_batch_invariance.py": 8,
    "tests/engine/worker/test_triton.py": 2,
    "tests/kernels/experts/test_mix.py": 3,
}
"""Each test in these files compiles many kernels, so processes share them out."""

BOTH_SHAPES = ["--shapes", "Qwen3-0.6B", "Qwen3-8B"]
BENCHMARKS = {
    "decoding": ("The engine's decode steps", BOTH_SHAPES),
    "workloads": ("Mixed steps, drafts, quantised weights and prompts", ["--shapes", "Qwen3-8B"]),
    "layers": ("The decoder's kernels", BOTH_SHAPES),
    "tail": ("The tail's kernels", BOTH_SHAPES),
    "paths": ("The tail's paths", []),
}
PARTS = ["tests", "race", *BENCHMARKS]

_BYTES_FOR_A_TEST = 8 << 30


class Card(NamedTuple):
    name: str
    memory: int


class Report:
    """Each change is written out at once, with the verdict first."""

    def __init__(self, path: Path, heading: str) -> None:
        self._path = path
        self._heading = heading
        self._sections: dict[str, str] = {}
        self._started = time.monotonic()
        self.correctness = "Correctness has not been checked."
        self.failed: list[str] = []
        self.finished = False

    def put(self, title: str, text: str) -> None:
        self._sections[title] = text
        self.save()

    def verdict(self) -> str:
        progress = "Finished in" if self.finished else "Unfinished after"
        outcome = f"Failed: {', '.join(self.failed)}." if self.failed else "Nothing failed."
        return (
            f"{self.correctness}\n\n{progress} {time.monotonic() - self._started:.0f} s. {outcome}"
        )

    def save(self) -> None:
        sections = [f"## {title}\n\n{text}" for title, text in self._sections.items()]
        text = "\n\n".join([self.verdict(), self._heading, *sections])
        self._path.write_text(text + "\n", encoding="utf-8")


def run_module(command: list[str], seconds: float) -> tuple[bool, str]:
    """Whether it passed in the time, and what it printed."""
    try:
        done = subprocess.run(
            [sys.executable, "-u", "-m", *command],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=seconds,
        )
    except subprocess.TimeoutExpired as late:
        return False, (late.output or b"").decode(errors="replace") + "\nStopped: out of time.\n"
    return done.returncode == 0, done.stdout.decode(errors="replace")


def pytest_commands(rehearse: bool) -> Iterator[tuple[str, list[str]]]:
    """Each command has a name. What is slow in the interpreter is not slow on a card."""
    for file in TESTS_OF_TRITON + TESTS_OF_EACH_BACK_END:
        command = [*PYTEST, file]
        command += [] if rehearse else ["-m", ""]
        command += [] if file in TESTS_OF_TRITON else ["-k", "triton"]
        if rehearse or file not in SHARDS:
            yield file, command
            continue
        for number in range(1, SHARDS[file] + 1):
            shard = f"--shard={number}/{SHARDS[file]}"
            yield f"{file} {shard}", [*command, shard]


def run_tests(report: Report, card: Card, flags: argparse.Namespace) -> None:
    """The tests spend their time in Triton's compiler, so several processes run side by side."""
    commands = dict(pytest_commands(flags.rehearse))
    workers = max(1, min(len(os.sched_getaffinity(0)), card.memory // _BYTES_FOR_A_TEST))
    table = ["| file | result |", "|---|---|"]
    logs = []
    pool = ThreadPoolExecutor(workers)
    try:
        files = {pool.submit(run_module, commands[file], flags.seconds): file for file in commands}
        for done in as_completed(files):
            file = files[done]
            passed, printed = done.result()
            summary = printed.strip().rpartition("\n")[2]
            if not passed:
                summary = f"FAILED: {summary}"
                logs.append(f"\n### `{file}`\n\n```\n{printed}```")
                report.failed.append(file)
                report.correctness = (
                    "**CORRECTNESS FAILED. Trust no answer or figure from this run.**"
                )
            print(f"{file}: {summary}", flush=True)
            table.append(f"| `{file}` | {summary} |")
            report.put("Correctness", "\n".join(table + logs))
    finally:
        pool.shutdown(cancel_futures=True)
    if not logs:
        report.correctness = "Correctness passed."
    print(report.correctness, flush=True)


def run_race(report: Report, card: Card, flags: argparse.Namespace, vllm: str | None) -> None:
    from benchmarks import race

    python = flags.vllm_python if vllm else None
    if flags.rehearse:
        contest = race.Race([race.toy(case) for case in race.CASES], card.memory, python, runs=1)
    else:
        contest = race.Race(race.CASES, card.memory, python)
    for news in contest.run(flags.seconds):
        print(news, flush=True)
        report.put("Speed", contest.markdown())
    report.failed += [f"{entrant.name} on {case}" for entrant, case in contest.failures]
    report.put("Speed", contest.markdown())
    print(contest.markdown(), flush=True)


def run_benchmark(report: Report, part: str, flags: argparse.Namespace) -> None:
    title, arguments = BENCHMARKS[part]
    print(f"Starting {part}.", flush=True)
    command = [f"benchmarks.{part}", *arguments, *["--toy"] * flags.rehearse]
    passed, printed = run_module(command, flags.seconds)
    if not passed:
        report.failed.append(part)
    report.put(title, printed)
    print(printed, flush=True)


def check_packages() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"{sys.executable} is older than Python 3.11. PYTHON=... picks another.")
    missing = [name for name in PACKAGES if not importlib.util.find_spec(name.replace("-", "_"))]
    if missing:
        sys.exit(
            f"{sys.executable} lacks {', '.join(missing)}. Pick another with PYTHON=..., or run\n"
            f"  {sys.executable} -m pip install --constraint constraints.txt {' '.join(missing)}"
        )


def find_card() -> Card:
    import torch

    from dovetail_engine.protocol.errors import ModelError
    from dovetail_engine.protocol.options import EngineOptions
    from dovetail_engine.worker.device import choose_device

    if not torch.cuda.is_available():
        build = "" if torch.version.cuda else ", since it is a CPU-only build"
        sys.exit(f"torch finds no GPU{build}. To try the report without one, add ARGS=--rehearse.")
    try:
        card = torch.cuda.get_device_properties(choose_device(EngineOptions(device="cuda")))
    except ModelError as error:
        sys.exit(str(error))
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        sys.exit("Triton needs a C compiler. Install gcc, or set CC.")
    name = f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB"
    return Card(name, card.total_memory)


def vllm_version(python: str) -> str | None:
    program = "from importlib.metadata import version; print(version('vllm'))"
    done = subprocess.run([python, "-c", program], capture_output=True, text=True)
    return done.stdout.strip() if done.returncode == 0 else None


def _program(name: str) -> str:
    if found := shutil.which(Path(name).expanduser()):
        return str(Path(found).absolute())
    raise argparse.ArgumentTypeError(f"{name} is not a program")


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--seconds", type=float, default=1200, help="the limit for each process")
    parser.add_argument("--rehearse", action="store_true", help="toy sizes, in the interpreter")
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"))
    parser.add_argument(
        "--vllm-python",
        type=_program,
        default=sys.executable,
        help="the Python of the environment that has vLLM (default: this one)",
    )
    return parser.parse_args()


def main() -> None:
    flags = parse_flags()
    check_packages()
    os.environ.update(HF_HUB_OFFLINE="1", TRITON_INTERPRET=str(int(flags.rehearse)))
    if flags.rehearse:
        os.environ.update(DOVETAIL_KERNELS="triton", CUDA_VISIBLE_DEVICES="")
    card = Card("Rehearsal: the figures mean nothing", 80 << 30) if flags.rehearse else find_card()
    vllm = vllm_version(flags.vllm_python)
    if not vllm and flags.vllm_python != sys.executable:
        sys.exit(f"{flags.vllm_python} has no vLLM.")
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "transformers"))
    peer = f"vLLM {vllm}" if vllm else "no vLLM (`--vllm-python` names a Python that has it)"
    heading = f"# {card.name}\n\n{versions}, {peer}. Parts: {', '.join(flags.parts)}."
    report = Report(flags.output, heading)
    try:
        flags.output.parent.mkdir(parents=True, exist_ok=True)
        report.save()
    except OSError as error:
        sys.exit(f"The report cannot be written to {flags.output}: {error.strerror}.")
    print(heading, flush=True)

    try:
        if "tests" in flags.parts:
            run_tests(report, card, flags)
        if "race" in flags.parts:
            run_race(report, card, flags, vllm)
        for part in BENCHMARKS:
            if part in flags.parts:
                run_benchmark(report, part, flags)
        report.finished = True
    except KeyboardInterrupt:
        pass
    report.save()
    print(f"\n{report.verdict()} The report is in {flags.output}.")
    sys.exit(bool(report.failed) or not report.finished)


if __name__ == "__main__":
    main()
