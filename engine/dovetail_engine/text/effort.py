"""Tells a chat template, in the variables that it reads, whether and how hard to think."""

from collections.abc import Callable, Mapping
from typing import Any

from dovetail_engine.protocol.params import EFFORTS
from dovetail_engine.text.formats.base import ThinkingFormat

_SWITCH = "enable_thinking"
_OTHER_SWITCH = "thinking"
_LEVEL = "reasoning_effort"
_RISING = [effort for effort in EFFORTS if effort != "none"]

RenderWith = Callable[[Mapping[str, Any]], str]
"""Renders a small chat with these variables. It returns nothing if the template refuses them."""


def _probe_levels(render: RenderWith) -> dict[str, str]:
    """Returns, for each effort, the nearest that the template takes. A higher one is preferred."""
    prompts = {effort: render({_LEVEL: effort}) for effort in EFFORTS}
    taken = [effort for effort in _RISING if prompts[effort]]
    if not taken or len({render({}), *prompts.values()}) == 1:
        return {}
    levels = {"none": "none"} if prompts["none"] else {}
    for at, effort in enumerate(_RISING):
        levels[effort] = next((each for each in _RISING[at:] if each in taken), taken[-1])
    return levels


class EffortVariables:
    """`thinking` is None for a model that does not think."""

    def __init__(self, render: RenderWith, thinking: ThinkingFormat | None) -> None:
        self._switches = [_SWITCH]
        self._format_levels = thinking.effort_levels if thinking else {}
        self._levels: dict[str, str] = {}
        self._off_without_level = False
        if thinking and not self._format_levels:
            if render({_OTHER_SWITCH: True}) != render({_OTHER_SWITCH: False}):
                self._switches.append(_OTHER_SWITCH)
            self._levels = _probe_levels(render)
            self._off_without_level = render({}) == render({_LEVEL: "none"})

    def of(self, effort: str | None, variables: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a request's variables. A switch among them outranks its effort."""
        if self._format_levels:
            return ({_LEVEL: self._format_levels[effort]} if effort else {}) | dict(variables)
        switches = [
            variables[name] for name in self._switches if isinstance(variables.get(name), bool)
        ]
        if not (switches or effort):
            return dict(variables)
        thinks = switches[0] if switches else effort != "none"
        implied: dict[str, Any] = dict.fromkeys(self._switches, thinks)
        if not thinks:
            effort = "none"
        elif effort in (None, "none"):
            effort = "high" if self._off_without_level else None
        if effort in self._levels:
            implied[_LEVEL] = self._levels[effort]
        return implied | dict(variables)
