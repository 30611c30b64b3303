"""What the ingress and an engine replica tell each other, besides outputs."""

from typing import NamedTuple

from dovetail_engine.protocol.request import Request


class GenerateCall(NamedTuple):
    """The argument of a replica's `generate`: the unfinished sequences of one answer."""

    requests: list[Request]
    streamed: bool
    failed_on: frozenset[str] = frozenset()
    """The replicas that lost this answer. If there are any, the queue's limit does not apply."""
    declined_by: frozenset[str] = frozenset()
    """The replicas that have just turned it away."""


class Admitted(NamedTuple):
    replica: str


class QueueFull(NamedTuple):
    replica: str
    has_peers: bool
    """Whether there can be other replicas to try."""


class Unhealthy(NamedTuple):
    """The replica did not look at the request, so the request is not to blame."""

    replica: str


class ReplicaStatus(NamedTuple):
    max_model_len: int
