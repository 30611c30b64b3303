"""Reads what sentence-transformers' files say about a model. This does not import torch."""

from pathlib import Path
from typing import Any, get_args

from dovetail_engine.loader.json_files import read_json, read_json_list, read_optional
from dovetail_engine.models.registry import ENCODERS
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.pooling import Pooling, PoolingMode

POOLING_FILES = ["*Pooling/config.json"]

_OLD_MODES = {"cls_token": "cls", "mean_tokens": "mean"}


def find_modules(folder: Path) -> dict[str, str]:
    """The folder of each of the model's modules, by its class's name."""
    path = folder / "modules.json"
    listed = read_json_list(path) if path.exists() else []
    return {str(m.get("type")).rpartition(".")[2]: str(m.get("path", "")) for m in listed}


def read_pooling(folder: Path, config: dict[str, Any]) -> Pooling | None:
    """An encoder without those files is pooled by the mean, as sentence-transformers does."""
    modules, is_encoder = find_modules(folder), config.get("model_type") in ENCODERS
    if not (is_encoder or "Pooling" in modules):
        return None
    if unknown := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise ModelError(f"The {min(unknown)} module in modules.json is not supported.")
    text = read_optional(folder / "sentence_bert_config.json")
    general = read_optional(folder / "config_sentence_transformers.json")
    tokenizer_limit = read_optional(folder / "tokenizer_config.json").get("model_max_length")
    window = text.get("max_seq_length") or tokenizer_limit
    inputs: dict[str, Any] = {
        "window": int(window) if isinstance(window, int | float) and 0 < window < 2**31 else None,
        "lowercase": bool(text.get("do_lower_case")),
        "prompt": (general.get("prompts") or {}).get(general.get("default_prompt_name")) or "",
    }
    named = str((config.get("architectures") or [""])[0])
    if is_encoder and named.endswith("ForSequenceClassification") and "Pooling" not in modules:
        return Pooling(task="score", mode="cls", sigmoid=_has_sigmoid(config, general), **inputs)
    own = read_json(folder / modules["Pooling"] / "config.json") if "Pooling" in modules else {}
    if inputs["prompt"] and not own.get("include_prompt", True):
        raise ModelError("Pooling that leaves out the prompt (include_prompt) is not supported.")
    return Pooling(
        task="embed", mode=_mode(own, is_encoder), normalise="Normalize" in modules, **inputs
    )


def _mode(config: dict[str, Any], is_encoder: bool) -> Any:
    flags = [n.removeprefix("pooling_mode_") for n, on in config.items() if "_mode_" in n and on]
    given = config.get("pooling_mode") or [_OLD_MODES.get(name, name) for name in flags] or "mean"
    mode = given if isinstance(given, str) else " with ".join(map(str, given))
    if mode not in (known := get_args(PoolingMode) if is_encoder else ("lasttoken",)):
        raise ModelError(
            f"Pooling by {mode} is not supported for this model: {', '.join(known)} is."
        )
    return mode


def _has_sigmoid(config: dict[str, Any], general: dict[str, Any]) -> bool:
    named = (
        general.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    )
    if (activation := str(named).rpartition(".")[2]) not in ("Sigmoid", "Identity"):
        raise ModelError(f"A reranker's activation {activation} is not supported.")
    return activation == "Sigmoid"
