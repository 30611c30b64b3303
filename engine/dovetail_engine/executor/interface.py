"""All that the step loop knows of the model and of where it runs."""

from typing import Protocol

from dovetail_engine.protocol.step import ModelOutput, SamplingInput, SchedulerOutput


class Executor(Protocol):
    """A step is `execute`, then `sample`, and later `collect`. Steps finish in order.

    Under `async_scheduling`, the next step's `execute` may come before this one's `collect`.
    """

    max_in_flight: int
    """How many steps can be started before the oldest must be collected."""
    can_resample: bool

    def execute(self, step: SchedulerOutput) -> None:
        """Start a forward pass."""

    def sample(self, inputs: SamplingInput) -> None:
        """Say what to draw from it. This call is separate so that rules can work beside a GPU."""

    def collect(self) -> ModelOutput:
        """Wait for the oldest step."""

    def resample(self, inputs: SamplingInput, open_rows: list[int]) -> ModelOutput:
        """Draw more from the step just collected. Its timings are those of the step so far.

        `open_rows` are all the rows that this call or a later one for the step may draw from.
        """

    def cancel(self, request_id: str) -> None:
        """Allow a step in flight to skip a request's draws. Any thread may call this."""
