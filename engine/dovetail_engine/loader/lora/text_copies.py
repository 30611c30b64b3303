"""Private copies of adapters' tokenizer files, which no writer can change under a reader."""

import hashlib
import shutil
import tempfile
import threading
import weakref
from collections.abc import Mapping
from pathlib import Path

from dovetail_engine.loader.lora.files import check_json


class TextCopies:
    """Equal files share one folder, which lasts as long as this object."""

    def __init__(self) -> None:
        self._folders: dict[str, Path] = {}
        self._writing = threading.Lock()

    def add(self, contents: Mapping[str, bytes]) -> str:
        """Keep these files, and return their digest, which is empty if there are none."""
        hashes = [(name, hashlib.sha256(content).hexdigest()) for name, content in contents.items()]
        digest = hashlib.sha256(repr(hashes).encode()).hexdigest() if hashes else ""
        with self._writing:
            if digest not in self._folders:
                check_json(contents)
                self._folders[digest] = self._write(contents)
        return digest

    def folder(self, digest: str) -> Path:
        return self._folders[digest]

    def _write(self, contents: Mapping[str, bytes]) -> Path:
        folder = Path(tempfile.mkdtemp(prefix="dovetail-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        for name, content in contents.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
        return folder
