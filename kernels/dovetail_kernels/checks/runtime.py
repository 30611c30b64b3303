"""Checks of captures and copies."""

import torch

from dovetail_kernels.checks.target import ROWS, SIZE, WIDTH, CheckTarget, Pairs
from dovetail_kernels.reference import rowwise as reference


def capture(t: CheckTarget) -> Pairs:
    gate_up = t.put(t.activations(ROWS, 2 * WIDTH))
    out = t.blank(ROWS, WIDTH)
    replay = t.kernels.runtime.capture(lambda: t.kernels.rowwise.glu(gate_up, out))
    gate_up.copy_(t.activations(ROWS, 2 * WIDTH))
    replay()
    yield out, reference.glu(gate_up.cpu())


def copies(t: CheckTarget) -> Pairs:
    runtime = t.kernels.runtime
    sent = [torch.arange(ROWS, dtype=torch.int32), torch.randn(ROWS, SIZE)]
    there = runtime.upload([tensor.clone().numpy() for tensor in sent])
    yield from zip(map(torch.tensor, runtime.download(there)), sent, strict=True)
    host = torch.zeros(ROWS, SIZE)
    runtime.copy_to_host(there[1], host)
    yield torch.tensor(runtime.start_download(there[:1])()[0]), sent[0]
    yield host, sent[1]
    places = torch.tensor([5, 0, 5])
    yield runtime.copy_rows(there[1][:, :WIDTH], places.numpy()), sent[1][places, :WIDTH]
