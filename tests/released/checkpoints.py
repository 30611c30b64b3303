"""Tiny checkpoints whose weights are the same with every version of torch and transformers."""

import hashlib

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests import gguf_files, tiny


def integers(name, count, kind):
    return np.frombuffer(hashlib.shake_128(name.encode()).digest(count * kind().itemsize), kind)


def _refill(folder):
    """Make each weight a function of its tensor's name, by arithmetic that rounds nothing."""
    weights = load_file(folder / "model.safetensors")
    for name, old in weights.items():
        uniform = integers(name, old.numel(), np.int16).reshape(old.shape) / 2**15
        new = uniform / (2 if old.ndim == 1 else 4) + name.endswith("norm.weight")
        weights[name] = torch.tensor(new, dtype=torch.float32)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def _q4_k(name, rows):
    """One block for each row: two fp16 scales, and 140 bytes that may hold anything."""
    blocks = integers(name, rows * 144, np.uint8).reshape(rows, 144).copy()
    blocks.view(np.float16)[:, :2] = 2**-12, 2**-9
    return blocks, "Q4_K"


def save(folder, variant):
    """`variant` is one of `tiny.VARIANTS`, "wide", or "gguf", which is a file made from "wide".

    Only matrices whose rows divide into blocks are quantised. In "wide", all of them do.
    """
    if variant in tiny.VARIANTS:
        return _refill(tiny.save_model(folder, variant))
    shape = {"hidden_size": 64, "intermediate_size": 256, "head_dim": 16}
    wide = _refill(gguf_files.save_twin(folder / "wide", "llama", **shape))
    if variant == "wide":
        return wide
    down = {name: _q4_k(name, 64) for name in ("blk.0.ffn_down.weight", "blk.1.ffn_down.weight")}
    return gguf_files.convert(wide, folder / "gguf", "Q8_0", tensors=down)
