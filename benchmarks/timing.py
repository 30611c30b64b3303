"""Timing on either device, and tables in Markdown."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.split(":")[1].strip() for line in lines if "model name" in line), "CPU")
    return f"{name}, {torch.get_num_threads()} threads"


def seconds(call: Callable[[], object], device: torch.device, budget: float = 0.3) -> float:
    """The median time of a call, after one to warm up.

    On a GPU this is the device's time: a large write before each call empties the cache, and keeps
    the device busy while the host queues the call's launches.
    """
    call()
    if device.type == "cuda":
        filler = torch.empty(2 << 30, dtype=torch.uint8, device=device)
    else:
        time.sleep(0.05)  # torch's threads spin for a while after its last operation.
    times: list[float] = []
    deadline = time.perf_counter() + budget
    while not times or time.perf_counter() < deadline or (len(times) < 3 and budget):
        if device.type == "cuda":
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            filler.zero_()
            start.record()
            call()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) / 1000)
        else:
            started = time.perf_counter()
            call()
            times.append(time.perf_counter() - started)
    return statistics.median(times)


def read_once(tensor: torch.Tensor) -> Callable[[], object]:
    """A call that reads every byte and does next to nothing with it: the floor for any kernel."""
    return tensor.flatten().view(torch.float32).sum


def copy_bandwidth(device: torch.device, size: int) -> float:
    """Bytes read and written in a second."""
    source, target = (torch.zeros(size, dtype=torch.uint8, device=device) for _ in range(2))
    return 2 * size / seconds(lambda: target.copy_(source), device)


def ms(duration: float) -> str:
    return f"{1000 * duration:.3g}" if duration < 1 else f"{1000 * duration:.0f}"


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n### {title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def spread(values: Sequence[float]) -> str:
    """The median, and the range."""
    return f"{statistics.median(values):.1f} ({min(values):.1f}–{max(values):.1f})"
