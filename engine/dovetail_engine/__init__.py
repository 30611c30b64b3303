"""Requests in, token events out. Usable alone, without Ray."""

from typing import TYPE_CHECKING, Any

from dovetail_engine.protocol.errors import ModelError, RequestError
from dovetail_engine.protocol.params import SamplingParams
from dovetail_engine.protocol.results import (
    CompletionOutput,
    Delta,
    Logprob,
    PoolingRequestOutput,
    RequestOutput,
    ToolCall,
)

if TYPE_CHECKING:
    from dovetail_engine.llm import LLM, AsyncLLM

__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "Delta",
    "Logprob",
    "ModelError",
    "PoolingRequestOutput",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "ToolCall",
]


def __getattr__(name: str) -> Any:
    # Loaded on demand, so that a process that only handles requests need not import the kernels.
    if name in ("LLM", "AsyncLLM"):
        from dovetail_engine import llm

        return getattr(llm, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
