"""The executor for a model that is whole in this process."""

from dovetail_engine.control import Command, Result, results_of
from dovetail_engine.protocol.step import (
    DraftInput,
    ModelOutput,
    SamplingInput,
    SchedulerOutput,
    TowerInput,
    TowerOutput,
)
from dovetail_engine.worker.handlers import run_command
from dovetail_engine.worker.sampler import Pending
from dovetail_engine.worker.worker import ForwardPass, Worker


class LocalExecutor:
    max_in_flight = 1
    can_resample = True

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self._forward: ForwardPass | None = None
        self._draws: Pending | None = None

    def execute(self, step: SchedulerOutput) -> None:
        self._forward = self.worker.execute(step, overlap=True)

    def sample(self, inputs: SamplingInput) -> None:
        assert self._forward is not None
        self._draws = self.worker.sample(self._forward, inputs)

    def collect(self) -> ModelOutput:
        assert self._draws is not None
        return self._draws()

    def resample(self, inputs: SamplingInput, open_rows: list[int]) -> ModelOutput:
        assert self._forward is not None
        return self.worker.sample(self._forward, inputs, open_rows)()

    def draft(self, inputs: DraftInput) -> ModelOutput:
        return self.worker.draft(inputs)

    def run_tower(self, inputs: TowerInput) -> TowerOutput:
        return self.worker.run_tower(inputs)

    def control(self, command: Command[Result]) -> list[Result]:
        if self._forward:
            self.worker.seconds(self._forward)  # A command may write to what that pass reads.
        return results_of(command, [run_command(command, self.worker)])

    def cancel(self, request_id: str) -> None:
        self.worker.cancel(request_id)
