"""Finds quantisation settings that a tool saved outside `quantization_config`."""

from pathlib import Path
from typing import Any

from dovetail_engine.loader.json_files import read_optional


def find_quantisation(folder: Path, config: dict[str, Any]) -> Any:
    """The settings as config.json would have them. Those that it does have come first."""
    in_config = config.get("quantization_config") or config.get("compression_config")
    if in_config and (not isinstance(in_config, dict) or in_config.get("quant_method")):
        return in_config
    for name, translate in FILES.items():
        if (saved := read_optional(folder / name)) and (settings := translate(saved)):
            return settings | (in_config or {})
    return in_config


def _gptq_or_awq(saved: dict[str, Any]) -> dict[str, Any]:
    """AutoGPTQ's and AutoAWQ's first files do not name their method."""
    if "w_bit" in saved:
        return {"quant_method": "awq", "bits": saved["w_bit"]} | saved
    if saved.get("is_marlin_format"):
        return {"quant_method": "gptq"} | saved | {"checkpoint_format": "marlin"}
    return {"quant_method": "awq" if "zero_point" in saved else "gptq"} | saved


def _modelopt(saved: dict[str, Any]) -> dict[str, Any]:
    """Its FP8 has the usual tensors. With no algorithm, only the KV cache was quantised."""
    settings = saved.get("quantization")
    algorithm = settings.get("quant_algo") if isinstance(settings, dict) else None
    if not algorithm:
        return {}
    return {"quant_method": "fp8" if algorithm == "FP8" else f"modelopt {algorithm}"}


FILES = {
    "quantize_config.json": _gptq_or_awq,
    "quant_config.json": _gptq_or_awq,
    "quantization_config.json": _gptq_or_awq,
    "hf_quant_config.json": _modelopt,
}
