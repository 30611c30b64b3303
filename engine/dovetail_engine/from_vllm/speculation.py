"""vLLM's `speculative_config`, and the flags that stand for its keys."""

import re
from collections.abc import Mapping
from typing import Any

from dovetail_engine.from_vllm.values import as_object
from dovetail_engine.from_vllm.verdicts import ALREADY_SO, Mapped, Refused, Verdict

_MATCHING_METHODS = ("ngram", "[ngram]", "ngram_gpu", "suffix")
_DRAFT_HEAD = re.compile("eagle|medusa|dflash|speculator|-assistant$", re.IGNORECASE)
"""A model with such a name is a head on the target's hidden states, and cannot run alone."""

_NO_SUCH_DRAFTER = Refused(
    "`speculation` drafts from text matches (ngram), with the model's own head (mtp), or with a "
    "whole small model (`draft_model`). It changes no answer, so this can be left out."
)


def _drafter(method: str | None, model: str | None) -> Verdict:
    if (method or model) in _MATCHING_METHODS:
        return Mapped({"speculation": "ngram"})
    if method and method.endswith("mtp") and not model:
        return Mapped({"speculation": "mtp"})
    if method not in (None, "draft_model") or _DRAFT_HEAD.search(model or ""):
        return _NO_SUCH_DRAFTER
    if not model:
        raise ValueError("it needs a method, or a model to draft with")
    return Mapped({"speculation": "draft", "draft_model": model})


def speculative_config(value: Any, all_values: Mapping[str, Any]) -> Verdict:
    """The keys that are not read tune the drafts, and no draft changes an answer."""
    config = as_object(value)
    if not config:
        return ALREADY_SO
    if config.get("revision"):
        return Refused("`draft_model` loads its default revision. Name a folder in its place.")
    method = config.get("method") or all_values.get("spec_method")
    model = (
        config.get("model") or all_values.get("spec_model") or all_values.get("speculative_model")
    )
    if model == all_values.get("model") and str(method).endswith("mtp"):
        model = None
    return _drafter(method and str(method), model and str(model))


def spec_method(value: Any, all_values: Mapping[str, Any]) -> Verdict:
    return speculative_config({"method": value}, all_values)


def spec_model(value: Any, all_values: Mapping[str, Any]) -> Verdict:
    return speculative_config({"model": value}, all_values)
