"""Checks an adapter in PEFT's format against a model. Every tensor is applied, or it is refused."""

import re
from collections.abc import Iterator, Mapping

from torch import Tensor

from dovetail_engine.layers.lora import LoraLimits
from dovetail_engine.layers.model import Model
from dovetail_engine.layers.vision.tower import Tower
from dovetail_engine.loader.lora.experts import find_stack, plain_name
from dovetail_engine.loader.lora.peft_config import PeftConfig
from dovetail_engine.loader.tensor_names import text_model_name, tower_name
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.lora import AdapterWeights
from dovetail_kernels.interface.lora import LoraPair

_TENSOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_WHOLE_TENSOR = re.compile(r"base_model\.model\.(.+)\.(weight|bias)")

Modules = dict[str, dict[str, Tensor]]
"""Each module's tensors, by the last part of their names."""


class PeftReader:
    def __init__(self, model: Model, limits: LoraLimits, tower: Tower | None = None) -> None:
        loras = [*model.adaptable(), *(tower.loras() if tower else ())]
        self._shapes = dict(shape for lora in loras for shape in lora.shapes())
        self._has_tower = tower is not None
        self._unused = model.unused_projections
        self._replaceable = {layer.name: layer for layer in model.replaceable}
        self._limits = limits

    def read(self, digest: str, text: bytes, tensors: Mapping[str, Tensor]) -> AdapterWeights:
        """`text` is the content of adapter_config.json."""
        config = PeftConfig(text)
        halved, saved = _by_module(config, tensors)
        whole: dict[str, Tensor] = {}
        for module, parameters in saved.items():
            whole |= self._read_whole(module, parameters)
        pairs: dict[str, LoraPair] = {}
        for module, halves in halved.items():
            for name, pair in self._read_module(config, module, text_model_name(module), halves):
                if name in pairs or f"{name}.weight" in whole:
                    raise ModelError(f"It adapts {module:.200} twice.")
                pairs[name] = pair
        why_no_images = ""
        try:
            tower_pairs = self._read_tower(config, halved, saved) if self._has_tower else {}
        except ModelError as error:  # Text does not pass through the tower, so it is still served.
            tower_pairs = {}
            why_no_images = str(error)
        if not (pairs or tower_pairs):
            raise ModelError(why_no_images or "It has no tensor for the text model.")
        return AdapterWeights(digest, pairs | tower_pairs, whole, bool(tower_pairs), why_no_images)

    def _read_tower(
        self, config: PeftConfig, halved: Modules, saved: Modules
    ) -> dict[str, LoraPair]:
        for module in filter(tower_name, saved):
            raise ModelError(
                f"Its modules_to_save replaces {module:.200}, which is a part of the vision tower. "
                "Merge the adapter, and serve it as a model."
            )
        pairs: dict[str, LoraPair] = {}
        for module, halves in halved.items():
            pairs.update(self._read_module(config, module, tower_name(module), halves))
        return pairs

    def _read_whole(self, module: str, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        name = text_model_name(module)
        if name is None or name.startswith(self._unused):
            return {}
        if not (layer := self._replaceable.get(name)):
            raise ModelError(
                f"Its modules_to_save replaces {module:.200}, but only a reranker's classifier "
                "can be replaced. Merge the adapter, and serve it as a model."
            )
        shapes = {"weight": (layer.out_features, layer.in_features), "bias": (layer.out_features,)}
        for part, shape in shapes.items():
            tensor = _floats(f"{module}.{part}", parameters.get(part), len(shape))
            _check_shape(f"{module}.{part}", tensor, shape)
        return {f"{name}.{part}": parameters[part] for part in shapes}

    def _read_module(
        self, config: PeftConfig, module: str, name: str | None, halves: Mapping[str, Tensor]
    ) -> Iterator[tuple[str, LoraPair]]:
        if name is None or name.startswith(self._unused):
            return
        name = plain_name(name)
        down, up = (_floats(f"{module}.lora_{half}", halves.get(half), 2) for half in "AB")
        if name in self._shapes:
            key = config.key_of(module)
            stack = None
            outputs, inputs = self._shapes[name]
        elif stack := find_stack(name, down.shape[1], len(up), self._shapes):
            key = f"{module.replace('.base_layer', '')}.{stack.parameter}"
            outputs = stack.outputs
            inputs = stack.inputs
        else:
            raise ModelError(
                f"It adapts {module:.200}, where this model takes no adapter of that shape."
            )
        self._check_rank(rank := config.rank(key), on_experts=".experts" in name)
        rank *= stack.experts if stack else 1
        _check_shape(f"{module}.lora_A", down, (rank, inputs))
        _check_shape(f"{module}.lora_B", up, (outputs, rank))
        pair = LoraPair(down, up, config.scale(key))
        yield from stack.split(pair) if stack else [(name, pair)]

    def _check_rank(self, rank: int, on_experts: bool) -> None:
        limits = self._limits
        if not 0 < rank <= limits.rank:
            raise ModelError(f"It has the rank {rank}, and max_lora_rank is {limits.rank}.")
        if on_experts and rank > limits.expert_rank:
            raise ModelError(
                f"It has the rank {rank} on experts, whose slots were sized at start-up for the "
                f"adapters of that time, with the rank {limits.expert_rank}. Restart to serve it."
            )


def _by_module(config: PeftConfig, tensors: Mapping[str, Tensor]) -> tuple[Modules, Modules]:
    """The modules that have a lora_A and a lora_B, and those that were saved whole."""
    halved: Modules = {}
    saved: Modules = {}
    for name, tensor in tensors.items():
        if found := _TENSOR.fullmatch(name):
            modules = halved
        elif (found := _WHOLE_TENSOR.fullmatch(name)) and config.saves_whole(found[1]):
            modules = saved
        else:
            raise ModelError(f"Its tensor {name:.200} is not a linear layer's lora_A or lora_B.")
        modules.setdefault(found[1], {})[found[2]] = tensor
    return halved, saved


def _floats(name: str, tensor: Tensor | None, ndim: int) -> Tensor:
    if tensor is None:
        raise ModelError(f"It lacks the tensor {name:.200}.")
    is_float = tensor.is_floating_point() and tensor.itemsize > 1
    if not (tensor.ndim == ndim and is_float and tensor.isfinite().all()):
        noun = "matrix" if ndim == 2 else "vector"
        raise ModelError(f"{name:.200} must be a {noun} of finite floats of 16 bits or more.")
    return tensor


def _check_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ModelError(f"{name} is {tuple(tensor.shape)}, but this model needs {shape}.")
