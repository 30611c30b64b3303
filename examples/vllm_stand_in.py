"""Writes an empty package named vllm, for a trainer's machine that does not have the real one.

TRL imports some of vLLM's names even when it only calls a server, and uses none of them to train
an adapter. Put the folder on the trainer's PYTHONPATH:

    python examples/vllm_stand_in.py stand-in
"""

import sys
from pathlib import Path

VERSION = "0.32.0"
NAMES = {
    "": ["LLM", "RequestOutput", "SamplingParams"],
    "sampling_params": ["StructuredOutputsParams"],
    "utils/network_utils": ["get_ip", "get_open_port"],
    "distributed/weight_transfer/nccl_common": ["trainer_init"],
    "distributed/weight_transfer/packed_tensor": ["packed_nccl_broadcast_producer"],
}


def write(folder: Path) -> None:
    for module, names in NAMES.items():
        package = folder / "vllm" / module
        package.mkdir(parents=True, exist_ok=True)
        (package / "__init__.py").write_text("".join(f"class {name}: ...\n" for name in names))
    metadata = folder / f"vllm-{VERSION}.dist-info"
    metadata.mkdir(exist_ok=True)
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: vllm\nVersion: {VERSION}\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
