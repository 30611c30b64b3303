"""Requests in, token events out. Usable alone, without Ray."""

from typing import TYPE_CHECKING, Any

from dovetail_engine.protocol.errors import ModelError, RequestError
from dovetail_engine.protocol.params import SamplingParams
from dovetail_engine.protocol.results import CompletionOutput, Logprob, RequestOutput, ToolCall

if TYPE_CHECKING:
    from dovetail_engine.llm import LLM

__all__ = [
    "LLM",
    "CompletionOutput",
    "Logprob",
    "ModelError",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "ToolCall",
]


def __getattr__(name: str) -> Any:
    # Loaded on demand, so that a process that only handles requests need not import the kernels.
    if name == "LLM":
        from dovetail_engine.llm import LLM

        return LLM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
