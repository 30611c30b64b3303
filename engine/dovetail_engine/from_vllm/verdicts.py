"""What becomes of a setting of vLLM's. In a reason, Dovetail's settings stand between backticks."""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Mapped:
    """These settings of Dovetail's do the same."""

    settings: Mapping[str, Any]


@dataclass(frozen=True)
class NotNeeded:
    """The server starts without it, and says so."""

    reason: str


@dataclass(frozen=True)
class Refused:
    """To start without it would change answers or safety, or leave out what was asked for."""

    reason: str


Verdict = Mapped | NotNeeded | Refused
Rule = Callable[[Any, Mapping[str, Any]], Verdict]
"""It takes a value and all the given values by name. A malformed value is a ValueError."""

ALREADY_SO = NotNeeded("that is how Dovetail works anyway.")


class Arity(enum.Enum):
    """How many words follow a flag on a command line."""

    SWITCH = enum.auto()
    ONE = enum.auto()
    ONE_OR_MORE = enum.auto()
    ANY = enum.auto()


@dataclass(frozen=True)
class Flag:
    rule: Rule
    arity: Arity = Arity.ONE


def flags(rule: Rule, *, switches: str = "", options: str = "", lists: str = "") -> dict[str, Flag]:
    """Flags that share a rule. Each keyword is their names, with spaces between."""
    names = {Arity.SWITCH: switches, Arity.ONE: options, Arity.ONE_OR_MORE: lists}
    return {name: Flag(rule, arity) for arity in names for name in names[arity].split()}
