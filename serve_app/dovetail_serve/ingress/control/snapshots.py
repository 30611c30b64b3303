"""Copies what a trainer has saved, so that it may delete or overwrite its own files at any time."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from dovetail_engine.fingerprint import digest_files
from dovetail_engine.loader import quantisation_files
from dovetail_engine.loader.lora import files as lora_files
from dovetail_engine.loader.weight_files import safetensors_files
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.fingerprint import digest_of
from dovetail_serve.cluster.training.state import OWN_FOLDER

_DESCRIPTIONS = ("config.json", "*.index.json", *quantisation_files.FILES)


class FolderSnapshot(NamedTuple):
    folder: Path
    """It is named after its content."""
    digest: str
    """That of its tensors' files."""


class TrainerFolder:
    """A folder in `weight_update_dir`. No file is read through a link that leads out of that."""

    def __init__(self, root: Path, path: str) -> None:
        """A relative `path` starts at `root`, which has no links in it."""
        self._root = root
        self.path = self._inside(root / path, "The path")
        if not self.path.is_dir():
            raise ModelError("It is not a folder.")

    def copy_checkpoint(self, into: Path) -> str:
        """Returns the digest of the tensors' files."""
        self._copy((path for name in _DESCRIPTIONS for path in self.path.glob(name)), into)
        return self._copy(safetensors_files(self.path, described_in=into), into)

    def copy_adapter(self, into: Path) -> str:
        self._copy([self.path / lora_files.CONFIG, *lora_files.text_files(self.path)], into)
        digest = self._copy([self.path / lora_files.WEIGHTS], into)
        lora_files.check_complete(into)
        return digest

    def _inside(self, path: Path, noun: str) -> Path:
        own = self._root / OWN_FOLDER
        try:
            resolved = Path(os.path.realpath(path))
            if not resolved.is_relative_to(self._root) or resolved.is_relative_to(own):
                raise ModelError(f"{noun} leads outside weight_update_dir.")
            resolved.stat()
        except OSError as error:
            raise ModelError(f"{noun} cannot be read: {error.strerror}.") from None
        except ValueError:
            raise ModelError(f"{noun} is not a valid one.") from None
        return resolved

    def _copy(self, paths: Iterable[Path], into: Path) -> str:
        names = [path.relative_to(self.path) for path in paths]
        sources = [self._inside(self.path / name, f"The file {name}") for name in names]
        for name, source in zip(names, sources, strict=True):
            if not source.is_file():
                raise ModelError(f"{name} is not a plain file.")
            (into / name).parent.mkdir(parents=True, exist_ok=True)
            (into / name).touch()
        before = [*map(_stamp, sources)]
        digest = digest_files(sources, [into / name for name in names])
        if [*map(_stamp, sources)] != before:
            raise ModelError("Its files are still being written.")
        return digest


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def take_snapshot(parent: Path, fill: Callable[[Path], str]) -> FolderSnapshot:
    """`fill` writes into an empty folder, and returns the digest of the tensors' files."""
    with _draft_in(parent) as draft:
        digest = fill(draft)
        files = sorted(path for path in draft.rglob("*") if path.is_file())
        texts = [path for path in files if path.suffix != ".safetensors"]
        names = [path.relative_to(draft) for path in files]
        folder = parent / digest_of([digest, digest_files(texts), names])[:24]
        if not folder.exists():
            draft.rename(folder)
    return FolderSnapshot(folder, digest)


def drop_from_page_cache(parent: Path) -> None:
    """The replicas have read these files, so the next copy can have their memory."""
    for path in parent.rglob("*.safetensors"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def remove_snapshots(parent: Path, but: Collection[str]) -> None:
    for folder in parent.iterdir():
        if folder.name not in but:
            shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _draft_in(parent: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=parent) as holder:
        draft = Path(holder) / "draft"  # Unlike its holder, others can read it.
        draft.mkdir()
        try:
            yield draft
        except ModelError as error:
            raise ModelError(str(error).replace(f"{draft}/", "")) from None
