"""Random quantised matrices, to check and time kernels with no GGUF file."""

import torch
from torch import Tensor

from dovetail_kernels.quantised import Quantised, Scheme


def random_quantised(
    scheme: Scheme, rows: int, depth: int, device: torch.device | str = "cpu"
) -> Quantised:
    """Codes and steps take every value that GGUF allows. A row's norm is of the order of one."""

    def integers(low: int, high: int, each: int) -> Tensor:
        return torch.randint(low, high, (rows, depth // each), dtype=torch.int8, device=device)

    def halves(size: float) -> Tensor:
        return (torch.randn(rows, depth // scheme.block, device=device) * size).half()

    levels = 2**scheme.bits
    unit = 2 / (levels * depth**0.5 * (64 if scheme.stepped else 1))
    if scheme.offset:
        codes = integers(0, levels, 1)
        steps, minimum_steps = (integers(0, 64, scheme.group) for _ in range(2))
        return Quantised(scheme, codes, halves(unit), steps, halves(unit * 8), minimum_steps)
    signed = integers(-128, 128, scheme.group) if scheme.stepped else None
    return Quantised(scheme, integers(-levels // 2, levels // 2, 1), halves(unit), signed)
