"""Runs an engine's step loop on a thread of its own."""

import functools
import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from dovetail_engine.control import Command, CommandError, Result
from dovetail_engine.core.engine import Engine
from dovetail_engine.core.sequence import Sequence
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.outputs import EngineOutput

log = logging.getLogger(__name__)


class EngineThread:
    """Any thread may call its methods. The callbacks are called on the stepping thread."""

    def __init__(
        self,
        engine: Engine,
        deliver: Callable[[list[EngineOutput]], object],
        on_failure: Callable[[Exception], object],
    ) -> None:
        self._engine = engine
        self._deliver = deliver
        self._on_failure = on_failure
        self._calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        """None ends the thread."""
        self._busy_since: float | None = None
        self._frozen = False
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    @property
    def stalled_for(self) -> float:
        """How many seconds the current step has taken so far."""
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    def add(self, sequences: list[Sequence]) -> None:
        self._calls.put(functools.partial(self._engine.add, sequences))

    def abort(self, sequences: list[Sequence], then: Callable[[], object] = lambda: None) -> None:
        """Give up on one answer's sequences. No output of theirs is delivered after `then`."""
        request_id = sequences[0].request.id
        self._calls.put(functools.partial(self._engine.abort, request_id))
        self._calls.put(then)
        self._engine.executor.cancel(request_id)

    def control(self, command: Command[Result]) -> Future[list[Result]]:
        """Run a command on every worker, before the next step. One that fails stops no request."""
        return self._submit(functools.partial(self._engine.control, command))

    def between_steps(self, work: Callable[[], Result]) -> Future[Result]:
        """Run `work` on the stepping thread, when no step is in flight and all is delivered."""

        def settle_and_work() -> Result:
            self._advance(self._engine.settle)
            return work()

        return self._submit(settle_and_work)

    def freeze(self, frozen: bool) -> Future[None]:
        """While it is frozen, it runs no step, and its sequences keep all that they have."""
        return self.between_steps(functools.partial(setattr, self, "_frozen", frozen))

    def _submit(self, work: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()

        def run() -> None:
            if not future.set_running_or_notify_cancel():
                return
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)
                if not isinstance(error, CommandError | ModelError):
                    raise

        self._calls.put(run)
        return future

    def stop(self) -> None:
        """Wait for the current step, and run no other. No callback is called after this."""
        self._calls.put(None)
        self._thread.join()

    def _run(self) -> None:
        try:
            while self._run_calls():
                self._advance(self._engine.step)
        except Exception as error:
            log.exception("The step loop failed.")
            self._on_failure(error)

    def _advance(self, step: Callable[[], list[EngineOutput]]) -> None:
        self._busy_since = time.monotonic()
        if outputs := step():
            self._deliver(outputs)
        self._busy_since = None

    def _run_calls(self) -> bool:
        """Do what has been asked, and wait until there is something to step. False means stop."""
        while self._frozen or not (self._engine.load and self._calls.empty()):
            if (call := self._calls.get()) is None:
                return False
            call()
        return True
