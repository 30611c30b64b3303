"""What crosses the executor's border in a step.

Sequences travel as columns of integers, and are named by their request slots. A plain row, which
has no rule and asks for no figure, has no object of its own in any of these.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from dovetail_engine.protocol.images import KeyedRun
from dovetail_engine.protocol.outputs import TokenEvent
from dovetail_engine.protocol.sampling import SampledToken, SamplingMetadata, TokenHistory
from dovetail_engine.protocol.timings import SampleTiming, StageTiming

NO_TOKEN = -1
MAX_DRAFT = 16
"""The most draft tokens that a sequence has in a step."""
MAX_DRAFTING = 64
"""The most sequences that a model drafts for in a step."""


def last_token_of(slot: int) -> int:
    """A placeholder for the last token drawn for this slot, which the host has not read yet."""
    return ~slot


def _column() -> "array[int]":
    return array("i")


class FirstDraw(NamedTuple):
    """Lets a worker tell which rows of a request give tokens before it is asked for them."""

    position: int
    """That of its last known token. This row and each later one gives a token."""
    prompt_length: int
    plain: bool
    """Whether its settings are all that a draw needs, so that it has no rules and no penalties."""


class DraftDraw(NamedTuple):
    """A draft token to draw, which stays on the device."""

    row: int
    cell: int
    settings: tuple[float, ...]
    """A row of `SETTINGS`. The device adds the row's position to its counter."""


@dataclass(frozen=True)
class SchedulerOutput:
    """One forward pass. Sequence `i` computes `counts[i]` tokens from position `starts[i]`."""

    slots: "array[int]" = field(default_factory=_column)
    starts: "array[int]" = field(default_factory=_column)
    counts: "array[int]" = field(default_factory=_column)
    tokens: "array[int]" = field(default_factory=_column)
    """Those tokens, sequence after sequence, each a row. A negative one is a placeholder."""
    inexact: list[int] = field(default_factory=list)
    """Each `i` whose start counts on a draft of the step before being accepted in full.

    The device moves such a sequence back by the tokens that were rejected.
    """
    new_requests: dict[int, SamplingMetadata] = field(default_factory=dict)
    """For each slot that was just taken, its request's settings at output position 0."""
    first_draws: dict[int, FirstDraw] = field(default_factory=dict)
    """For each of those slots, unless its request draws nothing."""
    page_updates: "array[int]" = field(default_factory=_column)
    """New entries of the page tables, as runs of group, slot, index in the sequence, and page."""
    states: "array[int]" = field(default_factory=_column)
    """For each sequence of a recurrent model, a `StateBatch`'s `SETTLED` to `TARGET`."""
    snapshots: "array[int]" = field(default_factory=_column)
    """Pairs of a row, and the state that is to hold all of its sequence's tokens before it."""
    adapters: dict[int, int] = field(default_factory=dict)
    """The adapter slot of each new request that has a LoRA adapter, by its request slot."""
    second_segments: dict[int, int] = field(default_factory=dict)
    """The `second_segment` of each new request that has one, by its request slot."""
    image_runs: dict[int, Sequence[KeyedRun]] = field(default_factory=dict)
    """The runs of each new request that has images, by its request slot."""
    long_rope: list[int] = field(default_factory=list)
    """The request slots of this step's sequences that rotate with longrope's long factors."""
    draft_draws: Sequence[DraftDraw] = ()
    """In a pass of the model that drafts, the tokens that the host does not wait for."""


class PromptLogprobsRequest(NamedTuple):
    """Prompt tokens to score, the first of which follows `row`."""

    row: int
    targets: Sequence[int]
    alternatives: int


class DeviceDraft(NamedTuple):
    """A draft whose tokens only the device has."""

    slot: int
    length: int
    after: int
    """The token that it follows."""


@dataclass(frozen=True)
class SamplingInput:
    """The tokens to draw from a step. Draw `i` is of output position `positions[i]`."""

    rows: "array[int]" = field(default_factory=_column)
    slots: "array[int]" = field(default_factory=_column)
    positions: "array[int]" = field(default_factory=_column)
    metadata: dict[int, SamplingMetadata] = field(default_factory=dict)
    """For each draw that is not plain. The others take the settings in their slots."""
    prompt_logprobs: list[PromptLogprobsRequest] = field(default_factory=list)
    new_counts: dict[int, TokenHistory] = field(default_factory=dict)
    """For a slot's first draw under penalties, the tokens that its counts start from."""
    count_updates: "array[int]" = field(default_factory=_column)
    """Output tokens to add to the counts before the draws, as pairs of slot and token."""
    keep_tokens: bool = False
    """Whether each slot keeps the token drawn for it, for a step that starts before it is read."""
    cells: Sequence[int] = ()
    """Where each draw is kept, if some follow draft tokens. Otherwise these are the `slots`."""
    drafted: Sequence[DeviceDraft] = ()
    """The device compares each of these with its slot's draws, and keeps the last that counts."""
    pooled: list[range] = field(default_factory=list)
    """This step's rows of each text that ends in it and is to be pooled."""


class DraftInput(NamedTuple):
    """One forward pass of the model that drafts, and the rows to draw the host a token from."""

    step: SchedulerOutput
    rows: Sequence[int] = ()
    settings: Sequence[SamplingMetadata] = ()
    """For each of `rows`, those of the position that it guesses."""


class TowerInput(NamedTuple):
    """A turn of the vision tower. The worker keeps a finished tile's features under `key`."""

    key: bytes
    pixels: np.ndarray | None
    """With these it begins a tile, in place of any unfinished one. Otherwise it goes on."""
    adapter: int
    """An adapter slot, or -1."""
    seconds: float
    evicted: Sequence[bytes] = ()
    """The keys of features to drop."""


class TowerOutput(NamedTuple):
    done: bool
    error: str | None = None


class Proposal(NamedTuple):
    """A drafting model's token. It is `NO_TOKEN` if none could be drawn."""

    token: int
    confidence: float
    """The highest probability in its row."""


class VerifiedDraft(NamedTuple):
    """What a `DeviceDraft` held, and how many of its last tokens the device rejected."""

    tokens: list[int]
    rejected: int


class DraftTiming(NamedTuple):
    """A pass of the model that drafts, for which the host did not wait."""

    rows: int
    seconds: float


@dataclass
class ModelOutput:
    """What a forward pass gave, in the order of its `SamplingInput` or its `DraftInput`."""

    tokens: "array[int]" = field(default_factory=_column)
    """A plain draw's token. It is `NO_TOKEN` for any other draw."""
    sampled: dict[int, SampledToken] = field(default_factory=dict)
    """The draws that are not plain, or that failed. A cancelled draw is in neither place."""
    prompt_logprobs: list[list[TokenEvent]] = field(default_factory=list)
    pooled: list[bytes] = field(default_factory=list)
    drafts: Sequence[Proposal] = ()
    verified: Sequence[VerifiedDraft] = ()
    error: str | None = None
    """Why the whole step failed, in a way that later steps can survive."""

    forward_seconds: float = 0.0
    gather_seconds: float = 0.0
    """What the first rank has spent in collectives since the step before, its waits included."""
    sample_timings: dict[str, SampleTiming] = field(default_factory=dict)
    draft_timings: Sequence[DraftTiming] = ()
    stage_timings: Sequence[StageTiming] = ()
