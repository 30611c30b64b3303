"""Carries out a trainer's calls for one model.

A change is copied, tried on the replicas, committed to the run's state, and then awaited on every
replica. Before the commit nothing has changed. After it, every replica takes the change by itself,
whatever dies.
"""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from dovetail_engine.fingerprint import digest_files
from dovetail_engine.loader.updates import NamedTensors, save_tensors
from dovetail_engine.loader.weight_files import SINGLE_FILE
from dovetail_engine.protocol.errors import ModelError, RequestError
from dovetail_serve.cluster.training.orders import (
    CatchUp,
    Order,
    OrderResult,
    ResetCaches,
    TryAdapter,
    TryWeights,
)
from dovetail_serve.cluster.training.state import PauseMode, PublishedWeights, TrainingState
from dovetail_serve.ingress.answer import REPLICA_WAIT_S
from dovetail_serve.ingress.catalog import Catalog, ServedModel
from dovetail_serve.ingress.control.snapshots import (
    TrainerFolder,
    drop_from_page_cache,
    remove_snapshots,
    take_snapshot,
)
from dovetail_serve.ingress.errors import ApiError

MAX_PUSHED_ADAPTERS = 1024
_RETIRED_ADAPTERS = 16


def find_trained(catalog: Catalog, name: str | None) -> ServedModel:
    """The model that a call is for. It need not be named if only one can be trained."""
    trained = [model for model in catalog.models if model.settings.run]
    if name or len(trained) > 1:
        model = catalog.find(name)
        trained = [model] if model.settings.run else []
    if not trained:
        message = "Trainers' routes are off. To turn them on, set weight_update_dir."
        raise ApiError(403, message, code="control_routes_off")
    return trained[0]


@contextlib.contextmanager
def _refusing(param: str, what: str) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise RequestError(f"Nothing was changed. {what}: {error}", param) from None
    except OSError as error:
        message = f"Nothing was changed. The files could not be copied: {error.strerror}."
        raise ApiError(500, message, param, "copy_failed") from None


