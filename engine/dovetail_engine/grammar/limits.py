"""The limits on a grammar, which docs/api.md states, and the ways to work within them."""

import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

MAX_SCHEMA_DEPTH = 512
"""Subschemas inside each other, where a `$ref` counts as holding its target."""
MAX_PROPERTIES = 5000
"""The properties of one object. The time to compile them grows with their square."""
MAX_FORCED_BYTES = 16 << 10
"""llguidance tokenises all the text that a grammar forces next, for every token of that text."""

NICENESS = 10


class CompileLimits(NamedTuple):
    cpu_seconds: int = 10
    """Processor time, so that the verdict on a grammar does not depend on the machine's load."""
    memory_bytes: int = 512 << 20
    wall_seconds: int = 120
    """A compile that gets too little of the processor to end by then counts as busy."""
    at_once: int = 4
    queue_seconds: float = 5.0
    """How long a new grammar waits for its turn."""
    cache_bytes: int = 256 << 20


class CheckedGrammar(NamedTuple):
    """A whole Lark grammar, with the limits under which llguidance's parser runs it."""

    lark: str
    max_items_in_row: int
    step_max_items: int

    def matcher(self, tokenizer: Any) -> Any:
        """Compiles it. llguidance releases the GIL meanwhile, and reports errors in the matcher."""
        import llguidance

        limits = llguidance.LLParserLimits(
            max_items_in_row=self.max_items_in_row,
            step_max_items=self.step_max_items,
            verbose_errors=False,
        )
        return llguidance.LLMatcher(tokenizer, self.lark, log_level=0, limits=limits)


_stack_size_lock = threading.Lock()


def run_on_stack(size: int, work: Callable[[], T]) -> T:
    """Runs `work` at low priority, on a new thread whose stack has `size` bytes."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            if sys.platform == "linux":  # Elsewhere a thread has no priority of its own.
                os.nice(max(0, NICENESS - os.nice(0)))
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    with _stack_size_lock:
        # The size holds for the whole process, so it is changed only while this thread starts.
        before = threading.stack_size(size)
        try:
            threading.Thread(target=run, name="grammar", daemon=True).start()
        finally:
            threading.stack_size(before)
    return result.result()
