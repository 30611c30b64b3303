"""Turns what the sources gave, under Dovetail's names or vLLM's, into Dovetail's settings."""

import difflib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from dovetail_engine.from_vllm.given import Given, with_dotted_keys_joined
from dovetail_engine.from_vllm.shared import converted
from dovetail_engine.from_vllm.table import FLAGS, VARIABLE_PREFIX, find_flag
from dovetail_engine.from_vllm.values import as_switch, is_unset
from dovetail_engine.from_vllm.verdicts import ALREADY_SO, Arity, Flag, Mapped, NotNeeded, Refused

_DEFAULTS_UNDER_OWN = "override_generation_config"
"""What is mapped to this setting goes under the keys that the user gave it, from any source."""


@dataclass
class Translation:
    settings: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, Given] = field(default_factory=dict)
    """What each setting came from."""
    problems: list[str] = field(default_factory=list)
    has_unknown_names: bool = False
    mapped: list[str] = field(default_factory=list)
    not_needed: dict[str, list[str]] = field(default_factory=dict)
    """Their names, by the reason."""

    @property
    def notes(self) -> list[str]:
        return self.mapped + [
            f"{', '.join(names)} {'is' if len(names) == 1 else 'are'} not needed: {reason}"
            for reason, names in self.not_needed.items()
        ]


def notice(notes: Iterable[str]) -> str:
    return "\n  ".join(["These settings are vLLM's:", *notes])


def refusal(problems: Sequence[str]) -> str:
    if len(problems) == 1:
        return problems[0]
    return "\n  ".join([f"{len(problems)} settings must change:", *problems])


def nearest_name(name: str, known: Iterable[str]) -> str | None:
    """The name that this is a misspelling of. A guess at anything further off would mislead."""
    return next(iter(difflib.get_close_matches(name, list(known), n=1, cutoff=0.8)), None)


def translate(
    sources: Sequence[Sequence[Given]], own_names: Collection[str], model: str | None = None
) -> Translation:
    """Each source outranks those before it. `model` is for callers that take it apart."""
    translator = _Translator(own_names)
    ranked: dict[str, tuple[int, Given]] = {}
    for rank, source in enumerate(sources):
        for given in with_dotted_keys_joined(source):
            if plain := translator.without_negation(given):
                ranked[plain.name] = rank, plain
    values = {"model": model} | {name: given.value for name, (_, given) in ranked.items()}
    # The highest rank goes first, and within a rank Dovetail's own names do.
    for rank, given in sorted(ranked.values(), key=lambda r: (-r[0], r[1].name not in own_names)):
        translator.add(rank, given, values)
    return translator.result


class _Translator:
    def __init__(self, own_names: Collection[str]) -> None:
        self.result = Translation()
        self._own_names = own_names
        self._ranks: dict[str, int] = {}

    def without_negation(self, given: Given) -> Given | None:
        """`no_x: true` is `x: false`, as in vLLM's files. A switch's value becomes a bool."""
        name = given.name.removeprefix("no_")
        flag = FLAGS.get(name)
        is_switch = flag is not None and flag.arity is Arity.SWITCH
        negated = name != given.name and (is_switch or name in self._own_names)
        if not (is_switch or negated):
            return given
        try:
            return replace(given, name=name, value=as_switch(given.value) != negated)
        except ValueError as error:
            self._bad_value(given, error)
            return None

    def add(self, rank: int, given: Given, values: dict[str, Any]) -> None:
        try:
            if given.name in self._own_names:
                self._set(rank, given, given.name, converted(given.name, given.value, values))
            elif flag := find_flag(given.name):
                self._apply(rank, given, flag, values)
            else:
                self._unknown(given)
        except ValueError as error:
            self._bad_value(given, error)

    def _apply(self, rank: int, given: Given, flag: Flag, values: dict[str, Any]) -> None:
        # An empty VLLM_API_KEY must reach the check of the key.
        unset = is_unset(given.value) and not given.name.startswith(VARIABLE_PREFIX)
        match ALREADY_SO if unset else flag.rule(given.value, values):
            case NotNeeded(reason):
                reason = given.with_settings_spelled(reason)
                self.result.not_needed.setdefault(reason, []).append(str(given))
            case Refused(reason):
                self._refuse(given, reason)
            case Mapped(settings) if any(name not in self._own_names for name in settings):
                self._refuse(given, "it is a setting of the server. Use dovetail serve.")
            case Mapped(settings):
                taken = [
                    str(replace(given, name=name, value=value))
                    for name, value in settings.items()
                    if self._set(rank, given, name, value)
                ]
                if taken:
                    self.result.mapped.append(f"{given} is read as {' '.join(taken)}.")

    def _set(self, rank: int, origin: Given, name: str, value: Any) -> bool:
        """Return whether the value took effect, which it does not if it is outranked."""
        settings = self.result.settings
        origins = self.result.origins
        if name not in settings:
            settings[name] = value
            origins[name] = origin
            self._ranks[name] = rank
            return True
        if name == _DEFAULTS_UNDER_OWN:
            if origin.name == name:
                settings[name] |= value or {}
                origins[name] = origin
            else:
                settings[name] = value | (settings[name] or {})
            return True
        if self._ranks[name] == rank and str(settings[name]).lower() != str(value).lower():
            self.result.problems.append(f"{origin} contradicts {origins[name]}. Give one of them.")
        return False

    def _refuse(self, given: Given, reason: str) -> None:
        reason = given.with_settings_spelled(reason)
        self.result.problems.append(f"{given} cannot be honoured: {reason}")

    def _bad_value(self, given: Given, error: ValueError) -> None:
        self.result.problems.append(f"Bad value for {given.spelled}: {error}.")

    def _unknown(self, given: Given) -> None:
        nearest = nearest_name(given.name.lower(), [*self._own_names, *FLAGS])
        guess = f" Did you mean {given.spell(nearest)}?" if nearest else ""
        self.result.problems.append(f"Unknown setting {given.spelled}.{guess}")
        self.result.has_unknown_names = True
