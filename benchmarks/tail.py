"""The decode tail's kernels, beside torch and beside one read of their input."""

import itertools
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks import options
from benchmarks.options import Run
from benchmarks.shapes import SHAPES
from benchmarks.timing import ms, print_table, read_once
from dovetail_engine.loader.config import model_from_config
from dovetail_engine.protocol.sampling import SamplingMetadata
from dovetail_engine.sampling import drawing
from dovetail_engine.sampling.drawing import SamplingBatch
from dovetail_engine.worker.head import Head, PlainDraws
from dovetail_engine.worker.suppression import Suppression
from dovetail_kernels import head_topk, pack_head, sample, top_p_sampling_from_probs
from dovetail_kernels.backends import new_kernels
from dovetail_kernels.interface import Kernels
from dovetail_kernels.interface.sampling import Changes, DrawSettings, Masks, PenaltyCounts
from dovetail_kernels.interface.step import Draws, OutputHead, StepKernels
from dovetail_kernels.reference import sampling as reference

TEMPERATURE = 0.8
TOP_P = 0.95
TOP_K = 40
DRAWS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0.0, "top_p": 1.0, "min_p": 0.0, "top_k": 0},
    "no filter": {"temperature": TEMPERATURE, "top_p": 1.0, "min_p": 0.0, "top_k": 0},
    "top-k": {"temperature": TEMPERATURE, "top_p": TOP_P, "min_p": 0.0, "top_k": TOP_K},
    "top-p": {"temperature": TEMPERATURE, "top_p": TOP_P, "min_p": 0.0, "top_k": 0},
}


def make_rows(kind: str, batch: int, size: int, device: torch.device) -> Tensor:
    if kind == "flat":
        return torch.randn(batch, size, device=device)
    ranks = torch.stack([torch.randperm(size, device=device) for _ in range(batch)]) + 1
    return -2 * ranks.float().log()


def sorted_top_p(probs: Tensor) -> Tensor:
    """The usual sampler: sort, scan, cut, then draw by exponential races."""
    ranked, ids = probs.sort(descending=True)
    ranked.masked_fill_(ranked.cumsum(-1) - ranked > TOP_P, 0)
    return ids.gather(1, (ranked / torch.empty_like(ranked).exponential_()).argmax(-1, True))


def sorted_sample(logits: Tensor) -> Tensor:
    return sorted_top_p((logits / TEMPERATURE).softmax(-1))


def torch_top_k_sample(logits: Tensor) -> Tensor:
    values, ids = logits.topk(TOP_K)
    return ids.gather(1, sorted_sample(values))


def samplers(run: Run, size: int) -> Iterator[list[object]]:
    for kind in ("peaked", "flat"):
        for batch in run.batches:
            logits = make_rows(kind, batch, size, run.device)
            probs = (logits / TEMPERATURE).softmax(-1)
            floor = run.seconds(read_once(logits))
            # Seeds are left to the kernels, so the times cover lucky and unlucky draws.
            draw = partial(sample, logits, temperature=TEMPERATURE, top_p=TOP_P)
            contests = {
                "top_p_sampling_from_probs": (
                    partial(top_p_sampling_from_probs, probs, TOP_P),
                    partial(sorted_top_p, probs),
                ),
                "sample, top-p": (draw, partial(sorted_sample, logits)),
                "sample, top-k and top-p": (
                    partial(draw, top_k=TOP_K),
                    partial(torch_top_k_sample, logits),
                ),
            }
            for name, calls in contests.items():
                ours, theirs = map(run.seconds, calls)
                yield [name, kind, batch, ms(ours), ms(theirs), f"{theirs / ours:.1f}×", ms(floor)]


def heads(run: Run) -> Iterator[list[object]]:
    for shape in run.shapes:
        config = SHAPES[shape]
        size = config["vocab_size"]
        depth = config["hidden_size"]
        like = {"device": run.device, "dtype": getattr(torch, config["dtype"])}
        weight = torch.randn(size, depth, **like)
        norm = torch.ones(depth, **like)
        packed = pack_head(weight)
        floor = run.seconds(read_once(weight))

        def in_torch(hidden: Tensor, weight: Tensor = weight, norm: Tensor = norm) -> object:
            return (torch.rms_norm(hidden, norm.shape, norm, 1e-6) @ weight.T).topk(TOP_K)

        for batch in run.batches:
            hidden = torch.randn(batch, depth, **like)
            theirs = run.seconds(partial(in_torch, hidden))
            for form, head in [("as given", weight), ("packed", packed)]:
                ours = run.seconds(partial(head_topk, hidden, head, TOP_K, norm_weight=norm))
                yield [shape, form, batch, ms(ours), ms(theirs), f"{theirs / ours:.1f}×", ms(floor)]


def _draw_as_the_engine_does(
    kernels: Kernels, head: Head, hidden: Tensor, batch: SamplingBatch
) -> Callable[[], object]:
    plain = PlainDraws(kernels, head, Suppression(kernels, (), head.max_rows))
    if plain.takes(batch):
        return partial(plain.draw, hidden, 0, batch)
    return lambda: drawing.draw(kernels, head.logits(hidden, batch), None, batch)


