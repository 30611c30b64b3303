"""Chooses the device to run on and the type to compute in, and says what follows from them."""

import os
from collections.abc import Sequence

import torch

from dovetail_engine.machine import package_version
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.fingerprint import ARITHMETIC_VERSION, TRITON_ARITHMETIC_VERSION
from dovetail_engine.protocol.options import EngineOptions
from dovetail_kernels.backends import interpreting

_PRECISIONS = {"fast": "fast", "precise": "precise, version 2"}
"""Raise the version when a change of bits reaches only `precise`, on a CPU."""

_KV_CACHE_PARTS = {"auto": {}, "fp8": {"kv_cache_dtype": "fp8, version 1"}}
"""The default adds no part. Raise the version when a change of bits reaches only the FP8 cache."""


def choose_dtype(options: EngineOptions, stored: torch.dtype) -> torch.dtype:
    return stored if options.dtype == "auto" else getattr(torch, options.dtype)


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


def is_interpreted(device: torch.device) -> bool:
    """Whether Triton's interpreter runs the kernels."""
    return device.type == "cpu" and interpreting()


def queues_work(device: torch.device) -> bool:
    """Whether a kernel's call returns before the kernel has run."""
    return device.type != "cpu"


def uses_host_memory(device: torch.device) -> bool:
    """Whether its weights and pages are in the memory that a machine's processes share."""
    return device.type == "cpu"


def tower_piece_rows(device: torch.device) -> int:
    """The most patches that a vision tower takes in one piece."""
    return 576 if device.type == "cpu" else 8192


def tower_piece_scores(device: torch.device) -> int:
    """The most queries times keys of a head in such a piece, so a large tile has shorter ones."""
    return 1 << 22 if device.type == "cpu" else 1 << 28


def rank_gpus(options: EngineOptions) -> Sequence[int | None]:
    """The GPU of each rank on this machine, from this process's own on."""
    size = options.tensor_parallel_size
    device = choose_device(options)
    if device.type != "cuda":
        return [None] * size
    count = torch.cuda.device_count()
    if count < size:
        raise ModelError(f"tensor_parallel_size is {size}, but torch finds {count} GPUs.")
    return [(device.index + rank) % count for rank in range(size)]


def use_gpu(index: int) -> None:
    torch.cuda.set_device(index)


def device_parts(options: EngineOptions, stored: torch.dtype) -> dict[str, str]:
    """The parts of the fingerprint that follow from the device that this process would choose."""
    device = choose_device(options)
    interpreted = is_interpreted(device)
    dtype = str(choose_dtype(options, stored)).removeprefix("torch.")
    if device.type == "cpu" and not interpreted:
        return {
            "arithmetic": str(ARITHMETIC_VERSION),
            "dtype": dtype,
            "device": "cpu",
            "precision": _PRECISIONS[options.precision],
            "reproducible": "yes",
            **_KV_CACHE_PARTS[options.kv_cache_dtype],
        }
    name = "interpreter" if interpreted else torch.cuda.get_device_name(device)
    return {
        "arithmetic": f"triton {TRITON_ARITHMETIC_VERSION}",
        "dtype": dtype,
        "device": f"{name}, {package_version('torch')}, {package_version('triton')}",
        "precision": options.precision,
        "reproducible": "yes" if options.batch_invariant else "no: batch_invariant is off",
        **_KV_CACHE_PARTS[options.kv_cache_dtype],
    }
