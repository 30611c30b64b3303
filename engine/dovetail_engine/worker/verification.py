"""Counts a draft's accepted tokens on the device, so that the next step need not wait for them."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from dovetail_engine.protocol.cells import DRAFT, DRAWN, PREVIOUS, REJECTED, ROWS
from dovetail_engine.protocol.step import DeviceDraft, VerifiedDraft
from dovetail_kernels.interface.runtime import Runtime


def verify(
    runtime: Runtime, cells: Tensor, drafted: Sequence[DeviceDraft]
) -> Callable[[], list[VerifiedDraft]]:
    """Queue this behind a step's draws. The function returned waits for it, and for no later work.

    It leaves each slot's last two tokens in their cells, with the count of those rejected.
    """
    table = cells.view(ROWS, -1)
    host_slots, host_lengths, host_after = np.array(drafted, np.int64).T.copy()
    longest = int(host_lengths.max())
    slots, lengths, after, in_draft, results = runtime.upload(
        [
            host_slots,
            host_lengths,
            host_after.astype(np.int32),
            np.arange(longest)[:, None] < host_lengths,
            np.add.outer(np.array([DRAWN, PREVIOUS, REJECTED]) * table.shape[1], host_slots),
        ]
    )
    # Each of these has a column for a draft. The step drew `drawn[i]` after reading `given[i]`.
    drawn = table[DRAWN : DRAWN + longest + 1].index_select(1, slots)
    drafts = table[DRAFT : DRAFT + longest].index_select(1, slots)
    given = torch.cat([after[None], drafts])
    hits = (drawn[:-1] == drafts) & in_draft
    accepted = hits.cumprod(0).sum(0, keepdim=True)
    rejected = (lengths - accepted).int()
    kept = torch.cat([drawn.gather(0, accepted), given.gather(0, accepted), rejected])
    cells.index_copy_(0, results.flatten(), kept.flatten())
    download = runtime.start_download([drafts, rejected])

    def finish() -> list[VerifiedDraft]:
        tokens, (counts,) = download()
        return [
            VerifiedDraft(column[: draft.length], count)
            for draft, column, count in zip(
                drafted, tokens.T.tolist(), counts.tolist(), strict=True
            )
        ]

    return finish
