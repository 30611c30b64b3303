"""What the ingress and an engine replica tell each other.

Each answer has a call of its own. Serve routes it and waits for it in a drain, and cancelling it
aborts the answer. That call carries a refusal or nothing. Admissions and outputs travel on a feed,
which is one long call that all the answers of an ingress at a replica share.

Serve cannot address a replica. So a call that finds no feed becomes the feed, and the ingress sends
its answer again. If the two share a node, the feed then moves to a Unix socket. Its call stays open
and silent, so that Serve still drains it.

A model that can have only one replica leaves Serve nothing to route. While Serve lists that replica
alone, answers skip their calls: they go down the feed's socket, and so do their aborts.

Large images are not in an answer's call. They follow it as `ImagePiece`s, one to a call.
"""

from typing import NamedTuple

from dovetail_engine.protocol.fingerprint import Parts
from dovetail_engine.protocol.pooling import Task
from dovetail_engine.protocol.request import Request
from dovetail_serve.cluster.training.orders import CatchUp

HEARTBEAT_S = 2
"""A feed with nothing to carry sends an empty message this often, or ends if it has no answers."""

SILENCE_S = 15
"""After this long with no message, the ingress takes a replica for frozen and moves its answers."""

FROZEN_S = 30
"""A replica or a stage that answers no check for this long is killed and replaced."""

RELOAD_S = 30
"""One of several models that has failed to load is tried again after this long."""

IMAGES_PART = "images"
"""The part of a fingerprint that only an engine with a vision tower has."""


def text_parts(parts: Parts) -> Parts:
    """Give the parts that decide an answer which has no images."""
    return {name: part for name, part in parts.items() if name != IMAGES_PART}


class Caller(NamedTuple):
    """The ingress replica that makes a call."""

    actor_name: str
    model: str
    """What it tokenises for. During an update, some engines may hold another model."""
    epoch: int = 0
    """It goes up when the ingress gives up on a feed, so that no later call joins that feed."""


class GenerateCall(NamedTuple):
    """The argument of a replica's `generate`: the unfinished sequences of one answer."""

    requests: list[Request]
    streamed: bool
    failed_on: frozenset[str] = frozenset()
    """The replicas that lost this answer. If there are any, the queue's limit does not apply."""
    declined_by: frozenset[str] = frozenset()
    """The replicas that have just turned it away."""
    caller: Caller = Caller("", "")
    ticket: str = ""
    """This call's name on the feed. Another call for the same answer has another ticket."""
    parts: Parts | None = None
    """Those of the fingerprint of the engine that began the answer. No other may go on with it."""
    catch_up: CatchUp = CatchUp()
    """What trainers had asked for when the request came. A replica that is behind waits for it."""
    upload_bytes: int = 0
    """If it is not 0, the images have no data, and this much of their files will follow."""

    def began_under(self, parts: Parts) -> bool:
        """Whether an engine with these parts would have given the answer so far."""
        if not self.parts:
            return False
        if self.requests[0].images:
            return self.parts == parts
        return text_parts(self.parts) == text_parts(parts)


class FileSlice(NamedTuple):
    digest: bytes
    """That of the whole file."""
    content: bytes


class ImagePiece(NamedTuple):
    """The argument of a replica's `upload`: more of the files of a call that it has received."""

    replica: str
    caller: Caller
    ticket: str
    slices: list[FileSlice]


class Abort(NamedTuple):
    """On a feed's socket, it stands for cancelling the call that has this ticket."""

    ticket: str


class Invitation(NamedTuple):
    """Where a feed listens on its replica's node, and what its ingress must say there."""

    address: str
    secret: bytes


class FeedOpened(NamedTuple):
    """The call has become a feed, whose pieces follow. The replica did not look at the request."""

    replica: str
    parts: Parts
    invitation: Invitation | None = None
    has_peers: bool = True


class FeedMoved(NamedTuple):
    """It follows a feed's last piece. The later messages are on the socket."""


class Admitted(NamedTuple):
    replica: str
    parts: Parts


class WeightsNote(NamedTuple):
    """A replica whose weights can change says which an answer has, at admission and at a change."""

    version: str
    parts: Parts
    starts: dict[int, int] | None = None
    """At a change: how many tokens each unfinished sequence had by then."""


class QueueFull(NamedTuple):
    replica: str
    has_peers: bool
    """Whether there can be other replicas to try."""


class Unhealthy(NamedTuple):
    """The replica did not look at the request, so the request is not to blame."""

    replica: str


class NotLoaded(NamedTuple):
    replica: str
    has_peers: bool
    cause: str


class OtherFingerprint(NamedTuple):
    replica: str


Refusal = QueueFull | Unhealthy | NotLoaded | OtherFingerprint


class ReplicaStatus(NamedTuple):
    max_model_len: int
    parts: Parts


class LoadReport(NamedTuple):
    version: str | None
    """Serve's version of the replica's deployment, which each edit changes."""
    failure: str | None
    """Why its model has not loaded."""


class ModelState(NamedTuple):
    """A model has a task if it is served, and a failure if it is not."""

    name: str
    task: Task | None = None
    failure: str | None = None
