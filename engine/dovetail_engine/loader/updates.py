"""The files of new weights for a running model."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from dovetail_engine.layers.weights import TensorSource
from dovetail_engine.loader.quantisation_config import QuantisationConfig
from dovetail_engine.loader.quantise import Q8Source
from dovetail_engine.loader.safetensors import Safetensors
from dovetail_engine.loader.tensor_names import tower_name
from dovetail_engine.loader.weight_files import SINGLE_FILE
from dovetail_engine.protocol.errors import ModelError

NamedTensors = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]
"""What a torch module's `state_dict` or `named_parameters` gives."""


def open_update(
    folder: Path,
    quantisation: QuantisationConfig | None,
    quantize: str | None,
    finite_only: bool = False,
) -> TensorSource:
    """`quantisation` and `quantize` are those of the served model."""
    source = Safetensors(folder, quantisation, finite_only)
    return Q8Source(source) if quantize == "q8_0" else source


def open_tower(
    folder: Path, quantisation: QuantisationConfig | None, finite_only: bool = False
) -> TensorSource | None:
    """A vision tower's tensors, if the files have any. They are never quantised at load."""
    return Safetensors(folder, quantisation, finite_only, tower_name) or None


def save_tensors(named: NamedTensors, folder: Path, tied_head: bool) -> None:
    """Write one file. For a dense model it is what transformers writes, with its fingerprint."""
    tensors = {}
    storages = set()
    for name, tensor in _checked(named).items():
        storage = tensor.device, tensor.untyped_storage().data_ptr()
        shared = storage in storages
        storages.add(storage)
        if not (shared and tied_head and name == "lm_head.weight"):
            tensors[name] = tensor.detach().to("cpu", copy=shared).contiguous()
    save_file(tensors, folder / SINGLE_FILE, metadata={"format": "pt"})


def _checked(named: NamedTensors) -> dict[str, Tensor]:
    try:
        tensors = dict(named)
    except (TypeError, ValueError):
        raise ModelError("The weights must be a folder, or tensors by their names.") from None
    for name, tensor in tensors.items():
        plain = type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_meta
        if not (isinstance(name, str) and plain):
            raise ModelError(
                f"The weight {name!r:.100} must be a whole tensor that has its values, under a "
                f"name. It is a {type(tensor).__name__}."
            )
    return tensors
