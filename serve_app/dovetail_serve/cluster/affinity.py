"""Prefix-aware routing: a prompt goes to the replica with its prefix, unless that one is busy."""

import hashlib
import itertools
import zlib
from array import array
from collections import OrderedDict
from collections.abc import Container, Mapping, Sequence

from dovetail_engine.protocol.images import PromptImage

_SHORTEST_PREFIX = 32
_REMEMBERED = 1 << 16


def _prefix_keys(prompt: Sequence[int], images: Sequence[PromptImage], salt: int) -> list[int]:
    """Hash the first 32, 64, 128, ... tokens, and those up to the end of each image.

    A collision costs only a worse choice of replica.
    """
    tokens = memoryview(array("i", prompt))
    doublings = max(1, (len(tokens) // _SHORTEST_PREFIX).bit_length())
    ends = {_SHORTEST_PREFIX << n for n in range(doublings)}
    for image in images:  # Every image has the same placeholders.
        tokens[image.runs[0].start] = int.from_bytes(image.digest[:4], signed=True)
        ends.add(image.runs[-1].end)
    keys = [salt]
    for start, end in itertools.pairwise([0, *sorted(ends)]):
        keys.append(zlib.crc32(tokens[start:end], keys[-1]))
    return keys[1:]


def _rendezvous_rank(key: int, replica: str) -> bytes:
    """A CRC or Python's own hash mixes too little, and would give the replicas unequal shares."""
    return hashlib.blake2s(f"{key} {replica}".encode()).digest()


class PrefixAffinity:
    def __init__(self) -> None:
        self._sent_to: OrderedDict[int, str] = OrderedDict()

    def choose(
        self,
        prompt: Sequence[int],
        loads: Mapping[str, int],
        adapter: str = "",
        holders: Container[str] = (),
        images: Sequence[PromptImage] = (),
    ) -> str:
        """`loads` gives each replica's sequences, running and waiting.

        The `holders` of the request's `adapter` come first, unless they are busy.
        """
        salt = zlib.crc32(adapter.encode())
        keys = _prefix_keys(prompt, images, salt)
        max_load = 1.25 * min(loads.values()) + 2
        # The longest prefix seen before comes first. A new one goes by rendezvous hashing, on which
        # all ingress replicas agree.
        known = [self._sent_to.get(key, "") for key in reversed(keys)]
        hashed = sorted(loads, key=lambda name: _rendezvous_rank(salt or keys[0], name))
        ranked = sorted([*known, *hashed], key=lambda name: name not in holders)
        chosen = next(r for r in ranked if r in loads and loads[r] <= max_load)
        # A prefix keeps its first replica through a busy spell, since its pages are there.
        for key in keys:
            if self._sent_to.get(key) not in loads:
                self._sent_to[key] = chosen
            self._sent_to.move_to_end(key)
        while len(self._sent_to) > _REMEMBERED:
            self._sent_to.popitem(last=False)
        return chosen
