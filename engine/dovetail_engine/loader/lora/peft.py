"""Checks an adapter in PEFT's format against a model. Every tensor is applied, or it is refused."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from dovetail_engine.loader.tensor_names import text_model_name
from dovetail_engine.protocol.errors import ModelError
from dovetail_kernels.lora import LoraPair

Shapes = Mapping[str, tuple[int, int]]
"""The outputs and inputs of each projection that an adapter can add to."""

_TENSOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")

_READ = {"peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"}
_IDLE = {
    # These say where the adapter came from, or they matter only in training.
    *("auto_mapping", "base_model_name_or_path", "revision", "task_type", "peft_version"),
    *("inference_mode", "lora_dropout", "runtime_config", "eva_config", "ensure_weight_tying"),
    # The tensors themselves show which modules are adapted.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    # These always have a value, which counts only if another setting is on.
    *("megatron_core", "qalora_group_size"),
}
_HARMLESS = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}
"""Other ways to initialise, such as PiSSA, change the base model's weights."""


def _read_config(text: bytes) -> dict[str, Any]:
    try:
        config = json.loads(text)
    except ValueError as error:
        raise ModelError(f"adapter_config.json is not valid JSON: {error}.") from None
    if not isinstance(config, dict) or config.get("peft_type") != "LORA":
        raise ModelError("Its peft_type must be LORA.")
    for name, value in config.items():
        if value and name not in _READ | _IDLE and value not in _HARMLESS.get(name, ()):
            raise ModelError(f"Its setting {name}={json.dumps(value):.60} is not supported.")
    return config


def _setting(config: dict[str, Any], name: str, patterns: str, module: str) -> float:
    """As in PEFT, the first pattern that matches the end of a module's name overrides a setting."""
    value = config.get(name, 8)
    try:
        for pattern, own in (config.get(patterns) or {}).items():
            if re.match(rf"(.*\.)?({pattern})$", module):
                value = own
                break
    except (AttributeError, re.error):
        raise ModelError(f"Its {patterns} must map regular expressions to numbers.") from None
    if not (isinstance(value, int | float) and abs(value) < 1e30):
        raise ModelError(f"Its {name} must be a number, not {value!r:.40}.")
    return value


def _halves(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    modules: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        if not (found := _TENSOR.fullmatch(name)):
            raise ModelError(f"Its tensor {name:.200} is not a linear layer's lora_A or lora_B.")
        modules.setdefault(found[1], {})[found[2]] = tensor
    return modules


def read_pairs(
    text: bytes, tensors: Mapping[str, Tensor], shapes: Shapes, max_rank: int
) -> dict[str, LoraPair]:
    """`text` is the content of adapter_config.json."""
    config, pairs = _read_config(text), {}
    for module, halves in _halves(tensors).items():
        if (name := text_model_name(module)) is None:
            continue
        if name not in shapes or name in pairs:
            raise ModelError(f"It adapts {module:.200}, where this model takes no adapter.")
        rank, (outputs, inputs) = int(_setting(config, "r", "rank_pattern", module)), shapes[name]
        if not 0 < rank <= max_rank:
            raise ModelError(f"It has the rank {rank}, and max_lora_rank is {max_rank}.")
        for half, shape in {"A": (rank, inputs), "B": (outputs, rank)}.items():
            _check_tensor(f"{module}.lora_{half}", halves.get(half), shape)
        alpha = _setting(config, "lora_alpha", "alpha_pattern", module)
        scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
        pairs[name] = LoraPair(halves["A"], halves["B"], scale)
    if not pairs:
        raise ModelError("It has no tensor for the text model.")
    return pairs


def _check_tensor(name: str, tensor: Tensor | None, shape: tuple[int, int]) -> None:
    if tensor is None:
        raise ModelError(f"It lacks the tensor {name}.")
    if tensor.shape != shape:
        raise ModelError(f"{name} is {tuple(tensor.shape)}, but this model needs {shape}.")
    if not (tensor.is_floating_point() and tensor.itemsize > 1 and tensor.isfinite().all()):
        raise ModelError(f"{name} must hold finite floats of 16 bits or more.")
