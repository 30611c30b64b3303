"""The engine deployment: one engine, stepping on its own thread, behind Serve's event loop."""

import asyncio
import dataclasses
from collections.abc import AsyncIterator

from prometheus_client import Metric
from ray import serve

from dovetail_engine import machine
from dovetail_engine.errors import RequestError
from dovetail_engine.metrics import EngineMetrics
from dovetail_engine.request import Output, Request
from dovetail_serve.cluster.mailbox import Mailbox
from dovetail_serve.cluster.messages import Admitted, QueueFull, Status
from dovetail_serve.logs import log_to_stderr
from dovetail_serve.settings import Settings

_UNSTREAMED_INTERVAL_S = 0.5


class EngineReplica:
    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        # Imported here, so that the process that builds the application needs no torch.
        from dovetail_engine.loading import load_engine
        from dovetail_engine.model.checkpoint import Checkpoint
        from dovetail_engine.stepper import Stepper

        log_to_stderr()
        self._name = serve.get_replica_context().replica_id.unique_id
        threads = settings.threads or max(1, machine.available_cores() // settings.max_replicas)
        options = dataclasses.replace(settings.engine_options(), threads=threads)
        metrics = EngineMetrics(settings.model_names[0], self._name)
        self._engine = await asyncio.to_thread(
            lambda: load_engine(Checkpoint(settings.model, settings.revision), options, metrics)
        )
        self._limit = self._engine.capacity.max_batch_size + settings.max_queued_requests
        self._unfinished = 0
        self._mailboxes: dict[str, Mailbox[Output]] = {}
        loop = asyncio.get_running_loop()
        self._stepper = Stepper(
            self._engine,
            deliver=lambda outputs: loop.call_soon_threadsafe(self._sort, outputs),
            on_failure=lambda error: loop.call_soon_threadsafe(self._fail_all, error),
        )

    async def generate(
        self, requests: list[Request], streamed: bool
    ) -> AsyncIterator[Admitted | QueueFull | RequestError | list[Output]]:
        """The verdict on one answer's sequences, then their outputs, all that are ready."""
        self.check_health()
        if self._unfinished >= self._limit:
            yield QueueFull()
            return
        request_id, left = requests[0].id, len(requests)
        mailbox = self._mailboxes[request_id] = Mailbox[Output]()
        self._unfinished += left
        try:
            try:
                prepared = await asyncio.to_thread(lambda: [*map(self._engine.prepare, requests)])
            except RequestError as error:
                yield error
                return
            self._sort([output for _, folded in prepared for output in folded])
            self._stepper.add([sequence for sequence, _ in prepared])
            yield Admitted(self._name)
            while left:
                if not streamed:
                    await mailbox.wait_for_urgent(_UNSTREAMED_INTERVAL_S)
                outputs = await mailbox.collect()
                finished = sum(output.finish_reason is not None for output in outputs)
                left, self._unfinished = left - finished, self._unfinished - finished
                yield outputs
        finally:
            del self._mailboxes[request_id]
            self._unfinished -= left
            if left:
                self._stepper.abort(request_id)

    async def status(self) -> Status:
        self.check_health()
        return Status(self._engine.capacity.max_model_len)

    async def metrics(self) -> list[Metric]:
        return list(self._engine.metrics.registry.collect())

    def check_health(self) -> None:
        if self._stepper.failure:
            raise RuntimeError("The step loop failed.") from self._stepper.failure

    def _sort(self, outputs: list[Output]) -> None:
        for output in outputs:
            if (mailbox := self._mailboxes.get(output.request_id)) is not None:
                mailbox.post(output, urgent=output.finish_reason is not None)

    def _fail_all(self, error: Exception) -> None:
        for mailbox in self._mailboxes.values():
            mailbox.fail(RuntimeError(f"The step loop failed: {error!r}"))
