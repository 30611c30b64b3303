"""What the ingress and an engine replica tell each other, besides outputs."""

from typing import NamedTuple

from dovetail_engine.protocol.request import Request

HEARTBEAT_S = 2
"""A replica that has no outputs for a call sends an empty list this often."""

SILENCE_S = 15
"""After this long with no message, the ingress takes a replica for frozen and moves the answer."""

FROZEN_S = 30
"""A replica or a stage that answers no check for this long is killed and replaced."""


class Caller(NamedTuple):
    """The ingress replica that makes a call."""

    actor_name: str
    model: str
    """What it tokenises for. During an update, some engines may hold another model."""


class GenerateCall(NamedTuple):
    """The argument of a replica's `generate`: the unfinished sequences of one answer."""

    requests: list[Request]
    streamed: bool
    failed_on: frozenset[str] = frozenset()
    """The replicas that lost this answer. If there are any, the queue's limit does not apply."""
    declined_by: frozenset[str] = frozenset()
    """The replicas that have just turned it away."""
    caller: Caller | None = None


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
