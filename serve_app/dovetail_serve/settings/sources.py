"""What each source of settings gives: arguments, variables, a file, or an entry of `models`."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from dovetail_engine.from_vllm.given import Given, as_flag, with_underscores
from dovetail_engine.from_vllm.table import FLAGS, VARIABLE_PREFIX
from dovetail_serve.settings.errors import SettingsError
from dovetail_serve.settings.schema import Settings

PREFIX = "DOVETAIL_"
_KEY_VARIABLES = ("DOVETAIL_API_KEY", "VLLM_API_KEY")
_OTHER_VARIABLES = re.compile(r"KERNELS|CPU_LANES|TEST_\w+|(\w+_)?(SERVICE_\w+|PORT_\d+_\w+)")

# These are read as they were typed. YAML would turn 0123 into 83, and 1.10 into 1.1.
_TEXT_SETTINGS = {
    *("model", "served_model_name", "revision", "api_key", "trace_file", "lora_dir"),
    *("draft_model", "lora_modules", "tuning_dir", "tokenizer", "tokenizer_revision"),
    "weight_update_dir",
}


class FlagName(str):
    """The name of a setting that was given as a flag, which is how messages then spell it."""


def from_mapping(values: Mapping[Any, Any]) -> list[Given]:
    """None leaves a setting to the other sources. A key of None is an empty key, and stays."""
    source = []
    for key, value in values.items():
        name = with_underscores(str(key))
        spell = as_flag if isinstance(key, FlagName) else str
        if value is not None or not (name in Settings.model_fields or name in FLAGS):
            source.append(Given(name, value, spell))
        elif name == "api_key":
            source.append(Given(name, "", spell))
    return source


def _as_variable(name: str) -> str:
    return PREFIX + name.upper()


def _variables(prefix: str) -> dict[str, str]:
    """An empty variable counts as unset, unless it was meant to hold the key."""
    found = {}
    for variable, value in os.environ.items():
        # Kubernetes sets variables under this prefix for any Service that is named after us.
        foreign = value.startswith("tcp://") or _OTHER_VARIABLES.fullmatch(variable[len(prefix) :])
        if variable.startswith(prefix) and (variable in _KEY_VARIABLES or (value and not foreign)):
            found[variable] = value
    return found


def from_variables() -> list[Given]:
    return [
        Given(variable.removeprefix(PREFIX).lower(), value, _as_variable)
        for variable, value in _variables(PREFIX).items()
    ]


def from_vllm_variables() -> list[Given]:
    return [Given(name, value) for name, value in _variables(VARIABLE_PREFIX).items()]


def from_file(path: Path) -> list[Given]:
    try:
        content = _read_yaml(path.read_bytes())
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise SettingsError(f"Cannot read {path}: {_explain_syntax(error)}") from None
    if not isinstance(content, dict | None):
        raise SettingsError(f"{path} must hold `name: value` lines.")
    return from_mapping(content or {})


def from_entries(models: Any) -> list[list[Given]]:
    """A flag or a variable holds the entries of `models` as YAML. A name alone is an entry."""
    if isinstance(models, str):
        try:
            models = _read_yaml(models)
        except (ValueError, yaml.YAMLError) as error:
            raise SettingsError(f"Cannot read models: {_explain_syntax(error)}") from None
    is_list = isinstance(models, list | tuple)
    if not (is_list and all(isinstance(entry, str | Mapping) for entry in models)):
        raise SettingsError("models must be a list, such as [{model: A}, {model: B, threads: 1}].")
    return [from_mapping({"model": entry} if isinstance(entry, str) else entry) for entry in models]


def _read_yaml(data: bytes | str) -> Any:
    return _with_text_as_typed(yaml.safe_load(data), yaml.load(data, yaml.BaseLoader))


def _with_text_as_typed(content: Any, as_typed: Any) -> Any:
    """`as_typed` is the same YAML, read with no types."""
    if isinstance(content, list):
        return [*map(_with_text_as_typed, content, as_typed)]
    if not isinstance(content, dict):
        return content
    values = dict(content)
    for key, text in (as_typed or {}).items():
        name = with_underscores(key)
        if values.get(key) is not None and name in _TEXT_SETTINGS:
            values[key] = text
        elif name == "api_key" and text:
            del values[key]  # A null that is written out asks for no key. A blank is a mistake.
        elif key == "models" and key in values:
            values[key] = _with_text_as_typed(values[key], text)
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
