"""Reads what a model has written as a sequence does, with each piece of the text for a token."""

import json
from typing import NamedTuple

from dovetail_engine.core.sequence import Sequence
from dovetail_engine.protocol.constraints import Turn, parse_tool_use
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.protocol.outputs import TokenEvent
from dovetail_engine.protocol.params import SamplingParams
from dovetail_engine.protocol.request import Request
from dovetail_engine.protocol.results import CompletionOutput, RequestOutput, fold_output
from dovetail_engine.sampling.rules.factory import RuleFactory
from dovetail_engine.text.vocabulary import Vocabulary

Q = '<|"|>'
_TYPES = {
    "title": "string",
    "body": "string",
    "pages": "integer",
    "draft": "boolean",
    "tags": "array",
    "style": "object",
}
_SCHEMA = {"properties": {name: {"type": kind} for name, kind in _TYPES.items()}}
TOOLS = [
    {"type": "function", "function": {"name": "write", "parameters": _SCHEMA}},
    {"type": "function", "function": {"name": "clock"}},
]
_THINKING = {"gemma4": "gemma4", "harmony": "harmony"}
_ASCII = [bytes([byte]) for byte in range(128)]  # The rules look up the tokens of a marker.


class Read(NamedTuple):
    finish_reason: str
    calls: list[tuple[str, str]]
    text: str
    reasoning: str

    @property
    def parsed_calls(self):
        return [(name, strict_json(arguments)) for name, arguments in self.calls]


def strict_json(text):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON.")

    return json.loads(text, parse_constant=refuse)


def turn_of(form, phase=None, choice="auto", parallel=True):
    """With a `choice` of None, no tools are offered."""
    use = choice and parse_tool_use(form, TOOLS, choice, parallel)
    if form in _THINKING:
        return Turn(phase or "before", use, _THINKING[form])
    return Turn(phase, use)


def fold(turn, pieces, cut_off=False, **fields):
    """The model ends its turn after the pieces, unless `max_tokens` cuts it off there."""
    spelled = [*(piece.encode() for piece in pieces or [""]), b"", *_ASCII]
    end = len(spelled) - len(_ASCII) - 1
    vocabulary = Vocabulary(
        len(spelled), frozenset({end}), spelled.__getitem__, spelling_of=spelled.__getitem__
    )
    params = SamplingParams(max_tokens=end + (not cut_off), repetition_penalty=1, **fields)
    request = Request("id", 0, [0], params, 0, turn)
    sequence = Sequence(request, RuleFactory(vocabulary, EngineOptions()), 10**6)
    result = RequestOutput(None, [], 0, [CompletionOutput(0)])
    for output in sequence.answer.fold(map(TokenEvent, range(end + 1))):
        fold_output(result, output)
    return result.outputs[0]


def read(turn, pieces, cut_off=False, **fields):
    answer = fold(turn, pieces, cut_off, **fields)
    calls = [(call.name, call.arguments) for call in answer.tool_calls]
    assert len({call.id for call in answer.tool_calls}) == len(calls)
    return Read(answer.finish_reason, calls, answer.text, answer.reasoning)


def read_alike(turn, text, cut_off=False, **fields):
    """Reads a text whole and by characters, which must agree."""
    whole = read(turn, [text], cut_off, **fields)
    assert read(turn, list(text), cut_off, **fields) == whole
    return whole


def assert_writes(turn, text, arguments, content=""):
    answer = read_alike(turn, text)
    got = answer.finish_reason, answer.parsed_calls, answer.text
    assert got == ("tool_calls", [("write", arguments)], content)
