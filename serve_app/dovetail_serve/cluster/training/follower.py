"""Brings one replica to its run's state, and holds answers back while the weights change."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dovetail_engine.protocol.errors import PAUSED, ModelError, RequestError
from dovetail_engine.protocol.outputs import EngineOutput
from dovetail_engine.protocol.weights import WeightUpdate
from dovetail_serve.cluster.feed import Feed
from dovetail_serve.cluster.messages import GenerateCall, WeightsNote
from dovetail_serve.cluster.training.orders import (
    CatchUp,
    Order,
    OrderResult,
    ResetCaches,
    TryAdapter,
    TryWeights,
)
from dovetail_serve.cluster.training.state import PublishedWeights, StateStore, TrainingState

if TYPE_CHECKING:
    from dovetail_engine.core.engine import Engine
    from dovetail_engine.core.engine_thread import EngineThread
    from dovetail_engine.core.sequence import Sequence
    from dovetail_engine.identity import EngineIdentity

log = logging.getLogger(__name__)

_POLL_S = 1.0
"""The state is read this often unasked, in case an ingress died before it could tell of it."""
UNSEEN_S = 60.0
"""How long a network file system may take to show a state that an ingress has written."""


@dataclass(slots=True)
class _Entered:
    """An answer that has passed the gate. It has no sequences while it is being prepared."""

    sequences: "list[Sequence] | None" = None


class StateFollower:
    """It runs on the replica's event loop. An answer calls `enter`, `prepared` and `leave`."""

    def __init__(
        self,
        store: StateStore,
        engine: "Engine",
        identity: "EngineIdentity",
        thread: "EngineThread",
        deliver: Callable[[list[EngineOutput]], None],
        fail: Callable[[str], None],
    ) -> None:
        self.parts = identity.first_parts
        self._store = store
        self._engine = engine
        self._identity = identity
        self._thread = thread
        self._deliver = deliver
        self._fail = fail
        self._target = TrainingState()
        self._reached = -1
        """The serial of the last state that was wholly in force."""
        self._weights = PublishedWeights()
        self._frozen = False
        self._writing = False
        self._stale_since: float | None = None
        self._entered: dict[tuple[str, Feed], _Entered] = {}
        """By ticket and feed."""
        self._due = asyncio.Event()
        self._progress = asyncio.get_running_loop().create_future()
        """This is done, and replaced, whenever a waiter may have something new to see."""
        self._following = asyncio.create_task(self._follow())

    async def start(self) -> None:
        """Wait until the replica has the run's current weights."""
        while self._reached < 0:
            await self._wait()

    def stop(self) -> None:
        self._following.cancel()

    async def obey(self, order: Order) -> OrderResult:
        try:
            match order:
                case TryWeights(folder, digest):
                    update = await asyncio.to_thread(self._identity.read_update, folder, digest)
                    await self._between_steps(lambda: self._engine.check_weights(update))
                case TryAdapter(adapter):
                    await asyncio.to_thread(self._engine.intake.read_adapter, adapter)
                case ResetCaches(recompute):
                    await self._between_steps(lambda: self._engine.reset_caches(recompute))
                case CatchUp():
                    await self._see(order)
                    while order.run == self._store.run and self._reached < order.serial:
                        await self._wait()
        except (ModelError, RequestError) as error:
            return OrderResult(str(error))
        return OrderResult()

    async def enter(self, job: GenerateCall, feed: Feed, ended: asyncio.Future[bool]) -> None:
        """Wait until the answer may begin, or until it has `ended`."""
        await self._see(job.catch_up)
        while not (ended.done() or self._lets_in(job)):
            await self._wait(ended)
        self._entered[job.ticket, feed] = _Entered()

    def prepared(self, job: GenerateCall, feed: Feed, sequences: "list[Sequence]") -> None:
        """Call this just before the sequences go to the engine's thread."""
        self._entered[job.ticket, feed].sequences = sequences
        feed.note_weights(job.ticket, WeightsNote(self._weights.version, self.parts))
        self._look_again()

    def leave(self, job: GenerateCall, feed: Feed) -> None:
        if self._entered.pop((job.ticket, feed), None):
            self._look_again()

    def _lets_in(self, job: GenerateCall) -> bool:
        target = self._target
        if self._writing or self._reached < 0:
            return False
        if job.began_under(self.parts):  # It has lost its replica, and counts as running already.
            return True
        if target.pause in ("abort", "wait"):
            raise RequestError("A trainer has paused generation. Try again.", None, PAUSED)
        return target.pause is None and target.weights == self._weights

    def _look_again(self) -> None:
        if self._reached < self._target.serial:
            self._due.set()

    async def _see(self, wanted: CatchUp) -> None:
        """Wait until that state has been read. During an edit, its run may be another one."""
        deadline = time.monotonic() + UNSEEN_S
        while wanted.run == self._store.run and self._target.serial < wanted.serial:
            await self._read()
            self._due.set()
            if self._target.serial >= wanted.serial:
                return
            if time.monotonic() > deadline:
                message = "A replica cannot see the ingress's files. All nodes must share them in"
                raise RequestError(f"{message} weight_update_dir.", None, PAUSED)
            await asyncio.sleep(0.05)

    async def _read(self) -> None:
        try:
            state = await asyncio.to_thread(self._store.read)
        except OSError as error:  # An answer that needs a later state waits for it.
            log.warning("The state in weight_update_dir cannot be read: %s", error)
            return
        if state.serial > self._target.serial:
            self._target = state

    async def _wait(self, *others: asyncio.Future[bool]) -> None:
        if self._following.done():
            raise RuntimeError("This replica could not follow its trainer. Its log has the cause.")
        awaited: list[asyncio.Future] = [self._progress, self._following, *others]
        await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED)

    async def _follow(self) -> None:
        try:
            while True:
                self._due.clear()
                await self._read()
                await self._advance(self._target)
                self._progress.set_result(None)
                self._progress = asyncio.get_running_loop().create_future()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_S):
                        await self._due.wait()
        except Exception as error:
            log.exception("An update failed.")
            self._fail(f"could not take new weights: {error}")

    async def _advance(self, target: TrainingState) -> None:
        """Do all that can be done for this state without waiting for answers."""
        if self._frozen != (frozen := target.pause == "keep"):
            await asyncio.wrap_future(self._thread.freeze(frozen))
            self._frozen = frozen
        if target.pause == "abort" and self._entered:
            await self._between_steps(lambda: self._deliver(self._engine.cut_off_all()))
        if target.weights.snapshot != self._weights.snapshot or self._writing:
            self._stale_since = self._stale_since or time.monotonic()
            preparing = any(each.sequences is None for each in self._entered.values())
            if preparing or (self._entered and not frozen) or not await self._write(target.weights):
                return
            self._engine.metrics.weight_update.set(time.monotonic() - self._stale_since)
        self._stale_since = None
        self._weights = target.weights
        self._engine.metrics.weight_version.set(target.weights.number)
        if not (self._entered and target.pause in ("abort", "wait")):
            self._reached = target.serial

    async def _write(self, weights: PublishedWeights) -> bool:
        """False means that later weights took the place of these files while they were read."""
        self._writing = True
        folder = self._store.weights_folder / weights.snapshot
        try:
            update = await asyncio.to_thread(self._identity.read_update, folder, weights.digest)
            carried = dict(self._entered)
            await self._between_steps(lambda: self._overwrite(update, weights.version, carried))
        except Exception:
            await self._read()
            if self._entered or self._target.weights.snapshot == weights.snapshot:
                raise
            self._due.set()
            return False
        self.parts = update.parts
        self._writing = False
        log.info("The weights are now those of update %d.", weights.number)
        return True

    def _overwrite(
        self, update: WeightUpdate, version: str, carried: dict[tuple[str, Feed], _Entered]
    ) -> None:
        """This runs on the engine's thread, so each note goes before its answer's next output."""
        self._engine.update_weights(update)
        for (ticket, feed), entered in carried.items():
            unfinished = [each for each in entered.sequences or () if not each.finished]
            if starts := {each.request.index: each.generated for each in unfinished}:
                feed.note_weights(ticket, WeightsNote(version, update.parts, starts))

    async def _between_steps(self, work: Callable[[], None]) -> None:
        await asyncio.wrap_future(self._thread.between_steps(work))
