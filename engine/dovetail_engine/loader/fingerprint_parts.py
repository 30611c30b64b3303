"""The parts of the fingerprint that only some checkpoints have, for how they are read."""

from safetensors import safe_open

from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.loader.gguf.files import GGUFFiles
from dovetail_engine.loader.quantised_tensors import overrides_zeros

_EXACT_IN_FP32 = {(1e4, 64), (1e4, 128), (1e5, 64), (1.3e5, 64), (5e5, 64), (5e5, 128)}
"""Bases and rotary sizes whose powers are the same in fp32 as in fp64, with any vector width.

Their models need no part for the powers' type, so their stored jobs keep verifying.
"""


def checkpoint_parts(checkpoint: Checkpoint, max_model_len: int) -> dict[str, str]:
    parts = {}
    model = checkpoint.new_model()
    if {(rope.theta, rope.rotary_dim(head_dim)) for rope, head_dim in model.ropes} - _EXACT_IN_FP32:
        parts["rope_powers"] = "float64"
    if short_window := model.short_window(max_model_len):
        parts["longrope"] = f"short up to {short_window}"
    if _has_overridden_zeros(checkpoint):
        parts["zero_points"] = "middle"
    return parts


def _has_overridden_zeros(checkpoint: Checkpoint) -> bool:
    files = checkpoint.files
    if isinstance(files, GGUFFiles) or files.quantisation.symmetric == "no":
        return False
    for path in checkpoint.weight_files():
        with safe_open(path, framework="pt") as file:
            names = [name for name in file.keys() if name.endswith(".qzeros")]  # noqa: SIM118
            if any(overrides_zeros(file.get_tensor(name), files.quantisation) for name in names):
                return True
    return False
