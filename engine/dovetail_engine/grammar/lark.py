"""Writes one Lark grammar for a request's response format and tools. It runs in the sandbox."""

import json
import math
import re
from collections.abc import Iterable, Mapping

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

from dovetail_engine.grammar import forcing, literals, wording
from dovetail_engine.grammar.limits import MAX_FORCED_BYTES, CheckedGrammar
from dovetail_engine.grammar.rewrite import rewrite
from dovetail_engine.grammar.schemas import SchemaDocument, SchemaFault
from dovetail_engine.protocol.constraints import StructuredOutput, Tool, ToolUse
from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.text.formats.registry import THINKING_FORMATS, TOOL_FORMATS

# Only one layout is allowed, so that whitespace is bounded and most punctuation is forced.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_FORCING = '%llguidance {"no_forcing": true}'

_ROW_ITEMS = 2000
_STEP_ITEMS = 50_000
"""llguidance's own limits on the items of its Earley parser, for one byte and for one mask."""
_AMBIGUOUS_ROW_ITEMS = 250
_AMBIGUOUS_WORK = 10_000_000


def _json_rule(schema: Mapping[str, object]) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _LAYOUT})


def _schema_error(schema: Mapping[str, object]) -> str:
    failed, notes = llguidance.LLMatcher.validate_grammar_with_warnings(
        f"start: {_json_rule(schema)}"
    )
    return wording.plain(notes[0]) if failed else ""


def _most_alternatives(lark: str) -> int:
    return max(rule.count("|") for rule in re.split(r"\n(?!\s*\|)", lark))


class LarkWriter:
    """It is also the `LarkTerms` from which a tool format builds its rules."""

    def __init__(
        self,
        structure: StructuredOutput | None,
        use: ToolUse | None,
        special_tokens: Mapping[bytes, int],
        checker: literals.LiteralChecker,
        frame: str | None = None,
    ) -> None:
        self._frame = frame
        self.unenforced: list[str] = []
        self._structure = structure
        self._use = use
        self._special_tokens = special_tokens
        self._checker = checker
        self._literals = {tool.name for tool in use.tools} if use else set()
        self._forced = 0.0  # No text that the grammar forces is longer than this.
        self._row_items = _ROW_ITEMS
        self._step_items = _STEP_ITEMS
        self._document: SchemaDocument | None = None

    def write(self) -> CheckedGrammar:
        structure = self._structure
        use = self._use
        rules = [f"value: {self._value(structure)}"] if structure else []
        header = THINKING_FORMATS[self._frame].answer_header(self) if self._frame else ""
        start = [f"start: {header} value"]
        if use:
            tool_format = TOOL_FORMATS[use.format]
            rules += tool_format.grammar(use, self)
            if use.choice == "required":
                start = ["start: calls"]
            else:
                start = [f"{start[0]} | calls"] if structure else tool_format.text_or_calls(self)
        options = [] if self._can_force() else [_NO_FORCING]
        lark = "\n".join([*options, *start, *rules])
        return CheckedGrammar(lark, self._row_items, self._step_items)

    def blame(self, error: str) -> RequestError:
        """Explains an error that llguidance gave for the whole grammar."""
        param = self._structure.param if self._structure else "tools"
        if self._document and (fault := self._document.find_fault(_schema_error)):
            return fault.as_refusal(param)
        return RequestError.for_field(param, f"cannot be compiled: {wording.explain(error)}.")

    def marker(self, text: str) -> str:
        """Returns the Lark term for a marker: its special token if it has one, or its text."""
        token = self._special_tokens.get(text.encode())
        return json.dumps(text) if token is None else f"<[{token}]>"

    def arguments(self, tool: Tool) -> str:
        """Returns the body of a Lark rule for a tool's arguments.

        A tool that is not strict takes any JSON object if its schema cannot be compiled.
        """
        try:
            document = self._read(tool.parameters)
            if fault := document.find_fault(_schema_error):
                raise fault
            self._add_literals(literals.in_schema(document), tool.param, refuse=tool.strict)
        except SchemaFault as fault:
            if tool.strict:
                raise fault.as_refusal(tool.param) from None
            self.unenforced.append(fault.as_refusal(tool.param).message)
            return _json_rule({"type": "object"})
        return _json_rule(document.root)

    def _can_force(self) -> bool:
        if self._forced > MAX_FORCED_BYTES:
            return False
        return all(map(self._checker.can_force, self._literals))

    def _add_literals(self, texts: Iterable[str], param: str, refuse: bool = True) -> None:
        for text in texts:
            if refuse and (character := self._checker.unwritable(text)):
                problem = f"holds U+{ord(character):04X}, which the model has no tokens to write."
                raise RequestError.for_field(param, problem)
            self._literals.add(text)

    def _read(self, source: str) -> SchemaDocument:
        document = SchemaDocument(source)
        self._forced = max(self._forced, forcing.in_schema(document))
        rewrite(document)
        return document

    def _value(self, structure: StructuredOutput) -> str:
        """Returns the body of the rule for the response format, and any rules that it needs."""
        source = structure.source
        if structure.kind == "json":
            try:
                self._document = self._read(source)
            except SchemaFault as fault:
                raise fault.as_refusal(structure.param) from None
            self._add_literals(literals.in_schema(self._document), structure.param)
            return _json_rule(self._document.root)
        if structure.kind == "choice":
            texts = json.loads(source)
            self._add_literals(texts, structure.param)
            choices = [json.dumps(text, ensure_ascii=False) for text in texts]
            self._forced = max(len(choice.encode()) for choice in choices)
            # As one terminal, any number of choices is a single item for the parser.
            return f"CHOICE\nCHOICE: {' | '.join(choices)}"
        if structure.kind == "regex":
            self._add_literals([literals.in_regex(source)], structure.param)
            self._forced = forcing.in_regex(source)
            return llguidance.regex_to_lark(source, "").join("//")
        try:
            lark = any_to_lark(source)
        except MemoryError:
            raise
        except Exception as error:  # The converter from GBNF raises several kinds of error.
            raise self.blame(str(error)) from None
        self._forced = math.inf  # Rules can repeat each other without bound.
        # In an ambiguous grammar, each item costs as much as a row is long. So the product of the
        # two limits is bounded, and rows are long only for a rule with many alternatives.
        choices_at_once = _most_alternatives(lark) + (len(self._use.tools) if self._use else 0)
        self._row_items = min(_ROW_ITEMS, _AMBIGUOUS_ROW_ITEMS + choices_at_once)
        self._step_items = _AMBIGUOUS_WORK // self._row_items
        return f"%lark {{\n{lark}\n}}"
