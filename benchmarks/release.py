"""This checkout beside an earlier commit, through HTTP, with the load of `benchmarks.peer`.

The two take turns, and each is started anew for its turn. Both use the packages that this Python
has installed, so that only Dovetail's own code differs.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.peer import advantage, turn
from benchmarks.servers import NO_SHORTCUTS, Server, serving
from benchmarks.timing import device_name, print_table, spread

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ("kernels/dovetail_kernels", "engine/dovetail_engine", "serve_app/dovetail_serve")


def checkout(earlier: str, scratch: Path) -> Path:
    """`earlier` itself if it is a folder, or else a copy of that commit's files."""
    if Path(earlier).is_dir():
        return Path(earlier).resolve()
    archive = subprocess.run(["git", "archive", earlier], cwd=ROOT, capture_output=True)
    if archive.returncode:
        sys.exit(f"{earlier} is neither a folder nor a commit: {archive.stderr.decode().strip()}")
    scratch.mkdir()
    subprocess.run(["tar", "-x", "-C", scratch], input=archive.stdout, check=True)
    return scratch


def check_imports(root: Path, bytecode: Path) -> None:
    """Each import, by Ray's workers too, has left a file at its source's path under `bytecode`."""
    for package in map(root.joinpath, PACKAGES):
        found = [Path("/", p.relative_to(bytecode)) for p in bytecode.rglob(package.name)]
        if found != [package]:
            sys.exit(f"The server had to import {package}, but used {list(map(str, found))}.")


@contextlib.contextmanager
def serving_from(root: Path, model: str, bytecode: Path, *flags: str) -> Iterator[Server]:
    sources = os.pathsep.join(str((root / package).parent) for package in PACKAGES)
    variables = f"PYTHONPATH={sources}", f"PYTHONPYCACHEPREFIX={bytecode}"
    python = "env", "-u", "PYTHONDONTWRITEBYTECODE", *variables, sys.executable
    flags = "--device", "cpu", *NO_SHORTCUTS, *flags
    with serving(*python, "-m", "dovetail_serve", "serve", model, *flags) as server:
        check_imports(root, bytecode)
        yield server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("earlier", nargs="?", default="35d3afe", help="A commit or a folder.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--requests", type=int, default=4, help="In a run, at the least.")
    parser.add_argument("--long-prompt", action="store_true")
    parser.add_argument("--runs", type=int, default=3)
    given = parser.parse_args()

    figures: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder).resolve()
        roots = ROOT, checkout(given.earlier, scratch / "earlier")
        for _ in range(given.runs):
            for side, root in enumerate(roots):
                with serving_from(root, given.model, scratch / f"bytecode-{side}") as server:
                    for name, value in turn(server, given):
                        figures[name][side].append(value)
    rows = [
        [name, *map(spread, both), f"{advantage(name, *both):.2f}×"]
        for name, both in figures.items()
    ]
    title = f"{given.model} on {device_name(torch.device('cpu'))}"
    print_table(title, ["figure", "this checkout", given.earlier, "advantage"], rows)


if __name__ == "__main__":
    main()
