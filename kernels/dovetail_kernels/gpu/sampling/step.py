"""The first and the last launches of a captured step."""

import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels import shapes
from dovetail_kernels.gpu.arrivals import ArrivalCounters
from dovetail_kernels.gpu.chip import current_chip
from dovetail_kernels.gpu.linear.backend import TritonLinear
from dovetail_kernels.gpu.linear.weight import TritonWeight
from dovetail_kernels.gpu.sampling.fused_head import gather_draws
from dovetail_kernels.gpu.sampling.head_problem import HeadProblem
from dovetail_kernels.gpu.sampling.sampler import KeptTokens, draw_from_blocks
from dovetail_kernels.gpu.tuning.tuner import Tuner
from dovetail_kernels.interface.step import Draws, OutputHead

_BLOCK_SIZE = 256


@triton.jit(do_not_specialize=["num_tokens", "num_updates"])
def _begin_step_kernel(
    tokens_ptr: tl.tensor,
    num_tokens: int,
    last_tokens_ptr: tl.tensor,
    page_tables_ptr: tl.tensor,
    updates_ptr: tl.tensor,
    num_updates: int,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """`t = last_tokens[~t]` for each negative token, and `page_tables[updates[0]] = updates[1]`."""
    offs = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    tokens = tl.load(tokens_ptr + offs, mask=offs < num_tokens, other=0)
    kept = tl.load(last_tokens_ptr + (-1 - tokens), mask=tokens < 0)
    tl.store(tokens_ptr + offs, kept, mask=tokens < 0)

    places = tl.load(updates_ptr + offs, mask=offs < num_updates, other=-1)
    pages = tl.load(updates_ptr + num_updates + offs, mask=offs < num_updates)
    tl.store(page_tables_ptr + places, pages, mask=places >= 0)


class TritonStep:
    def __init__(self, linear: TritonLinear, tuner: Tuner, counters: ArrivalCounters) -> None:
        self._linear = linear
        self._tuner = tuner
        self._counters = counters
        self._chip = current_chip()

    def begin(
        self, tokens: Tensor, last_tokens: Tensor, page_tables: Tensor, page_updates: Tensor
    ) -> None:
        num_updates = page_updates.shape[1]
        shapes.expect("The page updates", page_updates, 2, num_updates)
        grid = (triton.cdiv(max(len(tokens), num_updates), _BLOCK_SIZE),)
        _begin_step_kernel[grid](
            tokens,
            len(tokens),
            last_tokens,
            page_tables,
            page_updates,
            num_updates,
            BLOCK_SIZE=_BLOCK_SIZE,
        )

    def draw(
        self,
        hidden: Tensor,
        positions: Tensor,
        head: OutputHead,
        draws: Draws,
        last_tokens: Tensor,
        out: Tensor,
    ) -> None:
        weight = shapes.narrow(head.weight, TritonWeight)
        count = len(out)
        shapes.draws(hidden, positions, head, draws, count)
        gathered = gather_draws(hidden, positions, draws, head.size)
        x = self._linear.input_for(gathered.hidden, weight)
        problem = HeadProblem(
            head=head,
            weight=weight,
            dtype=hidden.dtype,
            input_dtype=x.values.dtype,
            chip=self._chip,
            counters=self._counters,
        )
        block_ranks = problem.run(x, gathered, self._tuner.tile(problem, count))
        draw_from_blocks(
            head.logits[:count, : head.size],
            block_ranks,
            gathered.settings,
            out,
            sources=draws.rows,
            kept=KeptTokens(last_tokens, draws.cells),
        )
