"""Models that give a vector or a score for a text, in place of more text."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from dovetail_engine.protocol.errors import RequestError

Task = Literal["generate", "embed", "score"]
PoolingMode = Literal["cls", "mean", "lasttoken"]
Side = Literal["left", "right"]
MessageFormat = Literal["auto", "flat", "structured"]

WRONG_TASK = "wrong_task"
"""The code of a `RequestError` for a model that is for something else."""

_PURPOSES = {"generate": "generating text", "embed": "embeddings", "score": "reranking"}


@dataclass(frozen=True, kw_only=True)
class MessageTemplate:
    """How a model whose inputs go through a chat template writes them."""

    source: str = ""
    format: MessageFormat = "auto"
    """Whether a message's content is a string (flat) or a list of parts (structured)."""
    variables: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Pooling:
    """What a model's own files say about its input and its result."""

    task: Task
    mode: PoolingMode
    normalise: bool = False
    sigmoid: bool = False
    window: int | None = None
    """The longest text that it was trained for, which may be less than its positions."""
    lowercase: bool = False
    prompt: str = ""
    """This goes before every text, unless a request names another."""
    prompts: Mapping[str, str] = field(default_factory=dict)
    """The prompts that a request can name."""
    include_prompt: bool = True
    """Whether the prompt's tokens are pooled with the text's."""
    truncate_dim: int | None = None
    truncation_side: Side = "right"
    token_types: bool = True
    """Whether a pair's second text gets the token type that the tokenizer gives it."""
    template: MessageTemplate | None = None
    label_tokens: tuple[int, ...] = ()
    """A decoder's score is its logit for the first of these, less that for any second."""

    def vector(self, pooled: bytes, dimensions: int | None = None) -> np.ndarray:
        """A vector that a request cuts to fewer dimensions is normalised, whatever the model says.

        The model's own `truncate_dim` comes after its normalising, as in sentence-transformers.
        """
        values = np.frombuffer(pooled, np.float32)
        if dimensions:
            return _unit(values[:dimensions]).astype(np.float32)
        if self.normalise:
            values = _unit(values).astype(np.float32)
        return values[: self.truncate_dim]

    def score(self, pooled: bytes) -> float:
        logits = np.frombuffer(pooled, np.float32).tolist()
        logit: float = logits[0] - sum(logits[1:])
        return 1 / (1 + math.exp(min(-logit, 700))) if self.sigmoid else logit

    def cosine(self, first: bytes, second: bytes) -> float:
        return math.fsum(_unit(self.vector(first)) * _unit(self.vector(second)))


def _unit(values: np.ndarray) -> np.ndarray:
    wide = values.astype(np.float64)
    return wide / max(math.sqrt(np.square(wide).sum()), 1e-12)


@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    """What a request says about its texts. Each field has the name that it has in the routes."""

    dimensions: int | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Side | None = None
    input_type: str | None = None
    prompt_name: str | None = None
    instruction: str | None = None
    max_tokens_per_query: int | None = None
    max_tokens_per_doc: int | None = None
    """For this and `max_tokens_per_query`, 0 also means no limit, as in vLLM."""

    def __post_init__(self) -> None:
        if self.truncation_side not in (None, *get_args(Side)):
            raise RequestError.for_field("truncation_side", "must be left or right.")
        for name in ("input_type", "prompt_name", "instruction"):
            if not isinstance(getattr(self, name), str | None):
                raise RequestError.for_field(name, "must be a string.")
        for name in ("max_tokens_per_query", "max_tokens_per_doc"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and value >= 0):
                raise RequestError.for_field(name, "must be a count of tokens, or 0 for no limit.")


class PooledInput(NamedTuple):
    """A text or a pair, as the model reads it. The last two fields are those of `Request`."""

    ids: list[int]
    second_segment: int = 0
    unpooled: int = 0


def check_task(model: str, task: Task, wanted: Task, uses: Mapping[Task, str]) -> None:
    """`uses` names the route or the method for each task."""
    if task != wanted:
        purpose = f"is for {_PURPOSES[task]}, not for {_PURPOSES[wanted]}"
        raise RequestError(f"The model {model} {purpose}. Use {uses[task]}.", "model", WRONG_TASK)


def check_dimensions(dimensions: int | None, width: int) -> None:
    if dimensions is not None and not (isinstance(dimensions, int) and 0 < dimensions <= width):
        problem = f"must be from 1 to {width} for this model, not {dimensions!r:.40}."
        raise RequestError.for_field("dimensions", problem)
