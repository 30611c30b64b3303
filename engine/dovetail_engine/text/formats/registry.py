"""The formats that Dovetail knows, by name. Detection takes the first one that matches."""

from collections.abc import Collection

from dovetail_engine.text.formats.base import MarkerFormat, ThinkingFormat, ToolFormat
from dovetail_engine.text.formats.gemma4 import Gemma4Format, Gemma4ThinkingFormat
from dovetail_engine.text.formats.granite import GraniteFormat
from dovetail_engine.text.formats.granite_thinking import GraniteThinkingFormat
from dovetail_engine.text.formats.harmony import HarmonyFormat, HarmonyThinkingFormat
from dovetail_engine.text.formats.hermes import HermesFormat
from dovetail_engine.text.formats.llama3 import Llama3Format
from dovetail_engine.text.formats.mistral import MistralFormat
from dovetail_engine.text.formats.mistral_args import MistralArgsFormat
from dovetail_engine.text.formats.phi4 import Phi4Format
from dovetail_engine.text.formats.think_brackets import ThinkBracketsFormat
from dovetail_engine.text.formats.think_tags import ThinkTagsFormat
from dovetail_engine.text.formats.xml_calls import XmlFormat

DEFAULT_TOOL_FORMAT = HermesFormat()

TOOL_FORMATS: dict[str, ToolFormat] = {
    each.name: each
    for each in (
        HarmonyFormat(),
        Gemma4Format(),
        Phi4Format(),
        XmlFormat(),  # Its templates also match the default format.
        DEFAULT_TOOL_FORMAT,
        GraniteFormat(),
        MistralArgsFormat(),  # Its templates also match the older Mistral format.
        MistralFormat(),
        Llama3Format(),
    )
}
THINKING_FORMATS: dict[str, ThinkingFormat] = {
    each.name: each
    for each in (
        HarmonyThinkingFormat(),
        Gemma4ThinkingFormat(),
        GraniteThinkingFormat(),  # Its templates also match the next format.
        ThinkTagsFormat(),
        ThinkBracketsFormat(),
    )
}

_ALL: list[MarkerFormat] = [*TOOL_FORMATS.values(), *THINKING_FORMATS.values()]
TURN_ENDS = frozenset(marker for each in _ALL for marker in each.turn_ends)


def parsed_markers(added_tokens: Collection[str]) -> frozenset[str]:
    """The markers that parsers must see, for a tokenizer with these added tokens."""
    return frozenset(m for each in _ALL if each.applies_to(added_tokens) for m in each.markers)


def detect_tool_format(template: str) -> str:
    found = (name for name, each in TOOL_FORMATS.items() if each.detect(template))
    return next(found, DEFAULT_TOOL_FORMAT.name)


def detect_thinking_format(template: str, added_tokens: Collection[str]) -> str | None:
    """Returns None for a model that does not think. The template outranks the tokenizer."""
    found = (
        name
        for tokens in ((), added_tokens)
        for name, each in THINKING_FORMATS.items()
        if each.detect(template, tokens)
    )
    return next(found, None)


def is_reserved(spelling: str) -> bool:
    """Whether any format uses an added token with this spelling as a control token."""
    return any(each.reserves(spelling) for each in _ALL)
