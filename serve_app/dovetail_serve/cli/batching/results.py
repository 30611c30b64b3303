"""The output of `dovetail batch`: a line for each request, appended as it finishes."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from dovetail_serve.cli.batching.lines import (
    ID_PREFIX,
    BatchError,
    BatchRequest,
    DiskIndex,
    Json,
    parse_object,
    read_lines,
)
from dovetail_serve.ingress.errors import ApiError

_OPENING = f'{{"id": "{ID_PREFIX}'


def answered(request: BatchRequest, body: Json) -> Json:
    return {
        "id": request.id,
        "custom_id": request.custom_id,
        "seed": request.seed,
        "system_fingerprint": body.get("system_fingerprint"),
        "response": {"status_code": 200, "request_id": body.get("id"), "body": body},
        "error": None,
    }


def failed(request: BatchRequest, error: ApiError) -> Json:
    details = {"message": f"Line {request.line}: {error}", "param": error.param, "code": error.code}
    response = {"status_code": error.status, "request_id": None, "body": {"error": details}}
    return {
        "id": request.id,
        "custom_id": request.custom_id,
        "response": None if request.problem else response,
        "error": details | {"line": request.line},
    }


def _locked(path: Path, name: Path) -> BinaryIO:
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise BatchError(f"Another dovetail batch is writing to {name}.") from None
    return file


class ResultFile:
    """It goes on from what a file holds. A kill at any moment leaves at most one torn last line."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise BatchError(f"{path} must be a plain file, so that a later run can go on from it.")
        self._path, self._ids = path.resolve(), DiskIndex()
        self._file = _locked(self._path, path)
        self.fingerprints: dict[object, set[object]] = {}
        """Those of the answers, by the name of their model."""
        self._untidy = False
        for _, result in self._answers():
            self._ids.put(result["custom_id"], result["id"])
            self._note(result)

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
        tidy = self._path.with_name(f"{self._path.name}.tmp")
        file = _locked(tidy, self._path)
        file.truncate(0)
        file.writelines(text.rstrip().encode() + b"\n" for text, _ in self._answers())
        file.flush()
        os.fsync(file.fileno())
        shutil.copymode(self._path, tidy)
        tidy.replace(self._path)
        self._file.close()
        self._file = file

    def write(self, result: Json) -> None:
        self._file.write(json.dumps(result).encode() + b"\n")
        self._file.flush()
        if not result["error"]:
            self._note(result)

    def close(self) -> None:
        os.fsync(self._file.fileno())
        self._file.close()

    def _note(self, result: Json) -> None:
        model = result["response"]["body"].get("model")
        self.fingerprints.setdefault(model, set()).add(result.get("system_fingerprint"))

    def _answers(self) -> Iterator[tuple[str, Json]]:
        for number, text in read_lines(self._path):
            try:
                result = parse_object(text)
            except ValueError:
                result = {}
            unended = not text.endswith("\n")
            self._untidy |= unended or bool(result.get("error"))
            match result:
                case {"id": str(), "custom_id": str(), "error": None, "response": {"body": {}}}:
                    yield text, result
                case {"id": str(name), "error": {}} if name.startswith(ID_PREFIX):
                    pass
                case _ if not (unended and _OPENING.startswith(text[: len(_OPENING)])):
                    problem = f"Line {number} of {self._path} is not a result of dovetail batch"
                    raise BatchError(f"{problem}, so the file is left alone.")
