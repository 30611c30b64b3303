"""Adds a request's `logit_bias` to the logits."""

from collections.abc import Mapping

import numpy as np

from dovetail_engine.protocol.sampling import LogitChange, SamplingMetadata
from dovetail_engine.sampling.rules.base import Rule


class LogitBias(Rule):
    stateful = False

    def __init__(self, bias: Mapping[int, float]) -> None:
        self._change = LogitChange(np.array([*bias], np.int32), shift=np.array([*bias.values()]))

    def edit(self, metadata: SamplingMetadata) -> None:
        metadata.changes["bias"] = self._change
