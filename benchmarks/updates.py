"""An update of the weights against a restart, and the memory that it takes.

python -m benchmarks.updates HuggingFaceTB/SmolLM2-1.7B-Instruct
"""

import contextlib
import shutil
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import httpx
import psutil

from benchmarks.servers import dovetail
from dovetail_engine.loader.checkpoint import Checkpoint

GB = 1e9
UPDATES = 7


def _step(weights: Path) -> None:
    """Change the last value's lowest bit in place, since the server skips weights that it has."""
    with weights.open("r+b") as file:
        file.seek(-4, 2)
        low = file.read(1)[0]
        file.seek(-4, 2)
        file.write(bytes([low ^ 1]))


def _resident(processes: list[psutil.Process]) -> int:
    return sum(process.memory_info().rss for process in processes)


@contextlib.contextmanager
def _watching(processes: list[psutil.Process], samples: list[int]) -> Iterator[None]:
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            samples.append(_resident(processes))

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def main(model: str) -> None:
    files = Checkpoint(model).weight_files()
    size = sum(path.stat().st_size for path in files)
    with tempfile.TemporaryDirectory() as root:
        saved = Path(shutil.copytree(files[0].parent, Path(root) / "step"))
        flags = "--weight-update-dir", root
        with dovetail(str(saved), *flags):
            pass  # The first start fills the caches.
        started = time.perf_counter()
        with dovetail(str(saved), *flags) as (url, command):
            restart = time.perf_counter() - started
            children = command.children(recursive=True)
            ours = [each for each in children if "ServeReplica" in " ".join(each.cmdline())]
            before = _resident(ours)
            seconds = []
            samples: list[int] = []
            for _ in range(UPDATES):
                _step(saved / files[-1].name)
                with _watching(ours, samples):
                    started = time.perf_counter()
                    body = {"weight_dir": "step"}
                    httpx.post(f"{url}/update_weights", json=body, timeout=600).raise_for_status()
                    body = {"prompt": "a", "max_tokens": 1}
                    httpx.post(f"{url}/v1/completions", json=body, timeout=600).raise_for_status()
                    seconds.append(time.perf_counter() - started)
            after = _resident(ours)

    update = statistics.median(seconds)
    print(f"Second start to first answer: {restart:.1f} s")
    print(f"Update to first answer: {update:.1f} s, the median of", *(f"{s:.1f}" for s in seconds))
    print(f"Update over restart: {update / restart:.2f}")
    print(f"Weights: {size / GB:.2f} GB")
    print(f"Ingress and engine, resident: {before / GB:.2f} GB before, {after / GB:.2f} GB after")
    print(f"Their peak in an update, over before: {(max(samples) - before) / size:.2f} × weights")


if __name__ == "__main__":
    main(sys.argv[1])
