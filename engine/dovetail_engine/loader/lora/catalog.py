"""The adapters that requests can name."""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path

from dovetail_engine.loader.lora.files import CONFIG, changing, fetch_adapter
from dovetail_engine.loader.lora.text_copies import TextCopies
from dovetail_engine.loader.lora.versions import AdapterVersions
from dovetail_engine.protocol.errors import ModelError, RequestError
from dovetail_engine.protocol.lora import AdapterRef
from dovetail_engine.protocol.options import EngineOptions, named_adapters

PushedAdapters = Callable[[], Mapping[str, Path]]
"""Gives the folder of each adapter that a trainer has loaded, by its name."""


class AdapterCatalog:
    """A name stands for what its files hold now, so replacing them needs no restart."""

    def __init__(self, options: EngineOptions, pushed: PushedAdapters = dict) -> None:
        self._pushed = pushed
        self._pushed_versions = functools.lru_cache(64)(self._new_versions)
        self._sources = named_adapters(options.lora_modules)
        self._folders = {
            name: fetch_adapter(source, None, with_text=True)
            for name, source in self._sources.items()
        }
        self._root = Path(options.lora_dir).expanduser() if options.lora_dir else None
        if self._root and not self._root.is_dir():
            raise ModelError(f"lora_dir, {options.lora_dir}, is not a folder.")
        self._texts = TextCopies()
        self._versions = {name: AdapterVersions(name, self._texts) for name in self.names()}
        for name in self._sources:
            # This gives each a version to fall back on. The engine reports one that is broken.
            with contextlib.suppress(RequestError):
                self.find(name)

    def names(self) -> list[str]:
        found = sorted(self._root.iterdir()) if self._root and self._root.is_dir() else []
        whole = [path.name for path in found if self._has_config(path.name)]
        return [*dict.fromkeys([*self._sources, *self._pushed(), *whole])]

    def sources(self) -> list[Path]:
        """The folders of all the adapters that there are now."""
        folders = (self._folders.get(name) or self._subfolder(name) for name in self.names())
        return [folder for folder in folders if folder]

    def __contains__(self, name: str) -> bool:
        """This stays true for a moment while an adapter's folder is swapped for another."""
        if name in self._sources or name in self._pushed() or self._has_config(name):
            return True
        versions = self._versions.get(name)
        return bool(versions and (self._subfolder(name) or versions.may_return()))

    def find(self, name: str) -> AdapterRef | None:
        """This may read the adapter's files. See `retry.py` for when they are being replaced."""
        if pushed := self._pushed().get(name):
            return self.read_fixed(name, pushed)
        if name not in self:
            return None
        versions = self._versions.setdefault(name, AdapterVersions(name, self._texts))
        if folder := self._folders.get(name):
            version = versions.current(folder)
            commit = folder.name  # A snapshot's folder is named after its commit.
            return AdapterRef(
                name, self._sources[name], commit, version.digest, version.text_digest
            )
        if folder := self._subfolder(name):
            version = versions.current(folder)
            return AdapterRef(name, str(version.folder), None, version.digest, version.text_digest)
        raise changing(name)

    def read_fixed(self, name: str, folder: Path) -> AdapterRef:
        """The adapter in a folder that is whole, and never changes."""
        version = self._pushed_versions(name, folder).current(folder)
        return AdapterRef(name, str(folder), None, version.digest, version.text_digest)

    def folder(self, adapter: AdapterRef) -> Path:
        """The tokenizer's files of an adapter that `find` gave, as they were at that time.

        The folder never changes. It is empty if the adapter has no such files.
        """
        return self._texts.folder(adapter.text_digest)

    def _new_versions(self, name: str, folder: Path) -> AdapterVersions:
        return AdapterVersions(name, self._texts)

    def _has_config(self, name: str) -> bool:
        folder = self._subfolder(name)
        return folder is not None and os.access(folder / CONFIG, os.F_OK)

    def _subfolder(self, name: str) -> Path | None:
        """Only a plain name of a folder in `lora_dir` counts, and no link that leads out of it."""
        if not (self._root and name.isprintable()) or name[:1] in ("", ".") or os.sep in name:
            return None
        try:
            folder = (self._root / name).resolve()
            inside = self._root.resolve() in folder.parents
            return folder if inside and folder.is_dir() else None
        except (OSError, RuntimeError):  # The name is too long, or it is a loop of links.
            return None
