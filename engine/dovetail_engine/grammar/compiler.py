"""Compiles grammars off the step thread and under a time limit, and fills their token masks."""

import functools
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from dovetail_engine.grammar import schemas
from dovetail_engine.protocol.constraints import StructuredOutput, Tool, ToolUse
from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.text.formats.registry import TOOL_FORMATS
from dovetail_engine.text.spelling import Speller
from dovetail_engine.text.vocabulary import Vocabulary

COMPILE_LIMIT_S = 10.0
_CACHED = 128
_ANY_OBJECT = '{"type": "object"}'


def needs_grammar(structure: StructuredOutput | None, use: ToolUse | None) -> bool:
    if structure or use is None:
        return structure is not None
    return use.choice == "required" or (use.choice == "auto" and any(t.strict for t in use.tools))


def _reason(error: str) -> str:
    """Returns llguidance's message without the grammar that it quotes."""
    lines = [line.strip() for line in error.splitlines() if "|" not in line[:8]]
    return " ".join(lines)[:300].rstrip(". ")


class GrammarCompiler:
    def __init__(self, vocabulary: Vocabulary, speller: Speller, threads: int) -> None:
        self._vocabulary, self._speller, self._threads = vocabulary, speller, threads
        self._compilers = ThreadPoolExecutor(4, "grammar")
        self._cached = functools.lru_cache(_CACHED)(self._compile)

    def matcher(self, structure: StructuredOutput | None, use: ToolUse | None) -> Any:
        """Returns a new matcher, which stands at the start of the answer."""
        self._tokenizer  # noqa: B018 It is built once, outside the time limit.
        compiling = self._compilers.submit(self._cached, structure, use)
        try:
            return compiling.result(COMPILE_LIMIT_S).deep_copy()
        except TimeoutError:
            compiling.cancel()
            param = structure.param if structure else "tools"
            problem = f"did not compile within {COMPILE_LIMIT_S:g} s. Simplify it."
            raise RequestError.for_field(param, problem) from None

    def masks(self, matchers: Sequence[Any]) -> np.ndarray:
        """Returns a bitmask of the allowed tokens for each matcher, computed in parallel."""
        masks = np.empty((len(matchers), -(-self._tokenizer.vocab_size // 32)), np.int32)
        rows = [(matcher, row) for row, matcher in enumerate(matchers)]
        self._executor.unsafe_compute_mask_ptr(rows, masks.ctypes.data, masks[0].nbytes, len(rows))
        return masks[:, : -(-self._vocabulary.size // 32)]

    @functools.cached_property
    def _executor(self) -> Any:
        import llguidance

        return llguidance.LLExecutor(self._threads)

    @functools.cached_property
    def _tokenizer(self) -> Any:
        import llguidance

        ends = sorted(self._vocabulary.end_tokens)
        return llguidance.LLTokenizer(self._vocabulary.serialise(), eos_token=ends or None)

    def _try(self, grammar: str) -> Any:
        import llguidance

        return llguidance.LLMatcher(self._tokenizer, grammar, log_level=0)

    def _compile(self, structure: StructuredOutput | None, use: ToolUse | None) -> Any:
        rules = [f"value: {self._rule(structure)}"] if structure else []
        start = ["start: value"]
        if use and use.choice != "none":
            tool_format = TOOL_FORMATS[use.format]
            rules += tool_format.grammar(use, self)
            if use.choice == "required":
                start = ["start: calls"]
            else:
                start = ["start: value | calls"] if structure else tool_format.text_or_calls(self)
        matcher = self._try("\n".join([*start, *rules]))
        if not matcher.is_error():
            matcher.compute_bitmask()
        if matcher.is_error():
            raise self._blame(structure, matcher.get_error())
        return matcher

    def _rule(self, structure: StructuredOutput) -> str:
        import llguidance
        from llguidance.gbnf_to_lark import any_to_lark

        source = structure.source
        if structure.kind == "json":
            return schemas.as_lark(source)
        if structure.kind == "choice":
            return " | ".join(json.dumps(text, ensure_ascii=False) for text in json.loads(source))
        if structure.kind == "regex":
            return llguidance.regex_to_lark(source, "").join("//")
        try:
            return f"%lark {{\n{any_to_lark(source)}\n}}"
        except Exception as error:  # The converter from GBNF raises several kinds of error.
            raise self._blame(structure, str(error)) from None

    def arguments(self, tool: Tool) -> str:
        """Returns the body of a Lark rule for a tool's arguments.

        A tool that is not strict takes any JSON object if its schema cannot be compiled.
        """
        rule = schemas.as_lark(tool.parameters)
        if not (error := self._try(f"start: {rule}").get_error()):
            return rule
        if tool.strict:
            raise self._blame(StructuredOutput("json", tool.parameters, tool.param), error)
        return schemas.as_lark(_ANY_OBJECT)

    def marker(self, text: str) -> str:
        """Returns the Lark term for a marker: its special token if it has one, or its text."""
        first, *others = self._speller.spell(text)
        special = not others and self._tokenizer.is_special_token(first)
        return f"<[{first}]>" if special else json.dumps(text)

    def _blame(self, structure: StructuredOutput | None, error: str) -> RequestError:
        param, place = structure.param if structure else "tools", ""
        if structure and structure.kind == "json":
            place = " at " + schemas.locate_fault(
                structure.source, lambda rule: not self._try(f"start: {rule}").is_error()
            )
        return RequestError.for_field(param, f"cannot be compiled{place}: {_reason(error)}.")
