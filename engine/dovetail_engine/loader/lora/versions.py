"""Follows an adapter's folder from one whole version to the next, while others write to it."""

import contextlib
import logging
import threading
import time
from pathlib import Path
from typing import NamedTuple

from dovetail_engine.loader.lora.files import (
    CONFIG,
    STALLED_S,
    WEIGHTS,
    changing,
    check_complete,
    content_digest,
    refusal,
    text_files,
    unreadable,
)
from dovetail_engine.loader.lora.text_copies import TextCopies
from dovetail_engine.protocol.errors import ModelError

log = logging.getLogger(__name__)

_SETTLED_S = 0.25
"""New files count once none has changed for this long, since they are written one by one."""
_GLANCE_S = 0.02
"""This is long enough in a folder that is replaced so often that it never settles."""
_GRACE_S = 1.0
"""How long a request waits for a folder that has gone, or for the rest of a first version."""


class _Stamp(NamedTuple):
    """This changes whenever a file does."""

    path: Path
    inode: int
    size: int
    changed_at: float


class AdapterVersion(NamedTuple):
    folder: Path
    stamps: list[_Stamp]
    digest: str
    text_digest: str


def _stamps(paths: list[Path]) -> list[_Stamp]:
    stamps = []
    for path in paths:
        with contextlib.suppress(OSError):
            status = path.stat()
            stamps.append(_Stamp(path, status.st_ino, status.st_size, status.st_ctime))
    return stamps


def _file_stamps(folder: Path) -> list[_Stamp]:
    return _stamps([folder / CONFIG, folder / WEIGHTS, *text_files(folder)])


def _age(folder: Path) -> float:
    """The seconds since the folder last changed, or since its parent did if it has gone."""
    stamps = _stamps([folder]) + _file_stamps(folder) or _stamps([folder.parent])
    latest = max((stamp.changed_at for stamp in stamps), default=0.0)
    return abs(time.time() - latest)  # A file server's clock may be ahead of ours.


def changed_lately(folder: Path) -> bool:
    return _age(folder) < STALLED_S


class AdapterVersions:
    """The latest whole version of one adapter. Any thread may ask for it."""

    def __init__(self, name: str, texts: TextCopies) -> None:
        self._name = name
        self._texts = texts
        self._latest: AdapterVersion | None = None
        self._reading = threading.Lock()
        self._missed_at: float | None = None
        self._warned = False

    def current(self, folder: Path) -> AdapterVersion:
        """What the folder holds, or what it last held if its files are half written.

        One caller waits for new files and hashes them. The others are told to try again, so that
        they hold no threads meanwhile.
        """
        self._missed_at = None
        latest = self._latest
        if latest and latest.stamps == _file_stamps(folder):
            return latest
        if not self._reading.acquire(blocking=False):
            raise changing(self._name)
        try:
            self._latest = self._read(folder)
            self._warned = False
            return self._latest
        except ModelError as error:
            return self._fall_back(folder, error)
        finally:
            self._reading.release()

    def may_return(self) -> bool:
        """Note that the folder has gone, and tell whether another may yet take its place."""
        self._missed_at = missed_at = self._missed_at or time.monotonic()
        if time.monotonic() - missed_at < _GRACE_S:
            return True
        self._latest = None  # Whatever takes its name later is a new adapter.
        return False

    def _fall_back(self, folder: Path, error: ModelError) -> AdapterVersion:
        if self._latest and changed_lately(folder):
            if not self._warned:
                log.warning("The adapter %s keeps its last version for now: %s", self._name, error)
            self._warned = True
            return self._latest
        if _age(folder) < _GRACE_S:
            raise changing(self._name) from None
        raise refusal(self._name, error) from None

    def _read(self, folder: Path) -> AdapterVersion:
        check_complete(folder)
        stamps = _settled_stamps(folder)
        check_complete(folder)
        try:
            digest = content_digest((folder / CONFIG).read_bytes(), folder / WEIGHTS)
            texts = {str(p.relative_to(folder)): p.read_bytes() for p in text_files(folder)}
        except OSError as error:
            raise unreadable(error) from None
        if stamps != _file_stamps(folder):
            raise changing(self._name)
        return AdapterVersion(folder, stamps, digest, self._texts.add(texts))


def _settled_stamps(folder: Path) -> list[_Stamp]:
    time.sleep(max(_SETTLED_S - _age(folder), 0))
    stamps = _file_stamps(folder)
    time.sleep(max(_GLANCE_S - _age(folder), 0))
    return stamps
