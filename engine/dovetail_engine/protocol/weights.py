"""New weights for a running model, as its workers get them."""

from dataclasses import dataclass
from pathlib import Path

from dovetail_engine.protocol.fingerprint import Parts


@dataclass(frozen=True)
class WeightUpdate:
    folder: Path
    """Every worker reads it, so nothing may change it until the update has ended."""
    parts: Parts
    """The engine's parts of the fingerprint, once it has these weights."""
