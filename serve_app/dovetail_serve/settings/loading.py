"""Reads the settings from their sources, and explains a mistake in one line."""

import contextlib
import difflib
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from dovetail_serve.settings import vllm_flags
from dovetail_serve.settings.schema import Settings

PREFIX = "DOVETAIL_"
_OTHER_VARIABLES = re.compile(r"KERNELS|CPU_LANES|TEST_\w+|(\w+_)?(SERVICE_\w+|PORT_\d+_\w+)")

# These are read as they were typed. YAML would turn 0123 into 83, and 1.10 into 1.1.
_TEXT_SETTINGS = {"model", "served_model_name", "revision", "api_key", "trace_file", "lora_dir"}


class SettingsError(ValueError):
    """A setting is unknown or has a bad value. The message is one line."""


def unknown_name(
    name: str, spell: Callable[[str], str] = str, also_known: Iterable[str] = ()
) -> SettingsError:
    """`spell` writes a setting's name as the user would here: as a flag, say, or a variable."""
    plain = name.removeprefix(PREFIX).lstrip("-").lower().replace("-", "_")
    if advice := vllm_flags.ADVICE.get(plain.removeprefix("no_").partition(".")[0]):
        advice = re.sub(r"`(\w+)`", lambda setting: spell(setting[1]), advice)
        return SettingsError(f"{name} is a setting of vLLM's. {advice}")
    known = map(spell, [*Settings.model_fields, *also_known])
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0)[0]
    return SettingsError(f"Unknown setting {name}. Did you mean {nearest}?")


def _by_field(given: Mapping[Any, Any]) -> dict[str, Any]:
    values = {str(name).replace("-", "_"): value for name, value in given.items()}
    for name in values.keys() - Settings.model_fields.keys():
        raise unknown_name(name)
    return {name: value for name, value in values.items() if value is not None}


def _variable(name: str) -> str:
    return PREFIX + name.upper()


def _from_environment() -> dict[str, str]:
    known = {_variable(name): name for name in Settings.model_fields}
    values = {}
    for variable, value in os.environ.items():
        # Kubernetes sets variables under this prefix for any Service that is named after us.
        foreign = value.startswith("tcp://") or _OTHER_VARIABLES.fullmatch(variable[len(PREFIX) :])
        if variable.startswith(PREFIX) and value and not foreign:
            if variable not in known:
                raise unknown_name(variable, _variable)
            values[known[variable]] = value
    return values


def _explain_syntax(error: Exception) -> str:
    """Name the line, but do not quote it, because it may hold the API key."""
    if not isinstance(error, yaml.MarkedYAMLError) or not error.problem_mark:
        return " ".join(str(error).split())
    for number, line in enumerate((error.problem_mark.buffer or "").splitlines(), start=1):
        if line.startswith("```"):
            return f"line {number} is a Markdown code fence. Delete it."
        if re.match(r"[ \w-]*:?\N{NO-BREAK SPACE}", line):
            return f"line {number} has a no-break space. Type a plain space there."
    return f"line {error.problem_mark.line + 1}: {error.problem}."


def _from_file(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        content, as_typed = yaml.safe_load(data), yaml.load(data, yaml.BaseLoader)
    except (OSError, yaml.YAMLError) as error:
        raise SettingsError(f"Cannot read {path}: {_explain_syntax(error)}") from None
    if not isinstance(content, dict | None):
        raise SettingsError(f"{path} must hold `name: value` lines.")
    return _by_field(_with_text_as_typed(content or {}, as_typed))


def _with_text_as_typed(content: Any, as_typed: Any) -> Any:
    """`as_typed` is the same YAML, read with no types."""
    if isinstance(content, list):
        return [*map(_with_text_as_typed, content, as_typed)]
    if not isinstance(content, dict):
        return content
    values = dict(content)
    for key, text in (as_typed or {}).items():
        if values.get(key) is not None and key.replace("-", "_") in _TEXT_SETTINGS:
            values[key] = text
        elif key == "models" and key in values:
            values[key] = _with_text_as_typed(values[key], text)
    return values


def _entries(given: Any) -> list[dict[str, Any]]:
    """The entries of `models`. A flag or a variable holds them as YAML, and a name is an entry."""
    if isinstance(given, str):
        try:
            given = _with_text_as_typed(yaml.safe_load(given), yaml.load(given, yaml.BaseLoader))
        except yaml.YAMLError as error:
            raise SettingsError(f"Cannot read models: {_explain_syntax(error)}") from None
    if not (isinstance(given, list | tuple) and all(isinstance(e, str | Mapping) for e in given)):
        raise SettingsError("models must be a list, such as [{model: A}, {model: B, threads: 1}].")
    return [_by_field({"model": entry} if isinstance(entry, str) else entry) for entry in given]


def load_settings(given: Mapping[str, Any], file: Path | None = None) -> Settings:
    """Read the settings. What is given outranks `DOVETAIL_*` variables, which outrank the file."""
    values = (_from_file(file) if file else {}) | _from_environment() | _by_field(given)
    if entries := _entries(values.pop("models", [])):
        values["models"] = entries
    elif "model" not in values:
        where = f", and {file} has none" if file else ""
        raise SettingsError(f"No model is given{where}. Name a hub id or a folder.")
    with _explaining():
        settings = Settings.model_validate(values)
    for index, entry in enumerate(settings.models):
        if "model" not in entry:
            raise SettingsError(f"models[{index}] has no model. Name a hub id or a folder.")
        with _explaining(f"In models[{index}]: "):
            settings.of_entry(entry)
    names = Counter(name for each in settings.each_model() for name in each.request_names)
    for name in (name for name, count in names.items() if count > 1):
        raise SettingsError(f"Two models or adapters are named {name}. See served_model_name.")
    return settings


@contextlib.contextmanager
def _explaining(where: str = "") -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        problem = str(first["ctx"]["error"]) if first["type"] == "value_error" else first["msg"]
        if first["loc"]:
            shown = "" if first["loc"][0] == "api_key" else f"{first['input']!r:.60} "
            problem = f"Bad value {shown}for {first['loc'][0]}: {problem}."
        raise SettingsError(where + problem) from None
