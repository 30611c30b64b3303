"""What the ingress and an engine replica tell each other, besides outputs."""

from typing import NamedTuple

from dovetail_engine.protocol.request import Request


class GenerateCall(NamedTuple):
    """The unfinished sequences of one answer."""

    requests: list[Request]
    streamed: bool
    failed_on: frozenset[str] = frozenset()
    """The replicas that lost this answer. It was admitted once, so no queue limit applies again."""


class Admitted(NamedTuple):
    replica: str


class QueueFull:
    pass


class ReplicaStatus(NamedTuple):
    max_model_len: int
