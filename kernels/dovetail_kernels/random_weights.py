"""Random quantised matrices, to check and time kernels with no checkpoint."""

import torch
from torch import Tensor

from dovetail_kernels.quantised import Quantised, Scheme


def random_quantised(
    scheme: Scheme, rows: int, depth: int, device: torch.device | str = "cpu"
) -> Quantised:
    """Codes and sub-scales take every allowed value. A row's norm is of the order of one."""

    def integers(low: int, high: int, each: int) -> Tensor:
        return torch.randint(low, high, (rows, depth // each), dtype=torch.int8, device=device)

    def halves(size: float) -> Tensor:
        scales = torch.randn(rows, depth // scheme.block, device=device) * size
        return scales.to(scheme.scale_dtype)

    levels = 2**scheme.bits
    unit = 2 / (levels * depth**0.5 * (64 if scheme.has_sub_scales else 1))
    if scheme.code == "e4m3":
        finite = integers(0, 127, 1) | integers(0, 2, 1) << 7
        return Quantised(scheme, finite, halves(0.01 / depth**0.5))
    if scheme.code == "e2m1":
        largest = 126 - depth.bit_length() // 2
        exponents = integers(largest - 3, largest + 1, scheme.block).view(torch.uint8)
        return Quantised(scheme, integers(0, 16, 1), exponents)
    if scheme.offset and not scheme.has_sub_scales:
        codes = (integers(-levels // 2, levels // 2, 1).view(torch.uint8) + levels // 2).view(
            torch.int8
        )
        return Quantised(scheme, codes, halves(unit), None, halves(unit * levels / 2))
    if scheme.offset:
        codes = integers(0, levels, 1)
        sub_scales, sub_mins = (integers(0, 64, scheme.group) for _ in range(2))
        return Quantised(scheme, codes, halves(unit), sub_scales, halves(unit * 8), sub_mins)
    signed = integers(-128, 128, scheme.group) if scheme.has_sub_scales else None
    return Quantised(scheme, integers(-levels // 2, levels // 2, 1), halves(unit), signed)
