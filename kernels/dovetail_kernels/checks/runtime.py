"""Checks of captures and copies."""

import torch

from dovetail_kernels.checks import step
from dovetail_kernels.checks.target import ROWS, SIZE, WIDTH, CheckTarget, Pairs
from dovetail_kernels.reference import rowwise as reference


def capture(target: CheckTarget) -> Pairs:
    gate_up = target.put(target.activations(ROWS, 2 * WIDTH))
    out = target.blank(ROWS, WIDTH)
    runtime = target.kernels.runtime
    replay = runtime.capture(lambda: target.kernels.rowwise.glu(gate_up, out))
    gate_up.copy_(target.activations(ROWS, 2 * WIDTH))
    runtime.start(replay)
    runtime.seconds(runtime.mark(), runtime.mark())
    yield out, reference.glu(gate_up.cpu())


def copies(target: CheckTarget) -> Pairs:
    runtime = target.kernels.runtime
    sent = [torch.arange(ROWS, dtype=torch.int32), torch.randn(ROWS, SIZE)]
    there = runtime.upload([tensor.clone().numpy() for tensor in sent])
    yield from zip(map(torch.tensor, runtime.download(there)), sent, strict=True)
    host = torch.zeros(ROWS, SIZE)
    runtime.copy_to_host(there[1], host)
    yield torch.tensor(runtime.start_download(there[:1])()[0]), sent[0]
    yield host, sent[1]
    buffer = target.put(torch.full((ROWS + 1,), ROWS, dtype=torch.int32))
    runtime.upload_into(sent[0].numpy(), buffer)
    yield buffer, torch.arange(ROWS + 1, dtype=torch.int32)
    places = torch.tensor([5, 0, 5])
    yield runtime.copy_rows(there[1][:, :WIDTH], places.numpy()), sent[1][places, :WIDTH]
    yield from step.begin(target)
