"""The keywords of `LLM` and `AsyncLLM`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from dovetail_engine.protocol.options import EngineOptions

_OPTIONS = [field.name for field in dataclasses.fields(EngineOptions)]


def options_from_keywords(keywords: Mapping[str, Any]) -> EngineOptions:
    """Read the engine's settings. An unknown keyword is a TypeError."""
    if unknown := [name for name in keywords if name not in _OPTIONS]:
        raise TypeError(f"Unknown setting {', '.join(unknown)}.")
    return EngineOptions(**keywords)
