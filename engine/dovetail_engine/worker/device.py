"""Chooses the device to run on, and the type to compute in."""

import os

import torch

from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.options import EngineOptions


def choose_dtype(options: EngineOptions, stored: torch.dtype, interpreted: bool) -> torch.dtype:
    dtype = stored if options.dtype == "auto" else getattr(torch, options.dtype)
    # Triton's interpreter multiplies bf16 wrongly.
    return torch.float32 if interpreted and dtype == torch.bfloat16 else dtype


def choose_device(options: EngineOptions) -> torch.device:
    if options.device == "cpu" or (options.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        reason = (
            "no device or driver is visible" if torch.version.cuda else "it is a CPU-only build"
        )
        raise ModelError(
            f"The device is cuda, but torch {torch.__version__} finds no GPU: {reason} "
            f"(CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES', 'unset')}). "
            "Set device=cpu to run on the processor."
        )
    if torch.cuda.get_device_capability() < (8, 0):
        raise ModelError(f"{torch.cuda.get_device_name()} is too old: sm_80 or later is needed.")
    return torch.device("cuda", torch.cuda.current_device())
