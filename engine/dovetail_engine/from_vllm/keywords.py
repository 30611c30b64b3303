"""The keywords of `LLM` and `AsyncLLM`, which may be Dovetail's or vLLM's."""

import dataclasses
import logging
import os
from collections.abc import Mapping
from typing import Any

from dovetail_engine.from_vllm.given import Given
from dovetail_engine.from_vllm.table import FLAGS
from dovetail_engine.from_vllm.translation import notice, refusal, translate
from dovetail_engine.protocol.options import EngineOptions, OptionsError

log = logging.getLogger(__name__)

_OPTIONS = [field.name for field in dataclasses.fields(EngineOptions)]
_INVARIANCE_VARIABLE = "VLLM_BATCH_INVARIANT"


def options_from_keywords(keywords: Mapping[str, Any], model: str | None = None) -> EngineOptions:
    """Read the engine's settings, and log one notice of those that are vLLM's.

    One error lists every problem. It is a TypeError if a keyword is unknown, else a ValueError.
    """
    non_default = {name: value for name, value in keywords.items() if not _is_default(name, value)}
    names_the_model = non_default.pop("served_model_name", None)
    invariance = os.environ.get(_INVARIANCE_VARIABLE)
    variables = [Given(_INVARIANCE_VARIABLE, invariance)] if invariance else []
    arguments = [Given(name, value) for name, value in non_default.items()]

    translation = translate([variables, arguments], _OPTIONS, model)
    if names_the_model:
        translation.not_needed["only a server has names to answer to."] = ["served_model_name"]
    problems = translation.problems
    try:
        options = EngineOptions(**translation.settings)
    except OptionsError as error:
        problems += error.problems
    if problems:
        raise (TypeError if translation.has_unknown_names else ValueError)(refusal(problems))
    if translation.notes:
        log.warning("%s", notice(translation.notes))
    return options


def _is_default(name: str, value: object) -> bool:
    """Programs for vLLM pass None for what they leave to it."""
    return value is None and (name in _OPTIONS or name in FLAGS)
