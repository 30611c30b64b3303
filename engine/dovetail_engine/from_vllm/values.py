"""Values as vLLM takes them: as text from a command line, or typed from YAML or Python."""

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any

_SWITCH_WORDS = {
    **dict.fromkeys(("true", "1", "yes", "on"), True),
    **dict.fromkeys(("false", "0", "no", "off"), False),
}
_COUNT = re.compile(r"(\d+(?:\.\d+)?)([kmgt])|(\d+)([KMGT])")


def is_unset(value: object) -> bool:
    return value is None or (isinstance(value, str) and value in ("", "None"))


def as_switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in _SWITCH_WORDS:
        raise ValueError("it takes true or false")
    return _SWITCH_WORDS[word]


def with_suffix_applied(value: Any) -> Any:
    """8k is 8,000 and 8K is 8,192. Any other value is returned as it is."""
    match = _COUNT.fullmatch(value.strip()) if isinstance(value, str) else None
    if match is None:
        return value
    if match[1]:
        return round(float(match[1]) * 1000 ** ("kmgt".index(match[2]) + 1))
    return int(match[3]) * 1024 ** ("KMGT".index(match[4]) + 1)


def as_integer(value: object) -> int:
    try:
        return int(str(with_suffix_applied(value)))
    except ValueError:
        raise ValueError("it takes a whole number") from None


def json_or_text(value: Any) -> Any:
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return json.loads(value)
    return value


def as_object(value: Any) -> dict[str, Any]:
    parsed = json_or_text(value)
    if not isinstance(parsed, Mapping):
        raise ValueError('it takes a JSON object, such as {"name": "value"}')
    return dict(parsed)


def as_list(value: Any) -> list[Any]:
    """A list, a JSON list, or one item."""
    parsed = json_or_text(value)
    return list(parsed) if isinstance(parsed, list | tuple) else [value]