def screened(run: Run) -> Iterator[list[object]]:
    """The engine's own head and draw for one row, with the screen and without, in turns."""
    kernels = new_kernels(run.device, torch.get_num_threads())
    for shape in run.shapes:
        model = model_from_config(SHAPES[shape])
        size = model.config.vocab_size
        depth = model.config.hidden_size
        dtype = model.config.dtype
        matrix = torch.randn(size, depth, device=run.device, dtype=dtype) * 3 / depth**0.5
        model.head = kernels.linear.pack(matrix)
        whole = Head(kernels, model, size, 1)
        model.screen = kernels.sampling.pack_screen(matrix)
        heads = whole, Head(kernels, model, size, 1)
        hidden = torch.randn(1, depth, device=run.device).to(
            kernels.runtime.activation_dtype(dtype)
        )
        for name in ("greedy", "no filter", "top-k"):
            batch = SamplingBatch.of([SamplingMetadata(**DRAWS[name], seed=1, counter=0)])
            calls = [_draw_as_the_engine_does(kernels, head, hidden, batch) for head in heads]
            turns = [[*map(run.seconds, calls)] for _ in range(9)]
            plain, ours = map(statistics.median, zip(*turns, strict=True))
            yield [shape, name, ms(ours), ms(plain), f"{plain / ours:.2f}×"]


def fused(run: Run, kernels: Kernels, step: StepKernels) -> Iterator[list[object]]:
    """A step's own tail, beside the matmul and the sampler. Each is one captured replay."""
    for shape in run.shapes:
        config = SHAPES[shape]
        size = config["vocab_size"]
        depth = config["hidden_size"]
        like = {"device": run.device, "dtype": getattr(torch, config["dtype"])}
        weight = kernels.linear.pack(torch.randn(size, depth, **like) * 3 / depth**0.5)
        for batch, (name, filters) in itertools.product(run.batches, DRAWS.items()):
            hidden = torch.randn(batch, depth, **like)
            logits = torch.empty(batch, size, device=run.device)
            rows = torch.arange(batch, dtype=torch.int32, device=run.device)
            asked = [SamplingMetadata(**filters, seed=row, counter=0) for row in range(batch)]
            settings = drawing.draw_settings(kernels, SamplingBatch.of(asked))
            head = OutputHead(weight, size, cap=None, allowed=None, logits=logits)
            draws = Draws(rows, cells=rows, settings=settings)
            calls = [
                partial(step.draw, hidden, rows, head, draws, rows.clone(), rows.long()),
                partial(_write_and_draw, kernels, hidden, head, settings),
                partial(kernels.linear.matmul, hidden, weight, logits),
            ]
            ours, apart, product = (run.seconds(kernels.runtime.capture(call)) for call in calls)
            yield [shape, name, batch, ms(ours), ms(apart), f"{apart / ours:.2f}×", ms(product)]


def _write_and_draw(
    kernels: Kernels, hidden: Tensor, head: OutputHead, settings: DrawSettings
) -> None:
    kernels.linear.matmul(hidden, head.weight, head.logits)
    kernels.sampling.sample(head.logits, settings)


def rules(run: Run, size: int) -> Iterator[list[object]]:
    kernels = new_kernels(run.device, torch.get_num_threads())
    for batch in run.batches:
        logits = make_rows("flat", batch, size, run.device)
        scratch = logits.clone()
        floor = run.seconds(read_once(logits))
        every_row = torch.arange(batch, dtype=torch.int32, device=run.device)
        bits = torch.full((batch, -(-size // 32)), 0x55555555, device=run.device).int()
        odd = (torch.arange(size, device=run.device) % 2 == 1).expand(batch, -1).contiguous()
        ids = torch.arange(0, size, 100, device=run.device).int()
        ones = torch.ones(batch * len(ids), device=run.device)
        changes = Changes(every_row.repeat_interleave(len(ids)), ids.repeat(batch), ones, ones)
        counts = torch.zeros_like(scratch).index_put_(changes[:2], ones)
        zeros = torch.zeros(batch, dtype=torch.float64, device=run.device)
        penalties = PenaltyCounts(counts, every_row.long(), ones[:batch], zeros, zeros)
        contests = {
            "summarise": (
                partial(kernels.sampling.summarise, logits),
                partial(logits.logsumexp, -1),
            ),
            "top_k, 20": (partial(kernels.sampling.top_k, logits, 20), partial(logits.topk, 20)),
            "mask": (
                partial(kernels.sampling.mask, scratch, Masks(bits, every_row)),
                partial(scratch.masked_fill_, odd, -torch.inf),
            ),
            "change, 1% of ids": (
                partial(kernels.sampling.change, scratch, changes),
                partial(scratch.index_put_, changes[:2], ones, True),
            ),
            "penalise, 1% of ids": (
                partial(kernels.sampling.penalise, scratch, penalties),
                partial(reference.penalise, scratch, penalties),
            ),
        }
        for name, calls in contests.items():
            ours, theirs = map(run.seconds, calls)
            yield [name, batch, ms(ours), ms(theirs), f"{theirs / ours:.1f}×", ms(floor)]


def main() -> None:
    run = options.parse(__doc__, batches=[1, 8, 32, 256], shapes=["Qwen3-0.6B"])
    size = SHAPES[run.shapes[0]]["vocab_size"]
    figures = ["batch", "ms", "torch ms", "speed-up", "one read ms"]
    print_table(f"Sampling from {size} tokens", ["kernel", "rows", *figures], samplers(run, size))
    print_table(f"head_topk, k = {TOP_K}", ["head", "weight", *figures], heads(run))
    columns = ["head", "draw", "screened ms", "whole ms", "speed-up"]
    print_table("The screened head and the draw, for one row", columns, screened(run))
    kernels = new_kernels(run.device, torch.get_num_threads())
    if kernels.step:
        columns = ["head", "draw", "batch", "fused ms", "apart ms", "speed-up", "matmul alone ms"]
        print_table("The fused head and draw", columns, fused(run, kernels, kernels.step))
    print_table("Rules and logprobs", ["kernel", *figures], rules(run, size))


if __name__ == "__main__":
    main()
