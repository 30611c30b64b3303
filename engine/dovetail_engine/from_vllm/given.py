"""A setting as one source gave it, and the ways in which sources spell a name."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dovetail_engine.from_vllm.table import VARIABLE_PREFIX
from dovetail_engine.from_vllm.values import json_or_text

Spelling = Callable[[str], str]
"""It writes a setting's name as the user would in one source: as a flag, say, or a variable."""

_SECRETS = ("api_key", "hf_token")
_LONGEST_SHOWN = 60


def as_flag(name: str) -> str:
    head, dot, keys = name.partition(".")
    return "--" + head.replace("_", "-") + dot + keys


def with_underscores(name: str) -> str:
    """The keys after a dot belong to a JSON object, and stay as they are."""
    head, dot, keys = name.partition(".")
    return head.replace("-", "_") + dot + keys


@dataclass(frozen=True)
class Given:
    name: str
    value: Any
    spell: Spelling = str

    @property
    def spelled(self) -> str:
        return self.name if self.name.startswith(VARIABLE_PREFIX) else self.spell(self.name)

    def __str__(self) -> str:
        """The setting as a user would write it. A value that may be secret is left out."""
        is_flag = self.spelled.startswith("-")
        if isinstance(self.value, bool) and is_flag:
            return self.spell(self.name if self.value else f"no_{self.name}")
        if self.name in _SECRETS or self.name.startswith(VARIABLE_PREFIX):
            return self.spelled
        text = self.value if isinstance(self.value, str) else json.dumps(self.value, default=str)
        # An object or a URL can hold credentials.
        if len(text) > _LONGEST_SHOWN or re.search(r"[{@\n]", text):
            return self.spelled
        return f"{self.spelled}{' ' if is_flag else '='}{text}"

    def with_settings_spelled(self, text: str) -> str:
        """Spell the names between backticks as this setting's source does."""
        return re.sub(r"`(\w+)`", lambda match: self.spell(match[1]), text)


def with_dotted_keys_joined(source: Sequence[Given]) -> list[Given]:
    """`a.b=1` and `a.c+=x,y` become `a={"b": 1, "c": ["x", "y"]}`, over any `a` that is given."""
    joined = {given.name: given for given in source if "." not in given.name}
    for given in (given for given in source if "." in given.name):
        name, *keys = given.name.removesuffix("+").split(".")
        is_list = given.name.endswith("+")
        leaf = str(given.value).split(",") if is_list else json_or_text(given.value)
        so_far = json_or_text(joined[name].value) if name in joined else None
        joined[name] = replace(given, name=name, value=_with_key(so_far, keys, leaf))
    return list(joined.values())


def _with_key(value: Any, keys: list[str], leaf: Any) -> Any:
    if not keys:
        return leaf
    fields = dict(value) if isinstance(value, Mapping) else {}
    return fields | {keys[0]: _with_key(fields.get(keys[0]), keys[1:], leaf)}
