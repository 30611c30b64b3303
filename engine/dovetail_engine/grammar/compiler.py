"""Gives each request its compiled grammar, and fills the grammars' token masks.

The engine's process compiles only a grammar that has already compiled in the sandbox.
"""

import functools
import logging
import threading
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from dovetail_engine.grammar.limits import CheckedGrammar, CompileLimits, run_on_stack
from dovetail_engine.grammar.process import CompileJob, SandboxProcess, busy_error
from dovetail_engine.protocol.constraints import StructuredOutput, ToolUse
from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.text.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_COMPILE_STACK = 32 << 20
_LEAST_ENTRY_BYTES = 64 << 10

_Key = tuple[StructuredOutput | None, ToolUse | None, str | None]


class _CacheEntry(NamedTuple):
    verdict: Any
    """A matcher, or the `RequestError` that refuses the grammar."""
    size: int


def needs_grammar(structure: StructuredOutput | None, use: ToolUse | None) -> bool:
    if structure or use is None:
        return structure is not None
    return use.choice == "required" or (use.choice == "auto" and any(t.strict for t in use.tools))


def _tokenizer_arguments(vocabulary: Vocabulary) -> tuple[str, list[int] | None]:
    return vocabulary.serialise(), sorted(vocabulary.end_tokens) or None


def _compile_again(grammar: CheckedGrammar, tokenizer: Any) -> Any:
    matcher = grammar.matcher(tokenizer)
    matcher.compute_bitmask()  # The first mask is the slowest, and every copy keeps its work.
    return matcher


class GrammarCompiler:
    def __init__(
        self, vocabulary: Vocabulary, threads: int, limits: CompileLimits | None = None
    ) -> None:
        self.threads = threads
        self.limits = limits or CompileLimits()
        self._vocabulary = vocabulary
        self._sandbox = SandboxProcess(functools.partial(_tokenizer_arguments, vocabulary))
        self._tokenizer: Any = None
        self._starting = threading.Lock()
        self._turns = threading.Semaphore(self.limits.at_once)
        self._lock = threading.Lock()  # It guards what follows, and is never held over a compile.
        self._cache: OrderedDict[_Key, _CacheEntry] = OrderedDict()
        self._cached_bytes = 0
        self._compiling: dict[_Key, Future[Any]] = {}

    def warm_up(self) -> None:
        """Does the work of the first grammar, which holds the GIL for seconds."""
        self.compile(StructuredOutput.parse({"json_object": True}), None)

    def compile(
        self, structure: StructuredOutput | None, use: ToolUse | None, frame: str | None = None
    ) -> Any:
        """Returns a matcher at the start of the answer. It is shared, so advance only a copy.

        `frame` names the thinking format, if that puts a header before the answer.
        """
        verdict = self._verdict((structure, use if use and use.choice != "none" else None, frame))
        if isinstance(verdict, RequestError):
            # A copy is raised, so that the cache keeps no traceback, and no request through it.
            raise verdict.with_param(verdict.param or "tools")
        return verdict

    def masks(self, matchers: Sequence[Any]) -> np.ndarray:
        """Returns a bitmask of the allowed tokens for each matcher, computed in parallel."""
        masks = np.empty((len(matchers), -(-self._tokenizer.vocab_size // 32)), np.int32)
        rows = [(matcher, row) for row, matcher in enumerate(matchers)]
        self._executor.unsafe_compute_mask_ptr(rows, masks.ctypes.data, masks[0].nbytes, len(rows))
        return masks[:, : -(-self._vocabulary.size // 32)]

    def _verdict(self, key: _Key) -> Any:
        """Equal grammars that arrive together share one compile."""
        mine: Future[Any] = Future()
        with self._lock:
            if entry := self._cache.get(key):
                self._cache.move_to_end(key)
                return entry.verdict
            shared = self._compiling.setdefault(key, mine)
        if shared is mine:
            try:
                mine.set_result(self._remember(key, self._compile_in_turn(key)))
            except BaseException as error:
                mine.set_exception(error)
            finally:
                with self._lock:
                    del self._compiling[key]
        return shared.result()

    def _compile_in_turn(self, key: _Key) -> _CacheEntry:
        self._start()
        if not self._turns.acquire(timeout=self.limits.queue_seconds):
            raise busy_error()
        try:
            structure, use, frame = key
            job = CompileJob(structure, use, self._special_tokens, self.limits, frame)
            report = self._sandbox.compile(job)
            if isinstance(report, RequestError):
                return _CacheEntry(report, 0)
            for reason in report.unenforced:
                log.warning("A tool that is not strict takes any JSON object, because %r", reason)
            work = functools.partial(_compile_again, report.grammar, self._tokenizer)
            return _CacheEntry(run_on_stack(_COMPILE_STACK, work), report.memory_bytes)
        finally:
            self._turns.release()

    def _remember(self, key: _Key, entry: _CacheEntry) -> Any:
        structure, use, _ = key
        size = entry.size + (len(structure.source) if structure else 0)
        size += sum(len(tool.parameters) for tool in use.tools) if use else 0
        with self._lock:
            self._cache[key] = entry = entry._replace(size=max(size, _LEAST_ENTRY_BYTES))
            self._cached_bytes += entry.size
            # The newest always stays, for the other choices of its request.
            while self._cached_bytes > self.limits.cache_bytes and len(self._cache) > 1:
                self._cached_bytes -= self._cache.popitem(last=False)[1].size
        return entry.verdict

    def _start(self) -> None:
        with self._starting:
            if self._tokenizer is not None:
                return
            import llguidance

            self._sandbox.start()  # It builds its own tokenizer meanwhile.
            source, ends = _tokenizer_arguments(self._vocabulary)
            tokenizer = llguidance.LLTokenizer(source, eos_token=ends)
            ids = range(min(self._vocabulary.size, tokenizer.vocab_size))
            special = filter(tokenizer.is_special_token, ids)
            self._special_tokens = {self._vocabulary.bytes_of(token): token for token in special}
            self._executor = llguidance.LLExecutor(self.threads)
            self._tokenizer = tokenizer
