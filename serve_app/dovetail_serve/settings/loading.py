"""Reads the settings from their sources, and reports all their mistakes in one message."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from dovetail_engine.from_vllm.given import Given
from dovetail_engine.from_vllm.translation import notice, refusal, translate
from dovetail_engine.protocol.options import OptionsError
from dovetail_serve.settings import sources
from dovetail_serve.settings.errors import SettingsError
from dovetail_serve.settings.schema import Settings

log = logging.getLogger(__name__)


def load_settings(arguments: Mapping[str, Any], file: Path | None = None) -> Settings:
    """Read the settings, and log one notice of those that are vLLM's.

    What is given outranks `DOVETAIL_*` variables, then comes the file, and `VLLM_*` come last.
    """
    ranked = [
        sources.from_vllm_variables(),
        sources.from_file(file) if file else [],
        sources.from_variables(),
        sources.from_mapping(arguments),
    ]
    shared = translate(ranked, Settings.model_fields)
    entries = [
        translate([entry], Settings.model_fields)
        for entry in sources.from_entries(shared.settings.pop("models", []))
    ]
    values = shared.settings
    if entries:
        values["models"] = [entry.settings for entry in entries]
    problems = list(shared.problems)
    notes = list(shared.notes)

    if not entries and "model" not in values and not shared.has_unknown_names:
        where = f", and {file} has none" if file else ""
        problems.append(f"No model is given{where}. Name a hub id or a folder.")
    settings = _validated(Settings.model_validate, values, shared.origins, problems)
    for index, entry in enumerate(entries):
        if "model" not in entry.settings:
            problems.append(f"models[{index}] has no model. Name a hub id or a folder.")
        if settings:
            _validated(settings.of_entry, entry.settings, entry.origins, entry.problems)
        problems += [f"In models[{index}]: {problem}" for problem in entry.problems]
        notes += [f"In models[{index}]: {note}" for note in entry.notes]
    if problems or settings is None:
        raise SettingsError(refusal(problems))

    names = Counter(name for each in settings.each_model() for name in each.request_names)
    for name in (name for name, count in names.items() if count > 1):
        raise SettingsError(f"Two models or adapters are named {name}. See served_model_name.")
    if notes:
        log.warning("%s", notice(notes))
    return settings


def _validated(
    validate: Callable[[dict[str, Any]], Settings],
    values: dict[str, Any],
    origins: Mapping[str, Given],
    problems: list[str],
) -> Settings | None:
    """If the values are bad, add each reason to `problems` and return None."""
    try:
        return validate(values)
    except ValidationError as error:
        for details in error.errors():
            problems += _explain(details, origins)
        return None


def _explain(details: ErrorDetails, origins: Mapping[str, Given]) -> list[str]:
    cause = details["ctx"]["error"] if details["type"] == "value_error" else details["msg"]
    if not details["loc"]:
        return list(cause.problems) if isinstance(cause, OptionsError) else [str(cause)]
    name = str(details["loc"][0])
    shown = "" if name == "api_key" else f"{details['input']!r:.60} "
    problem = f"Bad value {shown}for {name}: {str(cause).removesuffix('.')}."
    if name in str(cause):
        problem = str(cause)
    # A variable is easily forgotten, and a name of vLLM's is not the one in the message.
    origin = origins.get(name)
    if origin and (origin.name != name or origin.spelled.isupper()):
        problem += f" It comes from {origin.spelled}."
    return [problem]
