"""Checkpoints as a trainer would save them."""

import shutil

import torch
from safetensors.torch import load_file, save_file


def changed(base, folder, change):
    """A copy of a checkpoint, whose dict of tensors `change` has edited."""
    shutil.copytree(base, folder, dirs_exist_ok=True)
    tensors = {name: each.clone() for name, each in load_file(base / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def trained(base, folder, seed=1, size=0.05):
    """Every parameter is moved, so any that an update misses changes the logprobs."""
    generator = torch.Generator().manual_seed(seed)

    def step(tensors):
        for name, tensor in tensors.items():
            if not name.endswith("layer_scalar"):  # It is a buffer.
                tensor += size * torch.randn(tensor.shape, generator=generator)

    return changed(base, folder, step)
