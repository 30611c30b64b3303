"""The decode tail's kernels as plain functions, for CPU and CUDA tensors.

Inputs are never changed, and may have any strides. On a GPU nothing waits for the device.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from dovetail_kernels.backends import interpreting, new_kernels
from dovetail_kernels.draw import MAX_CANDIDATES, signed_seed
from dovetail_kernels.interface import Kernels
from dovetail_kernels.interface.linear import Weight
from dovetail_kernels.interface.rowwise import Norm
from dovetail_kernels.interface.sampling import DrawSettings, Masks

_WEIGHT_TYPES = (torch.bfloat16, torch.float16, torch.float32)

# In the order of `DrawSettings`, each with the value that turns it off.
_SETTINGS: list[tuple[str, float, torch.dtype]] = [
    ("temperature", 1.0, torch.float64),
    ("top_p", 1.0, torch.float64),
    ("min_p", 0.0, torch.float64),
    ("top_k", 0, torch.int64),
    ("seed", 0, torch.int64),
    ("position", 0, torch.int64),
]


@functools.lru_cache(16)
def _shared_kernels(device: torch.device, threads: int, interpreted: bool) -> Kernels:
    return new_kernels(device, threads, precision="precise")


@contextlib.contextmanager
def _kernels_on(device: torch.device) -> Iterator[Kernels]:
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        interpreted = device.type == "cpu" and interpreting()
        yield _shared_kernels(device, torch.get_num_threads(), interpreted)


def _matrix(name: str, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Check that a tensor is a float matrix, and copy it if its rows are not contiguous."""
    if tensor.ndim != 2 or tensor.shape[1] == 0 or not tensor.is_floating_point():
        found = f"{tensor.dtype} {list(tensor.shape)}"
        raise ValueError(f"{name} must be a floating-point matrix with columns, not {found}.")
    tensor = tensor.detach().to(dtype or tensor.dtype)
    return tensor if tensor.stride(1) == 1 else tensor.clone(memory_format=torch.contiguous_format)


@functools.lru_cache(256)
def _filled(value: float, dtype: torch.dtype, rows: int, device: torch.device) -> Tensor:
    wrapped = value if dtype.is_floating_point else signed_seed(int(value))
    return torch.full((rows,), wrapped, dtype=dtype, device=device)


def _column(name: str, value: float | Tensor, dtype: torch.dtype, rows: Tensor) -> Tensor:
    is_float = value.is_floating_point() if isinstance(value, Tensor) else isinstance(value, float)
    if is_float and not dtype.is_floating_point:
        raise ValueError(f"{name} must be an integer, or a tensor of integers.")
    if not isinstance(value, Tensor):
        # GPU tensors are not cached: one made on another stream or in a capture may not be filled.
        return (_filled if rows.is_cpu else _filled.__wrapped__)(
            value, dtype, rows.shape[0], rows.device
        )
    if value.shape not in ((), (len(rows),)):
        raise ValueError(f"{name} must be a scalar or [{len(rows)}], not {list(value.shape)}.")
    column = value.detach().to(rows.device, dtype, non_blocking=rows.is_cuda)
    return column.expand(len(rows)).contiguous()


def _draw(rows: Tensor, probs: bool, **given: float | Tensor | None) -> Tensor:
    settings = {
        name: _column(name, default if (value := given.get(name)) is None else value, dtype, rows)
        for name, default, dtype in _SETTINGS
    }
    if given["seed"] is None:
        settings["seed"] = torch.randint(2**62, rows.shape[:1], device=rows.device)
    if len(rows) == 0:
        return rows.new_empty(0, dtype=torch.int64)
    with _kernels_on(rows.device) as kernels:
        return kernels.sampling.sample(rows, DrawSettings(*settings.values()), probs)


def top_p_sampling_from_probs(
    probs: Tensor, top_p: float | Tensor, *, seed: int | Tensor | None = None
) -> Tensor:
    """Draw one token from the nucleus of each row of `[B, V]` weights, which need not sum to 1.

    A token is kept if the mass ranked strictly before it is at most `top_p` of the row's. `top_p`
    and `seed` are scalars or `[B]`. Returns int64 `[B]`, with -1 for a row with no positive weight.
    """
    return _draw(_matrix("probs", probs, torch.float32), True, top_p=top_p, seed=seed)


