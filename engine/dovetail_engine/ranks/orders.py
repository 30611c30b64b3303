"""What the first rank tells the others to do. It also sends them the control commands."""

from typing import NamedTuple

import numpy as np

from dovetail_engine.protocol.step import SchedulerOutput


class RunLayers(NamedTuple):
    step: SchedulerOutput
    activations: np.ndarray | None
    """The bytes that the stage before gave, if there is one."""
    drafts: bool
    """Whether this is a pass of the multi-token head."""


class RunHead(NamedTuple):
    """Multiply so many rows of final states, which the first rank broadcasts."""

    rows: int
    screened: bool


class EndWarmUp(NamedTuple):
    """The first rank has run every kernel."""
