"""What an engine replica tells the ingress, besides outputs."""

from typing import NamedTuple


class Admitted(NamedTuple):
    replica: str


class QueueFull:
    pass


class Status(NamedTuple):
    max_model_len: int
