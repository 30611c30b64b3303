"""The executor for a model that is whole in this process."""

from dovetail_engine.protocol.step import ModelOutput, SamplingInput, SchedulerOutput
from dovetail_engine.worker.sampler import Sampler
from dovetail_engine.worker.worker import Worker


class LocalExecutor:
    max_in_flight = 1
    can_resample = True

    def __init__(self, worker: Worker) -> None:
        self.worker = worker

    def execute(self, step: SchedulerOutput) -> None:
        self.worker.execute(step)

    def sample(self, inputs: SamplingInput) -> None:
        self._pending = self.worker.sample(inputs)

    def collect(self) -> ModelOutput:
        return self._pending()

    def resample(self, inputs: SamplingInput, open_rows: list[int]) -> ModelOutput:
        return self.worker.sample(inputs, open_rows)()

    def cancel(self, request_id: str) -> None:
        if isinstance(self.worker.sampler, Sampler):
            self.worker.sampler.cancelled.add(request_id)
