"""Plug-in processors. From the repository's root:

dovetail serve MODEL --logits-processors examples.plugins:no_repeats
"""

from typing import Any

import torch


def no_repeats(logits: torch.Tensor, tokens: Any, arguments: dict[str, int]) -> None:
    """Forbid any run of `size` tokens to occur twice in the answer."""
    size = arguments["size"]
    output = tokens.output
    recent = output[len(output) - size + 1 :]
    for start in range(len(output) - size + 1):
        if output[start : start + size - 1] == recent:
            logits[output[start + size - 1]] = -torch.inf
