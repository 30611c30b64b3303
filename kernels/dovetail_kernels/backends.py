"""Chooses the back end for a device."""

import os

import torch

from dovetail_kernels.interface import Kernels, KVCacheDtype, Precision
from dovetail_kernels.interface.runtime import Rendezvous


def interpreting() -> bool:
    """Whether CPU tensors go to the Triton kernels, under Triton's interpreter."""
    choice = os.environ.get("DOVETAIL_KERNELS") or "numba"
    if choice not in ("numba", "triton"):
        raise ValueError(f"DOVETAIL_KERNELS must be numba or triton, not {choice}.")
    if choice == "triton" and os.environ.get("TRITON_INTERPRET") != "1":
        raise ValueError("DOVETAIL_KERNELS=triton runs on a CPU only with TRITON_INTERPRET=1.")
    return choice == "triton"


def new_kernels(
    device: torch.device,
    threads: int,
    batch_invariant: bool = True,
    precision: Precision = "fast",
    tuning_dir: str | None = None,
    kv_cache_dtype: KVCacheDtype = "auto",
    rendezvous: Rendezvous | None = None,
) -> Kernels:
    """Create the back end for a device. Numba or Triton is imported only when it is chosen.

    The CPU back end is batch-invariant whether that is asked for or not. With a `rendezvous`,
    it is one of several ranks, and may wait for the others.
    """
    if device.type == "cuda" or (device.type == "cpu" and interpreting()):
        from dovetail_kernels.gpu.backend import triton_kernels

        return triton_kernels(
            device, batch_invariant, precision, tuning_dir, kv_cache_dtype, rendezvous
        )
    if device.type != "cpu":
        raise ValueError(f"There are kernels for cpu and cuda tensors, not for {device.type}.")
    return host_kernels(threads, precision, kv_cache_dtype, rendezvous)


def host_kernels(
    threads: int,
    precision: Precision = "fast",
    kv_cache_dtype: KVCacheDtype = "auto",
    rendezvous: Rendezvous | None = None,
) -> Kernels:
    """The Numba back end, whichever the model runs on."""
    from dovetail_kernels.cpu.backend import cpu_kernels

    return cpu_kernels(threads, precision, kv_cache_dtype, rendezvous)