class Controller:
    """It keeps nothing, so each call can have its own. Make it off the event loop."""

    def __init__(self, catalog: Catalog, name: str | None) -> None:
        self._catalog = catalog
        self.model = find_trained(catalog, name)
        self._service = self.model.open()
        assert self._service.store is not None
        self._store = self._service.store
        self._store.remove_ended_runs()

    async def state(self) -> TrainingState:
        return await asyncio.to_thread(self._store.read)

    async def update_weights(
        self, weights: str | NamedTensors, version: str | None, param: str
    ) -> PublishedWeights:
        """`weights` are a folder's path, or tensors. Errors name the field `param`."""
        store = self._store
        async with store.locked("weights"):
            try:
                with _refusing(param, "The weights cannot be loaded"):
                    fill = functools.partial(self._copy_weights, weights)
                    snapshot = await asyncio.to_thread(take_snapshot, store.weights_folder, fill)
                    published = (await self.state()).weights
                    if snapshot.folder.name != published.snapshot:
                        await self._try(TryWeights(*snapshot), snapshot.folder)
                        number = published.number + 1
                        published = PublishedWeights(
                            snapshot=snapshot.folder.name,
                            digest=snapshot.digest,
                            number=number,
                            version=str(number),
                        )
                if version is not None:
                    published = published.model_copy(update={"version": version})
                if not await self._commit(weights=published):
                    message = (
                        "A replica was lost during the update. The new weights stand, and its "
                        "replacement takes them before it serves. Repeat the call to confirm that."
                    )
                    raise ApiError(503, message, code="no_replica")
                return published
            finally:
                current = (await self.state()).weights.snapshot
                await asyncio.to_thread(remove_snapshots, store.weights_folder, [current])

    async def load_adapter(self, name: str, path: str, replace: bool) -> None:
        store = self._store
        async with self._changing_adapters() as state:
            await asyncio.to_thread(self._check_name, name, state)
            with _refusing("lora_path", "The adapter cannot be loaded"):
                folder = await asyncio.to_thread(TrainerFolder, store.root, path)
                snapshot = await asyncio.to_thread(
                    take_snapshot, store.adapters_folder, folder.copy_adapter
                )
                old = state.adapters.get(name)
                if old == snapshot.folder.name:
                    return
                if old and not replace:
                    problem = "is taken by another adapter. Unload that, or set load_inplace."
                    raise RequestError.for_field("lora_name", problem)
                order = await asyncio.to_thread(self._read_adapter, name, snapshot.folder)
                await self._try(order, snapshot.folder)
            await self._set_adapters(state, state.adapters | {name: snapshot.folder.name})

    async def unload_adapter(self, name: str) -> None:
        async with self._changing_adapters() as state:
            if name not in state.adapters:
                message = f"No adapter named {name!r:.200} has been loaded."
                raise ApiError(404, message, "lora_name", "model_not_found")
            others = {other: each for other, each in state.adapters.items() if other != name}
            await self._set_adapters(state, others)

    async def pause(self, mode: PauseMode, clear_cache: bool) -> None:
        await self._commit(pause=mode)
        if clear_cache:
            await self.reset_caches(recompute=True)

    async def resume(self) -> None:
        await self._commit(pause=None)

    async def reset_caches(self, recompute: bool) -> None:
        await self.model.feeds.order_all(ResetCaches(recompute))

    def _copy_weights(self, weights: str | NamedTensors, into: Path) -> str:
        drop_from_page_cache(self._store.weights_folder)
        if isinstance(weights, str):
            return TrainerFolder(self._store.root, weights).copy_checkpoint(into)
        save_tensors(weights, into, self._service.tied_head)
        return digest_files([into / SINGLE_FILE])

    def _check_name(self, name: str, state: TrainingState) -> None:
        for model in self._catalog.models:
            replaceable = model is self.model and name in state.adapters
            if name in model.settings.model_names or (model.has_adapter(name) and not replaceable):
                problem = "is taken by a model, or by an adapter that this route did not load."
                raise RequestError.for_field("lora_name", problem)
        if name not in state.adapters and len(state.adapters) >= MAX_PUSHED_ADAPTERS:
            problem = f"would pass the limit of {MAX_PUSHED_ADAPTERS} adapters. Unload one."
            raise RequestError.for_field("lora_name", problem)

    def _read_adapter(self, name: str, folder: Path) -> TryAdapter:
        processor = self._service.processor
        adapter = processor.adapters.read_fixed(name, folder)
        processor.with_adapter(adapter)  # This checks the tokenizer's files beside it.
        return TryAdapter(adapter)

    @contextlib.asynccontextmanager
    async def _changing_adapters(self) -> AsyncIterator[TrainingState]:
        async with self._store.locked("adapters"):
            try:
                yield await self.state()
            finally:
                state = await self.state()
                needed = {*state.adapters.values(), *state.retired}
                await asyncio.to_thread(remove_snapshots, self._store.adapters_folder, needed)

    async def _set_adapters(self, state: TrainingState, adapters: dict[str, str]) -> None:
        """A request names its adapter's files, so no replica needs to be told."""
        dropped = sorted({*state.adapters.values()} - {*adapters.values()})
        retired = (*state.retired, *dropped)[-_RETIRED_ADAPTERS:]
        await self._store.change(adapters=adapters, retired=retired)

    async def _try(self, order: Order, folder: Path) -> None:
        """Raise unless every replica accepts the snapshot in `folder`, and there is one."""
        feeds = self.model.feeds
        results = [result for result in await feeds.order_all(order) if result is not None]
        if not results:
            with contextlib.suppress(TimeoutError, RayError, RayServeException):
                async with asyncio.timeout(REPLICA_WAIT_S):
                    results += filter(None, [await feeds.order_one(order)])
        for result in results:
            if isinstance(result, OrderResult) and result.problem:
                raise ModelError(result.problem.replace(f"{folder}/", ""))
        if not results or any(isinstance(result, BaseException) for result in results):
            message = "Nothing was changed, because a replica was lost or none came. Try again."
            raise ApiError(503, message, code="no_replica")

    async def _commit(self, **fields: object) -> bool:
        """Change the state, and wait for every replica. False means that one was lost meanwhile."""
        state = await self._store.change(**fields)
        results = await self.model.feeds.order_all(CatchUp(self._store.run, state.serial))
        for result in results:
            if isinstance(result, OrderResult) and result.problem:
                raise ApiError(503, result.problem, code="no_replica")
        return not any(isinstance(result, BaseException) for result in results)
