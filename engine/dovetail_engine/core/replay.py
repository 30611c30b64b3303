"""The replay cache: the events of answers that would come out the same again."""

import dataclasses
import hashlib
import json
import marshal
import threading
from array import array
from collections import OrderedDict
from collections.abc import Mapping, Sequence, Set
from typing import Any

from dovetail_engine.protocol.outputs import TokenEvent
from dovetail_engine.protocol.params import SamplingParams
from dovetail_engine.protocol.request import Request
from dovetail_kernels.draw import is_greedy

_ENTRY_BYTES = 200  # The key, and the bookkeeping of Python's objects.


def _fields(value: Any, but: Set[str] = frozenset()) -> dict[str, Any]:
    return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.name not in but}


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return _fields(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Set):
        return sorted(map(repr, value))
    raise TypeError


class _ParamsDigests:
    """An answer's sequences share one `SamplingParams`, which can be large. It is hashed once."""

    def __init__(self) -> None:
        self._last: tuple[SamplingParams | None, bytes] = None, b""

    def __call__(self, params: SamplingParams) -> bytes:
        known, digest = self._last
        if known is not params:
            digest = _digest(_fields(params, but={"max_tokens", "n", "seed", "priority"}))
            self._last = params, digest
        return digest


def _digest(value: Any) -> bytes:
    return hashlib.sha256(json.dumps(value, default=_plain).encode()).digest()


class ReplayCache:
    """Least recently used goes first. Events are kept as bytes, so the bound is a true one."""

    def __init__(self, limit_bytes: int) -> None:
        self.used_bytes = 0
        self._limit = limit_bytes
        self._entries: OrderedDict[bytes, bytes] = OrderedDict()
        self._lock = threading.Lock()
        self._params_digest = _ParamsDigests()

    def key(self, request: Request, thinking_budget: int | None, weights: str) -> bytes | None:
        """A digest of all that can change an event, or None if the answer is not to be repeated.

        Fields are left out by name, so a new one is in the key until someone decides otherwise.
        `max_tokens` only says where the events end, apart from lowering the thinking budget.
        """
        params = request.params
        greedy = is_greedy(params.temperature or 0, params.top_p or 0, params.top_k or 0)
        if request.carried or (not greedy and params.seed is None):
            return None
        apart = {"id", "index", "prompt", "params", "seed", "events", "delivered", "images"}
        images = [(image.digest.hex(), image.reduction, image.runs) for image in request.images]
        noise = None if greedy else (request.seed, request.choice)
        try:
            digests = self._params_digest(params)
            fields = _fields(request, but=apart)
            digests += _digest([fields, images, noise, thinking_budget, weights])
        except (TypeError, ValueError):  # In Python, a plug-in's arguments can be any object.
            return None
        return hashlib.sha256(digests + array("i", request.prompt)).digest()

    def find(self, key: bytes) -> list[TokenEvent]:
        with self._lock:
            if (entry := self._entries.get(key)) is None:
                return []
            self._entries.move_to_end(key)
        return [TokenEvent(*event) for event in marshal.loads(entry)]

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self.used_bytes = 0

    def keep(self, key: bytes, events: Sequence[TokenEvent]) -> None:
        """Of two answers under one key, the longer stays."""
        entry = marshal.dumps([tuple(event) for event in events], 2)
        with self._lock:
            old = self._entries.get(key, b"")
            if not len(old) < len(entry) <= self._limit - _ENTRY_BYTES:
                return
            self._entries[key] = entry
            self._entries.move_to_end(key)
            self.used_bytes += len(entry) - (len(old) or -_ENTRY_BYTES)
            while self.used_bytes > self._limit:
                self.used_bytes -= len(self._entries.popitem(last=False)[1]) + _ENTRY_BYTES
