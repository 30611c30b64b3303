"""Says which of a folder's files hold the weights. Importing this does not import torch."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from dovetail_engine.loader.json_files import read_json, read_optional
from dovetail_engine.models.registry import ENCODERS
from dovetail_engine.protocol.errors import ModelError

SINGLE_FILE = "model.safetensors"
TORCH_FILE = "pytorch_model.bin"
_INDEX = ".index.json"


def checked_name(name: object, source: Path) -> str:
    """A path that `source` names, if it stays inside the model's folder."""
    if not isinstance(name, str) or name.startswith("/") or ".." in PurePosixPath(name).parts:
        raise ModelError(f"{source} names {name!r:.100}, which is not a path inside its folder.")
    return name


def candidates(folder: Path) -> Iterator[list[str]]:
    """The sets of files that may hold the weights, best first. Only JSON files need be here.

    As in transformers, the single file comes before an index, which an earlier save may have left.
    """
    config = read_optional(folder / "config.json")
    if named := config.get("transformers_weights"):
        name = checked_name(named, folder / "config.json")
        yield _shards(folder / name) if name.endswith(_INDEX) else [name]
        return
    yield [SINGLE_FILE]
    if (index := folder / f"{SINGLE_FILE}{_INDEX}").exists():
        yield _shards(index)
    elif config.get("model_type") in ENCODERS:  # Many were published before safetensors was usual.
        yield [TORCH_FILE]


def weight_files(folder: Path) -> list[Path]:
    for names in candidates(folder):
        paths = [folder / name for name in names]
        if names not in ([SINGLE_FILE], [TORCH_FILE]) or paths[0].exists():
            return paths
    raise ModelError(
        f"{folder} has no {SINGLE_FILE}. Pickled weights are read only from an encoder's "
        f"{TORCH_FILE}."
    )


def safetensors_files(folder: Path, described_in: Path | None = None) -> list[Path]:
    """`weight_files`, for a caller that unpickles nothing.

    `described_in` has copies of the config and the index, which are then the only ones read.
    """
    for names in candidates(described_in or folder):
        paths = [folder / name for name in names]
        if any(path.suffix != ".safetensors" for path in paths):
            break
        if names != [SINGLE_FILE] or paths[0].exists():
            return paths
    raise ModelError(f"The folder has no {SINGLE_FILE}, and no index of safetensors files.")


def _shards(index: Path) -> list[str]:
    places = read_json(index).get("weight_map")
    if not (isinstance(places, dict) and places):
        raise ModelError(f"{index} has no weight_map that gives each tensor's file.")
    return sorted({checked_name(name, index) for name in places.values()})
