"""The output of `dovetail batch`: a line for each request, appended as it finishes."""

import contextlib
import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from dovetail_serve.cli.batching.fingerprints import Fingerprints, note_fingerprint
from dovetail_serve.cli.batching.lines import BatchError, DiskIndex, Json, parse_object, read_lines
from dovetail_serve.cli.batching.requests import BatchRequest
from dovetail_serve.cli.batching.results import is_answer, is_error, is_torn


@dataclass
class Totals:
    answers: int = 0
    errors: int = 0
    repeated: int = 0
    """How many of the answers have the `custom_id` of an earlier one."""


def _open_locked(path: Path) -> BinaryIO:
    while True:
        file = path.open("ab")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise BatchError(f"Another dovetail batch is writing to {path}.") from None
        if os.path.samestat(os.fstat(file.fileno()), path.stat()):
            return file
        file.close()  # Another run replaced the file between the opening and the lock.


class ResultFile:
    """It goes on from what a file holds. A kill at any moment leaves at most one torn last line."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._ids = DiskIndex()
        self._untidy = False
        self.totals = Totals()
        """Those of the file, once its failures have been dropped."""
        self.fingerprints: Fingerprints = {}
        """Those of the answers of earlier runs."""
        with self._explaining():
            if path.exists() and not path.is_file():
                raise BatchError(f"{path} must be a plain file, so that a later run can go on.")
            self._file = _open_locked(path)
        try:
            for _, result in self._answers():
                self._note(result)
        except BaseException:
            self._file.close()
            raise

    def has(self, request: BatchRequest) -> bool:
        known = self._ids.get(request.custom_id) if request.custom_id else None
        if known not in (None, request.id):
            raise BatchError(
                f"{self._path} holds an answer to {request.custom_id!r:.80}, but line "
                f"{request.line} has changed since. Delete that answer, or name another output."
            )
        return known is not None

    def drop_failures(self) -> None:
        """Remove error results and a torn last line, whose requests are then run again."""
        if not self._untidy:
            return
        target = self._path.resolve()
        with self._explaining(), contextlib.ExitStack() as undo:
            descriptor, name = tempfile.mkstemp(prefix=".dovetail-batch-", dir=target.parent)
            scratch = Path(name)
            undo.callback(scratch.unlink, missing_ok=True)
            file = undo.enter_context(os.fdopen(descriptor, "ab"))
            fcntl.flock(file, fcntl.LOCK_EX)  # No other run may find it unlocked under its name.
            file.writelines(text.rstrip().encode() + b"\n" for text, _ in self._answers())
            file.flush()
            os.fsync(descriptor)
            shutil.copymode(target, scratch)
            scratch.replace(target)
            undo.pop_all()
        self._file.close()
        self._file = file

    def write(self, result: Json) -> None:
        with self._explaining():
            self._file.write(json.dumps(result).encode() + b"\n")
            self._file.flush()
        if result["error"]:
            self.totals.errors += 1
        else:
            self.totals.answers += 1

    def close(self) -> None:
        with self._explaining(), self._file:
            os.fsync(self._file.fileno())

    def _note(self, answer: Json) -> None:
        known = self._ids.get(answer["custom_id"])
        # Of two answers to different requests under one name, at most one is the line's.
        self._ids.put(answer["custom_id"], answer["id"] if known in (None, answer["id"]) else "")
        self.totals.answers += 1
        self.totals.repeated += known is not None
        note_fingerprint(self.fingerprints, answer)

    def _answers(self) -> Iterator[tuple[str, Json]]:
        for number, text in read_lines(self._path):
            try:
                result = parse_object(text)
            except ValueError:
                result = {}
            if is_answer(result):
                self._untidy |= not text.endswith("\n")
                yield text, result
            elif is_error(result) or is_torn(text):
                self._untidy = True
            else:
                problem = f"Line {number} of {self._path} is not a result of dovetail batch"
                raise BatchError(f"{problem}, so the file is left alone.")

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise BatchError(f"Cannot write {self._path}: {error.strerror}.") from None
