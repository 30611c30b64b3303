"""Asks the sampler for the ids that each token is drawn from."""

from dovetail_engine.protocol.sampling import SamplingMetadata
from dovetail_engine.sampling.rules.base import Rule


class ReportSamplingMask(Rule):
    """It edits no logit, so it changes no token."""

    stateful = False

    def edit(self, metadata: SamplingMetadata) -> None:
        metadata.sampling_mask = True
