"""16 streams on 8 LoRA adapters of rank 16, beside 16 on a server that has no adapters."""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.servers import NO_SHORTCUTS, dovetail
from benchmarks.timing import device_name, print_table, spread
from dovetail_engine.loader.checkpoint import Checkpoint

ADAPTERS = 8
RANK = 16
STREAMS = 16


def save_adapters(model: str, root: Path) -> list[str]:
    """Random adapters in PEFT's format, on every linear layer but the head."""
    loras = [*Checkpoint(model).new_model().adaptable()]
    for number in range(ADAPTERS):
        (folder := root / f"adapter-{number}").mkdir()
        tensors = {
            f"base_model.model.{target.name}.lora_{half}.weight": torch.randn(shape) * 0.01
            for lora in loras
            if not lora.experts
            for target in lora.targets
            for half, shape in [("A", (RANK, lora.in_features)), ("B", (target.rows, RANK))]
        }
        save_file(tensors, folder / "adapter_model.safetensors")
        config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}
        (folder / "adapter_config.json").write_text(json.dumps(config))
    return sorted(folder.name for folder in root.iterdir())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--runs", type=int, default=3)
    given, flags = parser.parse_known_args()
    rates: dict[bool, list[float]] = {False: [], True: []}
    with tempfile.TemporaryDirectory() as root:
        names = save_adapters(given.model, Path(root))
        for adapted in (False, True) * given.runs:
            own, models = (["--lora-dir", root], names) if adapted else ([], [])
            with dovetail(given.model, *NO_SHORTCUTS, *flags, *own) as server:
                server.run(ADAPTERS, ADAPTERS, prompt=8, answer=2, models=models)
                run = server.run(STREAMS, 2 * STREAMS, models=models)
            rates[adapted].append(run.tokens_per_second)
    ratio = statistics.median(rates[True]) / statistics.median(rates[False])
    print(device_name(torch.device("cpu")))
    row = [given.model, spread(rates[True]), spread(rates[False]), f"{ratio:.2f}×"]
    print_table("Output tokens a second", ["model", "on adapters", "base", "ratio"], [row])


if __name__ == "__main__":
    main()
