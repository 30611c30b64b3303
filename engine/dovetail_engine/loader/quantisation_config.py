"""What `quantization_config` says. Importing this does not import torch.

It only chooses how tensors are read. Its lists of modules to skip are often wrong, so each
module's own tensors tell whether it is quantised.
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self

from dovetail_engine.protocol.errors import ModelError

_METHODS = "fp8", "compressed-tensors", "awq", "gptq", "mxfp4"
_COMPRESSED = "dense", "float-quantized", "int-quantized", "naive-quantized", "pack-quantized"


class QuantisationConfig(NamedTuple):
    method: str = ""
    block: tuple[int, int] = (128, 128)
    """The rows and columns that share a scale in block-wise FP8."""
    zeros_lack_one: bool = False
    """Whether zero points are stored less one, as in GPTQ's first format."""
    symmetric: Literal["no", "yes", "by module"] = "no"
    """GPTQ's `sym`, which its `dynamic` can set for single modules. A config may leave it out."""

    @classmethod
    def parse(cls, config: Any, has_experts: bool = False) -> Self:
        """Refuses a format that cannot be read."""
        if not config:
            return cls()
        method = str(config.get("quant_method") if isinstance(config, Mapping) else config).lower()
        if method not in _METHODS or not isinstance(config, Mapping):
            raise ModelError(
                f"The quantisation {method[:60]} is not supported. "
                f"These are: {', '.join(_METHODS)}."
            )
        try:
            weights = [group.get("weights") or {} for group in _groups(config)]
            symmetric = _symmetry(config) if method == "gptq" else "no"
            problem = _problem(method, config, weights, has_experts)
            blocks = config.get("weight_block_size"), *(w.get("block_structure") for w in weights)
            rows, columns = map(int, next(filter(None, blocks), (128, 128)))
        except (AttributeError, TypeError, ValueError) as error:
            raise ModelError(f"quantization_config in config.json is not valid: {error}") from error
        if problem or min(rows, columns) < 1:
            raise ModelError(f"{method} with {problem or 'empty blocks'} is not supported.")
        zeros_lack_one = method == "gptq" and _layout(config) != "gptq_v2"
        return cls(method, (rows, columns), zeros_lack_one, symmetric)


def _groups(config: Mapping[str, Any]) -> list[Any]:
    """A checkpoint that quantises only its KV cache has none."""
    return [*(config.get("config_groups") or {}).values()]


def _symmetry(config: Mapping[str, Any]) -> Literal["no", "yes", "by module"]:
    overrides = (config.get("dynamic") or {}).values()
    if (usual := config.get("sym")) is None:  # The quantisers' default is true, but it may not be.
        return "by module"
    if any(
        isinstance(override, Mapping) and override.get("sym", usual) != usual
        for override in overrides
    ):
        return "by module"
    return "yes" if usual else "no"


def _layout(config: Mapping[str, Any]) -> str:
    named = config.get("checkpoint_format") or config.get("format") or config.get("version")
    return str(named).lower()


def _problem(method: str, config: Mapping[str, Any], weights: list[Any], has_experts: bool) -> str:
    bits = config.get("bits", 4)
    layout = _layout(config)
    sorts_columns = config.get("desc_act") and config.get("group_size") != -1
    if has_experts and (
        sorts_columns or any(w.get("actorder") in (True, "group") for w in weights)
    ):
        return "activation order in a mixture of experts"
    if method == "fp8" and config.get("fmt", "e4m3") != "e4m3":
        return f"the format {config['fmt']}"
    if method in ("awq", "gptq"):
        if bits != 4 and (method, bits) != ("gptq", 8):
            return f"{bits} bits"
        if layout not in ("none", *(["gemm"] if method == "awq" else ["gptq", "gptq_v2"])):
            return f"the layout {layout}"
    if method == "compressed-tensors":
        layouts = [group.get("format") for group in _groups(config)]
        layouts += [] if layout in ("none", "mixed-precision") else [layout]
        if others := [each for each in layouts if each and each not in _COMPRESSED]:
            return f"the format {others[0]}"
        if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
            return "compressed sparse weights"
        if config.get("transform_config"):
            return "transforms"
        for kind, bits in (
            (w.get("type", "int"), w["num_bits"]) for w in weights if "num_bits" in w
        ):
            if (kind, bits) not in (("int", 4), ("int", 8), ("float", 8)):
                return f"{kind}{bits} weights"
    return ""
