"""The flags that the kernel and engine benchmarks share."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass

import torch

from benchmarks import timing


@dataclass(frozen=True)
class Run:
    device: torch.device
    toy: bool
    shapes: list[str]
    batches: list[int]

    def seconds(self, call: Callable[[], object]) -> float:
        return timing.seconds(call, self.device, budget=0 if self.toy else 0.3)


def parse(description: str | None, batches: list[int], shapes: list[str]) -> Run:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--shapes", nargs="+", default=shapes)
    parser.add_argument("--batches", nargs="+", type=int, default=batches)
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to try the code out")
    flags = parser.parse_args()
    torch.manual_seed(0)
    device = torch.device(flags.device)
    print(f"On {timing.device_name(device)}, with torch {torch.__version__}.")
    if flags.toy:
        return Run(device, True, ["toy"], [1, 3])
    return Run(device, False, flags.shapes, flags.batches)
