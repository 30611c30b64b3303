"""A rule states edits from its own state and never sees logits. The kernels apply the edits."""

from dovetail_engine.protocol.outputs import TokenEvent
from dovetail_engine.protocol.sampling import SamplingMetadata


class Rule:
    stateful = True
    """Whether its edits depend on the tokens so far."""

    def edit(self, metadata: SamplingMetadata) -> None:
        """States this rule's edits for the next position."""
        raise NotImplementedError

    def observe(self, event: TokenEvent) -> None:
        """Advances by one token. A rule's state is never rolled back."""
