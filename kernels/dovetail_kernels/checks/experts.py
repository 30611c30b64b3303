"""The check of a mixture of experts."""

import torch

from dovetail_kernels.checks.blocks import expected_mlp
from dovetail_kernels.checks.target import INNER, TOKENS, WIDTH, CheckTarget, Pairs
from dovetail_kernels.interface.blocks import GatedWeights, PackedLinear
from dovetail_kernels.interface.experts import Gate
from dovetail_kernels.interface.rowwise import SILU
from dovetail_kernels.reference import experts as reference

_EXPERTS = 5
_TOP_K = 3


def mix(target: CheckTarget) -> Pairs:
    x = target.activations(TOKENS, WIDTH)
    logits = torch.randn(TOKENS, _EXPERTS) * 2
    logits[2] = logits[2].round()  # ties
    scales = torch.rand(_EXPERTS) + 0.5
    gate_ups = [target.matrix(2 * INNER, WIDTH) for _ in range(_EXPERTS)]
    downs = [target.matrix(WIDTH, INNER) for _ in range(_EXPERTS)]
    down_stack = target.kernels.linear.pack_stack(downs[::-1])
    target.kernels.linear.overwrite_stack(down_stack, downs)
    stacks = GatedWeights(
        gate_up=PackedLinear((target.kernels.linear.pack_stack(gate_ups),)),
        down=PackedLinear((down_stack,)),
        gating=SILU,
    )
    results = [
        expected_mlp(target, x, gate_up, down)
        for gate_up, down in zip(gate_ups, downs, strict=True)
    ]
    by_expert = target.as_kept(torch.stack(results, dim=1))
    for renormalise in (True, False):
        gate = Gate(_TOP_K, renormalise, target.put(scales))
        out = target.put(x)
        target.kernels.experts.mix(out, target.put(logits), gate, stacks, target.batch(TOKENS), out)
        chosen, weights = reference.route(logits, _TOP_K, renormalise)
        copies = by_expert[torch.arange(TOKENS)[:, None], chosen]
        yield out, reference.combine(copies, weights * scales[chosen])
