"""What an ingress tells every replica on a trainer's behalf."""

from pathlib import Path
from typing import NamedTuple

from dovetail_engine.protocol.lora import AdapterRef


class TryWeights(NamedTuple):
    """Say whether a snapshot could take the place of the weights."""

    folder: Path
    digest: str


class TryAdapter(NamedTuple):
    adapter: AdapterRef


class CatchUp(NamedTuple):
    """Reply once this state of the run, or a later one, is in force."""

    run: str = ""
    serial: int = 0


class ResetCaches(NamedTuple):
    recompute: bool


Order = TryWeights | TryAdapter | CatchUp | ResetCaches


class OrderResult(NamedTuple):
    problem: str | None = None
