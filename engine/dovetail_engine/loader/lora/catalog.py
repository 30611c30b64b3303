"""The adapters that requests can name."""

import functools
import hashlib
import os
from pathlib import Path

from huggingface_hub.utils import disable_progress_bars

from dovetail_engine.loader import hub
from dovetail_engine.protocol.errors import ModelError, RequestError
from dovetail_engine.protocol.lora import BAD_ADAPTER, AdapterRef
from dovetail_engine.protocol.options import EngineOptions, named_adapters

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def refusal(name: str, cause: object) -> RequestError:
    return RequestError(f"The adapter {name} cannot be loaded: {cause}", "model", BAD_ADAPTER)


def unreadable(name: str, error: OSError) -> RequestError:
    file = Path(error.filename or WEIGHTS).name
    return refusal(name, f"{file} cannot be read: {error.strerror}.")


def fetch_adapter(source: str, revision: str | None) -> Path:
    with disable_progress_bars():
        return hub.fetch(source, revision, [CONFIG, WEIGHTS])


def content_digest(config: bytes, weights: Path) -> str:
    with weights.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(hashlib.sha256(config).digest())
    return digest.hexdigest()


@functools.lru_cache(4096)
def _digest_of(folder: Path, versions: tuple[object, ...]) -> str:
    """`versions` changes with the files, so that they are read again."""
    return content_digest((folder / CONFIG).read_bytes(), folder / WEIGHTS)


def _current_digest(name: str, folder: Path) -> str:
    try:
        files = [(folder / file).stat() for file in (CONFIG, WEIGHTS)]
        return _digest_of(folder, tuple((f.st_ino, f.st_size, f.st_ctime_ns) for f in files))
    except OSError as error:
        raise unreadable(name, error) from None


class AdapterCatalog:
    """A name stands for what its files hold now, so replacing them needs no restart."""

    def __init__(self, options: EngineOptions) -> None:
        self._sources = named_adapters(options.lora_modules)
        self._folders = {name: fetch_adapter(place, None) for name, place in self._sources.items()}
        self._root = Path(options.lora_dir).expanduser() if options.lora_dir else None
        if self._root and not self._root.is_dir():
            raise ModelError(f"lora_dir, {options.lora_dir}, is not a folder.")

    @property
    def listed(self) -> list[AdapterRef]:
        """Those of `lora_modules`."""
        return [*filter(None, map(self.find, self._sources))]

    def names(self) -> list[str]:
        found = sorted(self._root.iterdir()) if self._root and self._root.is_dir() else []
        return [*dict.fromkeys([*self._sources, *(f.name for f in found if f.name in self)])]

    def __contains__(self, name: str) -> bool:
        return name in self._sources or self._subfolder(name) is not None

    def find(self, name: str) -> AdapterRef | None:
        """This may read the adapter's files."""
        if folder := self._folders.get(name):
            # A snapshot's folder is named after its commit.
            return AdapterRef(name, self._sources[name], folder.name, _current_digest(name, folder))
        if folder := self._subfolder(name):
            return AdapterRef(name, str(folder), None, _current_digest(name, folder))
        return None

    def _subfolder(self, name: str) -> Path | None:
        """Only a plain name of a folder in `lora_dir` counts, and no link that leads out of it."""
        if not (self._root and name.isprintable()) or name[:1] in ("", ".") or os.sep in name:
            return None
        try:
            folder = (self._root / name).resolve()
            inside = self._root.resolve() in folder.parents
            return folder if inside and (folder / CONFIG).is_file() else None
        except (OSError, RuntimeError):  # The name is too long, or it is a loop of links.
            return None
