"""The decode tail's operations, by full sorts in float64."""

import torch
from torch import Tensor

from dovetail_kernels.draw import (
    FLOAT_MAX,
    GOLDEN,
    GREEDY_BELOW,
    MAX_CANDIDATES,
    MIX32,
    MIX64,
    is_greedy,
)
from dovetail_kernels.interface.sampling import (
    Candidates,
    Changes,
    DrawSettings,
    Masks,
    PenaltyCounts,
    Summary,
)


def _mix64(x: int) -> int:
    a, first, b, second, c = MIX64
    x %= 2**64
    x = (x ^ x >> a) * first % 2**64
    x = (x ^ x >> b) * second % 2**64
    return x ^ x >> c


def _mix32(x: Tensor) -> Tensor:
    a, first, b, second, c = MIX32
    x = x & 0xFFFFFFFF
    x = (x ^ x >> a) * first & 0xFFFFFFFF
    x = (x ^ x >> b) * second & 0xFFFFFFFF
    return x ^ x >> c


def noise(seed: int, counter: int, ids: Tensor) -> Tensor:
    """The Gumbel noise of some int64 token ids."""
    key = _mix64(_mix64(seed + GOLDEN) + counter * GOLDEN)
    bits = _mix32(_mix32(ids ^ key % 2**32) + (key >> 32))
    return -torch.log(-torch.log1p(-(bits.double() + 0.5) / 2**32))


def clean(logits: Tensor) -> Tensor:
    """Float64 logits, with NaN as -inf and +inf as the largest fp32."""
    return logits.double().nan_to_num(-torch.inf, FLOAT_MAX, -torch.inf)


def kept(row: Tensor, temperature: float, top_k: int, top_p: float, min_p: float) -> Tensor:
    """The ids that may be drawn from one row, best first."""
    values, ids = clean(row).sort(descending=True, stable=True)
    ids = ids[values > -torch.inf]
    if temperature < GREEDY_BELOW or top_p <= 0 or len(ids) == 0:
        return ids[:1]
    if top_k > 0:
        ids = ids[:top_k]
    mass = ((values[: len(ids)] - values[0]) / temperature).exp()
    ids = ids[mass >= min_p]
    mass = mass[mass >= min_p]
    return ids if top_p >= 1 else ids[mass.cumsum(0) - mass <= top_p * mass.sum()]


def top_p_from_probs(row: Tensor, top_p: float, seed: int) -> int:
    weights, ids = clean(row).sort(descending=True, stable=True)
    ids = ids[weights > 0]
    weights = weights[weights > 0]
    if top_p <= 0 or len(ids) == 0:
        return int(ids[0]) if len(ids) else -1
    count = int((weights.cumsum(0) - weights <= top_p * weights.sum()).sum()) if top_p < 1 else None
    return int(ids[(weights[:count].log() + noise(seed, 0, ids[:count])).argmax()])


def top_k(logits: Tensor, k: int) -> Candidates:
    padded = torch.nn.functional.pad(clean(logits), (0, k), value=-torch.inf)
    values, ids = padded.sort(descending=True, stable=True)
    return Candidates(values[:, :k], ids.masked_fill(values == -torch.inf, -1)[:, :k])


def summarise(logits: Tensor) -> Summary:
    values = clean(logits)
    entropy = torch.special.entr(values.softmax(-1)).sum(-1).nan_to_num(0.0)
    return Summary(values.amax(-1), values.logsumexp(-1), entropy)


def edit(logits: Tensor, masks: Masks, changes: Changes) -> Tensor:
    tokens = torch.arange(logits.shape[1])
    allowed = masks.bits[masks.of_row][:, tokens // 32] >> tokens % 32 & 1 == 1
    edited = logits.masked_fill(~allowed & (masks.of_row >= 0)[:, None], -torch.inf)
    old = edited[changes.rows, changes.ids]
    penalised = torch.where(old > 0, old / changes.penalties, old * changes.penalties)
    return edited.index_put((changes.rows, changes.ids), penalised + changes.shifts)


def penalise(logits: Tensor, penalties: PenaltyCounts) -> Tensor:
    repetition = penalties.repetition[:, None]
    frequency = penalties.frequency[:, None]
    presence = penalties.presence[:, None]
    counts = penalties.counts[penalties.slots] * (penalties.slots[:, None] >= 0)
    shifts = -frequency * counts.floor().double() - presence * (counts >= 1)
    penalised = torch.where(logits > 0, logits / repetition, logits * repetition) + shifts.float()
    return penalised.where(counts > 0, logits)


def sample(logits: Tensor, settings: DrawSettings) -> Tensor:
    tokens = torch.full((len(logits),), -1)
    for r, row in enumerate(logits):
        temperature = float(settings.temperature[r])
        top_p = float(settings.top_p[r])
        min_p = float(settings.min_p[r])
        ids = kept(row, temperature, int(settings.top_k[r]), top_p, min_p)
        if len(ids):
            values = clean(row)[ids]
            scores = (values - values[0]) / max(temperature, GREEDY_BELOW)
            scores += noise(int(settings.seed[r]), int(settings.counter[r]), ids)
            tokens[r] = ids[scores.argmax()]
    return tokens


def truncate(logits: Tensor, settings: DrawSettings) -> Tensor:
    weights = torch.full(logits.shape, -torch.inf, dtype=torch.float64)
    for r, row in enumerate(zip(*(column.tolist() for column in settings), strict=True)):
        temperature, top_p, min_p, k, *_ = row
        ids = kept(logits[r], temperature, k, top_p, min_p)
        values = clean(logits[r])[ids]
        weights[r, ids] = (values - values[:1]) / max(temperature, GREEDY_BELOW)
    return weights


def contenders(low: Tensor, high: Tensor, settings: DrawSettings) -> Tensor:
    """Whether each token could decide its row's draw, if the logits lie between these bounds."""
    low = clean(low)
    high = clean(high)
    found = high > -torch.inf
    ids = torch.arange(low.shape[1])
    for r, row in enumerate(zip(*(column.tolist() for column in settings), strict=True)):
        temperature, top_p, min_p, k, seed, counter = row
        k = 1 if is_greedy(temperature, top_p, k) else k
        if 0 < k <= MAX_CANDIDATES:
            found[r] &= high[r] >= low[r].topk(k).values[-1]
        elif min_p > 0:
            found[r] &= ((high[r] - low[r].max()) / temperature).exp() >= min_p
        elif k <= 0 and top_p >= 1:
            luck = noise(seed, counter, ids) * temperature
            found[r] &= (high[r] >= low[r].max()) | (high[r] + luck >= (low[r] + luck).max())
    return found
