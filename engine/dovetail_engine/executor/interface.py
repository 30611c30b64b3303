"""The only door to a device. All that passes through it is plain data."""

from typing import Protocol

from dovetail_engine.control import Command, Result
from dovetail_engine.protocol.step import (
    DraftInput,
    ModelOutput,
    SamplingInput,
    SchedulerOutput,
    TowerInput,
    TowerOutput,
)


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

    def draft(self, inputs: DraftInput) -> ModelOutput:
        """Run the model that drafts, and wait for its tokens, which come back as `drafts`.

        With no `rows`, the pass is only queued. It may come between a `sample` and its `collect`.
        """

    def run_tower(self, inputs: TowerInput) -> TowerOutput:
        """Work on an image's tile for a while. It may come wherever `control` may."""

    def control(self, command: Command[Result]) -> list[Result]:
        """Run a command on every worker, and return their results in the order of the stages.

        It takes effect after the steps that have been started, and those can still be collected.
        It must not come between a step's `execute` and its `sample`. If it fails on any worker, it
        is still run on the others, and then a `CommandError` is raised.
        """

    def cancel(self, request_id: str) -> None:
        """Allow a step in flight to skip a request's draws. Any thread may call this."""
