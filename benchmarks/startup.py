"""How long a second start takes, and how much memory the server needs beyond Ray's own.

python -m benchmarks.startup HuggingFaceTB/SmolLM2-135M-Instruct
"""

import subprocess
import sys
import time

from benchmarks.servers import DOVETAIL, dovetail
from benchmarks.shapes import kv_bytes, weight_bytes
from dovetail_engine.loader.checkpoint import Checkpoint

GB = 1e9


def main(model: str) -> None:
    with dovetail(model):
        pass  # The first start fills the caches.
    started = time.perf_counter()
    with dovetail(model) as (url, command):
        seconds = time.perf_counter() - started
        subprocess.run([DOVETAIL, "bench", url, "--concurrency", "16", "--runs", "1"], check=True)
        children = command.children(recursive=True)
        ours = [command, *(p for p in children if "ServeReplica" in " ".join(p.cmdline()))]
        # Resident sizes count shared libraries once for each process, so their sum errs high.
        resident = sum(process.memory_info().rss for process in ours)
        rays = sum(p.memory_full_info().pss for p in children if p not in ours)

    layers = Checkpoint(model).new_model()
    weights = weight_bytes(layers)
    pages = 16 * (128 + 64) * kv_bytes(layers)
    print(f"Second start to first answer: {seconds:.1f} s")
    print(f"Command, ingress and engine, resident: {resident / GB:.2f} GB")
    print(f"1.3 × weights + KV pages in use + 1.5 GB: {(1.3 * weights + pages) / GB + 1.5:.2f} GB")
    print(f"Ray's own processes, proportional: {rays / GB:.2f} GB")


if __name__ == "__main__":
    main(sys.argv[1])
