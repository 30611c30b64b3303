"""`logit_bias`."""

from collections.abc import Mapping

import numpy as np

from dovetail_engine.decoding.plan import Change, RowPlan
from dovetail_engine.decoding.rules import Rule


class LogitBias(Rule):
    stateful = False

    def __init__(self, bias: Mapping[int, float]) -> None:
        self._change = Change(np.array([*bias], np.int32), shift=np.array([*bias.values()]))

    def edit(self, plan: RowPlan) -> None:
        plan.changes["bias"] = self._change
