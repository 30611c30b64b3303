"""A model's weights, adapters and pause, as a file that all of its processes read.

The file is the one truth, and replacing it is what commits a change. So an ingress or a replica
that starts later needs no other process to tell it anything. A run lasts from a model's deployment
to its deletion, and has this folder:

    <weight_update_dir>/.dovetail/<run>/
        state.json
        weights/<snapshot>/     the server's own copies, which never change
        adapters/<snapshot>/
"""

import asyncio
import contextlib
import fcntl
import os
import secrets
import shutil
import time
from collections.abc import AsyncIterator, Collection
from pathlib import Path
from typing import IO, Any, Literal

from pydantic import BaseModel, ConfigDict

from dovetail_engine.protocol.fingerprint import digest_of
from dovetail_serve.settings import Settings

OWN_FOLDER = ".dovetail"
FIRST_VERSION = "0"
"""The version of the weights that the settings name."""

PauseMode = Literal["abort", "wait", "keep"]

_ALIVE = "alive.lock"
_LOCK_POLL_S = 0.02
_ENDED_AFTER_S = 3600
"""A run that changed more recently may only be waiting for its processes to be restarted."""


class PublishedWeights(BaseModel):
    model_config = ConfigDict(frozen=True)

    snapshot: str = ""
    """This is empty for the weights that the settings name."""
    digest: str = ""
    number: int = 0
    """How many updates there have been."""
    version: str = FIRST_VERSION
    """The trainer's own name for them, or else their number."""


class TrainingState(BaseModel):
    model_config = ConfigDict(frozen=True)

    serial: int = 0
    """It goes up with each change."""
    weights: PublishedWeights = PublishedWeights()
    pause: PauseMode | None = None
    adapters: dict[str, str] = {}
    """Each one's snapshot, by its name."""
    retired: tuple[str, ...] = ()
    """The snapshots of the last adapters to be unloaded, which a failover may still need."""


def with_run(settings: Settings, running: Collection[str] = ()) -> Settings:
    """`running` are the runs of an application that is being edited.

    A run's name begins with a digest of the settings whose change ends it.
    """
    if not settings.weight_update_dir:
        return settings
    key = [settings.model_names[0], settings.model_at_revision, settings.weight_update_dir]
    prefix = f"{digest_of(key)[:8]}-"
    kept = (run for run in running if run.startswith(prefix))
    return settings.in_run(next(kept, prefix + secrets.token_hex(8)))


class StateStore:
    """Any thread may read. Only ingresses write, and they share a node."""

    def __init__(self, settings: Settings) -> None:
        assert settings.weight_update_dir
        self.run = settings.run
        self.root = Path(settings.weight_update_dir).expanduser().resolve()
        folder = self.root / OWN_FOLDER / self.run
        self.weights_folder = folder / "weights"
        self.adapters_folder = folder / "adapters"
        self._folder = folder
        self._file = folder / "state.json"
        self._last = b"", TrainingState()
        self._alive: IO[bytes] | None = None

    def read(self) -> TrainingState:
        last_text, state = self._last
        try:
            text = self._file.read_bytes()
        except FileNotFoundError:
            return state
        if text != last_text:
            state = TrainingState.model_validate_json(text)
            self._last = text, state
            self._mark_alive()
        return state

    def adapter_folders(self) -> dict[str, Path]:
        return {name: self.adapters_folder / each for name, each in self.read().adapters.items()}

    async def change(self, **fields: Any) -> TrainingState:
        """Commit new values of some fields. Values that it has already change nothing."""
        async with self.locked("state"):
            return await asyncio.to_thread(self._write, fields)

    @contextlib.asynccontextmanager
    async def locked(self, name: str) -> AsyncIterator[None]:
        """One caller at a time, over all ingresses. One that dies gives the lock up."""
        await asyncio.to_thread(self.create)
        with (self._folder / f"{name}.lock").open("ab") as file:
            while not _try_to_lock(file):
                await asyncio.sleep(_LOCK_POLL_S)
            yield

    def remove_ended_runs(self) -> None:
        """Delete the folders of runs that have no process left, and have long been unchanged."""
        for alive in (self.root / OWN_FOLDER).glob(f"*/{_ALIVE}"):
            with contextlib.suppress(OSError), alive.open("r+b") as file:
                idle_s = time.time() - alive.parent.stat().st_mtime
                if idle_s > _ENDED_AFTER_S and _try_to_lock(file):
                    shutil.rmtree(alive.parent)

    def remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def create(self) -> None:
        for folder in (self.weights_folder, self.adapters_folder):
            folder.mkdir(parents=True, exist_ok=True)
        self._mark_alive()

    def _mark_alive(self) -> None:
        """Hold a shared lock for as long as this process lives. A reader needs no more rights."""
        if self._alive is None:
            descriptor = os.open(self._folder / _ALIVE, os.O_RDONLY | os.O_CREAT, 0o666)
            self._alive = os.fdopen(descriptor, "rb")
            fcntl.flock(self._alive, fcntl.LOCK_SH)

    def _write(self, fields: dict[str, Any]) -> TrainingState:
        state = self.read()
        if state.model_copy(update=fields) == state:
            return state
        state = state.model_copy(update=fields | {"serial": state.serial + 1})
        draft = self._file.with_suffix(".new")
        draft.write_text(state.model_dump_json(), encoding="utf-8")
        draft.replace(self._file)
        return state


def _try_to_lock(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
