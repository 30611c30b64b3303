"""Models that give a vector or a score for a text, in place of more text."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from dovetail_engine.protocol.errors import RequestError

Task = Literal["generate", "embed", "score"]
PoolingMode = Literal["cls", "mean", "lasttoken"]

WRONG_TASK = "wrong_task"
"""The code of a `RequestError` for a model that is for something else."""

_PURPOSES = {"generate": "generating text", "embed": "embeddings", "score": "reranking"}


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
    """This goes before every text."""

    def vector(self, pooled: bytes, dimensions: int | None = None) -> np.ndarray:
        """A vector that is cut to fewer dimensions is normalised, whatever the model says."""
        values = np.frombuffer(pooled, np.float32)[:dimensions]
        if self.normalise or dimensions:
            wide = values.astype(np.float64)
            return (wide / max(math.sqrt(np.square(wide).sum()), 1e-12)).astype(np.float32)
        return values

    def score(self, pooled: bytes) -> float:
        logit = float(np.frombuffer(pooled, np.float32)[0])
        return 1 / (1 + math.exp(min(-logit, 700))) if self.sigmoid else logit


def check_task(model: str, pooling: Pooling | None, wanted: Task, uses: dict[Task, str]) -> None:
    """`uses` names the route or the method for each task."""
    if (task := pooling.task if pooling else "generate") != wanted:
        purpose = f"is for {_PURPOSES[task]}, not for {_PURPOSES[wanted]}"
        raise RequestError(f"The model {model} {purpose}. Use {uses[task]}.", "model", WRONG_TASK)


def check_dimensions(dimensions: int | None, width: int) -> None:
    if dimensions is not None and not (isinstance(dimensions, int) and 0 < dimensions <= width):
        problem = f"must be from 1 to {width} for this model, not {dimensions!r:.40}."
        raise RequestError.for_field("dimensions", problem)