def sample(
    logits: Tensor,
    *,
    temperature: float | Tensor | None = None,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = None,
    min_p: float | Tensor | None = None,
    seed: int | Tensor | None = None,
    position: int | Tensor | None = None,
) -> Tensor:
    """Draw one token from each row of `[B, V]` logits: temperature, top-k, min-p, then top-p.

    Each setting is a scalar or `[B]`. A token is a function of its row, its settings, its seed and
    its position. Returns int64 `[B]`, with -1 for a row that is all -inf or NaN.
    """
    filters = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    rows = _matrix("logits", logits, torch.float32)
    return _draw(rows, False, seed=seed, position=position, **filters)


def _head_matrix(weight: Tensor) -> Tensor:
    if weight.dtype not in _WEIGHT_TYPES or weight.numel() == 0:
        raise ValueError(f"weight must hold bf16, fp16 or fp32 values, not {weight.dtype}.")
    matrix = _matrix("weight", weight)
    return matrix if matrix.stride(0) else matrix.contiguous()


class PackedHead(NamedTuple):
    weight: Weight
    device: torch.device
    dtype: torch.dtype


def pack_head(weight: Tensor) -> PackedHead:
    """A copy of a `[V, D]` head in the layout that `head_topk` reads fastest on its device."""
    with _kernels_on(weight.device) as kernels:
        return PackedHead(kernels.linear.pack(_head_matrix(weight)), weight.device, weight.dtype)


def _masks(allowed: Tensor, rows: int, size: int, device: torch.device) -> Masks:
    words = -(-size // 32)
    if allowed.dtype == torch.bool and allowed.shape == (rows, size):
        flags = torch.nn.functional.pad(allowed.to(device), (0, 32 * words - size))
        places = torch.arange(8, dtype=torch.uint8, device=device)
        octets = (flags.reshape(rows, -1, 8).to(torch.uint8) << places).sum(-1, dtype=torch.uint8)
        allowed = octets.view(torch.int32)
    if allowed.dtype != torch.int32 or allowed.shape != (rows, words):
        raise ValueError(
            f"allowed must be bool [{rows}, {size}] or an int32 bitmask [{rows}, {words}], "
            f"not {allowed.dtype} {list(allowed.shape)}."
        )
    return Masks(allowed.to(device).contiguous(), torch.arange(rows, device=device).int())


def head_topk(
    hidden: Tensor,
    weight: Tensor | PackedHead,
    k: int,
    *,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    allowed: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The `k` best logits of `rms_norm(hidden) @ weight.T`, without making the `[B, V]` logits.

    The norm is skipped without `norm_weight`. Returns fp32 values and int64 ids, `[B, k]` and best
    first, with -inf and -1 where `allowed` leaves too few; and the unmasked rows' logsumexp, `[B]`.
    """
    matrix: Tensor | Weight
    if isinstance(weight, PackedHead):
        matrix = weight.weight
        size = matrix.out_features
        depth = matrix.in_features
    else:
        matrix = _head_matrix(weight)
        size, depth = matrix.shape
    if not 1 <= k <= MAX_CANDIDATES:
        raise ValueError(f"k must be from 1 to {MAX_CANDIDATES}, not {k}.")
    if _matrix("hidden", hidden).shape[1] != depth or hidden.device != weight.device:
        found = f"{list(hidden.shape)} on {hidden.device}"
        raise ValueError(f"hidden must be [B, {depth}] on {weight.device}, not {found}.")
    if norm_weight is not None and norm_weight.shape != (depth,):
        raise ValueError(f"norm_weight must be [{depth}], not {list(norm_weight.shape)}.")
    if len(hidden) == 0:
        empty = hidden.new_empty(0, k, dtype=torch.float32)
        return empty, empty.long(), empty[:, 0]
    masks = None if allowed is None else _masks(allowed, len(hidden), size, weight.device)
    with _kernels_on(weight.device) as kernels:
        x = hidden.detach().contiguous()
        dtype = kernels.runtime.activation_dtype(weight.dtype)
        if norm_weight is None:
            normed = x.to(dtype)
        else:
            norm = Norm(norm_weight.detach().to(x.device, torch.float32).contiguous(), float(eps))
            normed = torch.empty_like(x, dtype=dtype)
            kernels.rowwise.rms_norm(x.float(), norm, normed)
        best, summary = kernels.sampling.head_topk(normed, matrix, size, int(k), masks)
    return best.values, best.ids, summary.logsumexp
