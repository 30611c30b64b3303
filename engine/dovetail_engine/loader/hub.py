"""Listing and fetching files, from a folder or from a repository on the hub."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
from huggingface_hub import HfFileSystem, list_repo_files, snapshot_download
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from dovetail_engine.protocol.errors import ModelError

log = logging.getLogger(__name__)


def _local_folder(model: str) -> Path | None:
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists() or model.startswith(("/", ".", "~")):
        raise ModelError(f"The model folder {model} does not exist.")
    return None


@contextlib.contextmanager
def _explaining(model: str) -> Iterator[None]:
    try:
        yield
    except GatedRepoError as error:
        raise ModelError(f"{model} is gated: accept its terms and set HF_TOKEN.") from error
    except RepositoryNotFoundError as error:
        raise ModelError(
            f"{model} is neither a folder nor a model on the hub. If it is private, set HF_TOKEN."
        ) from error
    except Exception as error:  # The hub's client lets its transport's errors through.
        reason = " ".join(str(error.__cause__ or error).split())
        raise ModelError(f"{model} is not a folder, and cannot be downloaded: {reason}") from error


def _files_under(folder: Path) -> list[str]:
    paths = [*folder.glob("*"), *folder.glob("*/*")]
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


def fetch(model: str, revision: str | None, patterns: list[str], nested: bool = False) -> Path:
    """A folder that holds the files which match. Those in sub-folders count only if `nested`."""
    if folder := _local_folder(model):
        return folder
    ignored = None if nested else ["*/*"]
    download = functools.partial(
        snapshot_download,
        model,
        revision=revision,
        allow_patterns=patterns,
        ignore_patterns=ignored,
    )
    with _explaining(model):
        try:
            return Path(str(download()))
        except Exception:
            # Given a commit, huggingface_hub 1.x does not turn to its cache by itself.
            with contextlib.suppress(OSError):
                return Path(str(download(local_files_only=True)))
            raise


def first_bytes(model: str, revision: str | None, name: str, count: int) -> bytes:
    """The start of a file on the hub. It is empty if the file is here, or is out of reach."""
    if _local_folder(model):
        return b""
    with contextlib.suppress(Exception):  # The download that follows reports the cause.
        if not huggingface_hub.try_to_load_from_cache(model, name, revision=revision):
            return HfFileSystem().cat_file(
                f"{model}/{name}", 0, count, revision=revision, block_size=count
            )
    return b""


def list_files(model: str, revision: str | None) -> list[str]:
    """If the hub is out of reach, these are the files that are cached."""
    if folder := _local_folder(model):
        return _files_under(folder)
    with _explaining(model):
        try:
            return list_repo_files(model, revision=revision)
        except Exception:
            with contextlib.suppress(OSError):
                cached = snapshot_download(
                    model, revision=revision, allow_patterns=[], local_files_only=True
                )
                return _files_under(Path(cached))
            raise


def resolve_commit(model: str, revision: str | None) -> str | None:
    """The commit that `revision` names now, or last named if the hub is out of reach.

    If neither is known, this is `revision` itself: the process that loads the model may have a
    cache or a token that this one lacks, and it reports the cause if it fails too.
    """
    try:
        if not _local_folder(model):
            return huggingface_hub.resolve_revision(model, revision=revision).resolved
    except huggingface_hub.errors.RevisionResolutionError:
        log.warning("The hub is out of reach, so %s is not pinned to a commit.", model)
    except Exception as error:  # The hub's client lets its transport's errors through.
        log.debug("%s is not pinned to a commit: %s", model, error)
    return revision
