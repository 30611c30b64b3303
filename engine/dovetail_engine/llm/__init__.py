"""The Python API: a model in this process, shaped like vLLM's `LLM`."""

from dovetail_engine.llm.asynchronous import AsyncLLM
from dovetail_engine.llm.blocking import LLM

__all__ = ["LLM", "AsyncLLM"]
