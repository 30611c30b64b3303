"""`dovetail verify` beside generating its answers one at a time, and the memory of `batch`."""

import argparse
import contextlib
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from benchmarks.servers import DOVETAIL, NO_SHORTCUTS, dovetail
from benchmarks.timing import device_name, print_table, spread

_TOPICS = "a lighthouse", "a lost glove", "the first bicycle", "a glacier", "a night train"
_SCHEMA = {"type": "array", "items": {"type": "string"}, "minItems": 12}
_KINDS = [
    {"ignore_eos": True},
    {"ignore_eos": True, "top_k": 40, "top_p": 0.95},
    {"ignore_eos": True, "frequency_penalty": 0.5},
    {"structured_outputs": {"json": _SCHEMA}},
]


def write_requests(path: Path, count: int, tokens: int) -> None:
    with path.open("w") as file:
        for number in range(count):
            content = f"{number}. Write a long story about {_TOPICS[number % len(_TOPICS)]}."
            body = {"messages": [{"role": "user", "content": content}], "max_tokens": tokens}
            body |= {"temperature": 0.8} | _KINDS[number % len(_KINDS)]
            line = {"custom_id": str(number), "url": "/v1/chat/completions", "body": body}
            print(json.dumps(line), file=file)


def seconds_of(*arguments: object) -> float:
    started = time.perf_counter()
    subprocess.run([DOVETAIL, *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - started


def verify(given: argparse.Namespace, folder: Path) -> Iterator[list[object]]:
    """Neither gets a cached prefix. Both times include the start of the command."""
    write_requests(source := folder / "requests.jsonl", given.answers, given.tokens)
    made = []
    checked = []
    with dovetail(given.model, *NO_SHORTCUTS, "--no-prefix-cache") as server:
        for run in range(given.runs):
            output = folder / f"{run}.jsonl"
            url = ("--url", server.url)
            made.append(seconds_of("batch", source, "-o", output, *url, "--concurrency", 1))
            checked.append(seconds_of("verify", source, output, *url))
    ratio = statistics.median(made) / statistics.median(checked)
    yield [given.model, spread(checked), spread(made), f"{ratio:.1f}×"]


def peak_megabytes(*arguments: object) -> float:
    process = psutil.Popen([DOVETAIL, *map(str, arguments)])
    peak = 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, process.memory_info().rss)
        time.sleep(0.2)
    assert process.returncode == 0
    return peak / 1e6


def memory(given: argparse.Namespace, folder: Path) -> Iterator[list[object]]:
    """The caches are small, so that even the short file fills them."""
    peaks = []
    small = ("--kv-cache-gb", 0.1, "--replay-cache-mb", 0, "--max-model-len", 256)
    for lines in (given.lines, 10 * given.lines):
        write_requests(source := folder / f"{lines}.jsonl", lines, 2)
        output = folder / f"{lines}.out"
        peaks.append(peak_megabytes("batch", source, "-o", output, "--model", given.model, *small))
    yield [given.lines, *(f"{peak:.0f}" for peak in peaks), f"{peaks[1] / peaks[0]:.2f}×"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("parts", nargs="+", choices=["verify", "memory"])
    parser.add_argument("--answers", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--lines", type=int, default=200)
    parser.add_argument("--runs", type=int, default=3)
    given = parser.parse_args()
    print(device_name(torch.device("cpu")))
    with tempfile.TemporaryDirectory() as folder:
        if "verify" in given.parts:
            columns = ["model", "verify", "generate, one at a time", "ratio"]
            print_table("Seconds", columns, verify(given, Path(folder)))
        if "memory" in given.parts:
            columns = ["lines", "MB", "MB at ten times the lines", "ratio"]
            print_table("Peak memory of batch", columns, memory(given, Path(folder)))


if __name__ == "__main__":
    main()
