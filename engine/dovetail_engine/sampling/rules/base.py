"""Rules decide, kernels do: a rule states edits from its own state, and never sees logits."""

from dovetail_engine.protocol.outputs import TokenEvent
from dovetail_engine.protocol.sampling import SamplingMetadata


class Rule:
    stateful = True
    """Whether its edits depend on the tokens so far."""

    def edit(self, metadata: SamplingMetadata) -> None:
        """State this rule's edits for the next position."""
        raise NotImplementedError

    def observe(self, event: TokenEvent) -> None:
        """Move on by one token. A rule's state never moves back."""
