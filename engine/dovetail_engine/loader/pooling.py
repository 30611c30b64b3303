"""Reads what sentence-transformers' files say about a model. This does not import torch."""

from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from dovetail_engine.loader.json_files import read_json, read_json_list, read_optional
from dovetail_engine.loader.pooling_inputs import read_inputs
from dovetail_engine.loader.weight_files import checked_name
from dovetail_engine.models.registry import ENCODERS
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.pooling import Pooling, PoolingMode

_GENERAL = "config_sentence_transformers.json"
_OLD_MODES = {"cls_token": "cls", "mean_tokens": "mean"}
_CHAINS = (
    ("Transformer",),
    ("Transformer", "Pooling"),
    ("Transformer", "Pooling", "Normalize"),
    ("Transformer", "LogitScore"),
)


def find_modules(folder: Path) -> dict[str, str]:
    """The folder of each of the model's modules, by its class's name."""
    path = folder / "modules.json"
    listed = read_json_list(path) if path.exists() else []
    chain = []
    for module in listed:
        named = str(module.get("type"))
        is_built_in = named.startswith("sentence_transformers.")
        name = named.rpartition(".")[2] if is_built_in else named
        if name not in ("Transformer", "Pooling", "Normalize", "LogitScore", "Dropout"):
            raise ModelError(f"The {name[:100]} module in modules.json is not supported.")
        if name != "Dropout":  # It does nothing outside training.
            chain.append((name, checked_name(module.get("path", ""), path)))
    names = tuple(name for name, _ in chain)
    if chain and (names not in _CHAINS or Path(chain[0][1]).parts):
        found = ", ".join(f"{name} in {place or 'the top folder'}" for name, place in chain)
        raise ModelError(f"These modules in modules.json are not supported together: {found}.")
    return dict(chain)


def module_configs(modules: dict[str, str]) -> list[str]:
    """The files in sub-folders that `read_pooling` needs."""
    return [f"{place}/config.json" for place in modules.values() if place]


def read_pooling(folder: Path, config: dict[str, Any]) -> Pooling | None:
    """An encoder without those files is pooled by the mean, as sentence-transformers does."""
    modules = find_modules(folder)
    is_encoder = config.get("model_type") in ENCODERS
    general = read_optional(folder / _GENERAL) if modules else {}
    architecture = str((config.get("architectures") or [""])[0])
    if "LogitScore" in modules:
        if is_encoder:
            raise ModelError("The LogitScore module is supported only after a decoder.")
        labels = _label_tokens(folder / modules["LogitScore"] / "config.json", config)
        sigmoid = _has_sigmoid(config, general)
        pooling = Pooling(task="score", mode="lasttoken", sigmoid=sigmoid, label_tokens=labels)
    elif "Pooling" in modules:
        pooling = _embedder(folder, modules, general, is_encoder)
    elif not is_encoder:
        return None
    elif architecture.endswith("ForSequenceClassification"):
        pooling = Pooling(task="score", mode="cls", sigmoid=_has_sigmoid(config, general))
    else:
        pooling = Pooling(task="embed", mode="mean")
    pooling = read_inputs(folder, _with_prompts(pooling, general), has_modules=bool(modules))
    # Leaving a prompt out matters only if there is one, and if it is put before the text.
    if pooling.template or not any(pooling.prompts.values()):
        return replace(pooling, include_prompt=True)
    return pooling


def _embedder(
    folder: Path, modules: dict[str, str], general: dict[str, Any], is_encoder: bool
) -> Pooling:
    module_config = read_json(folder / modules["Pooling"] / "config.json")
    mode = _mode(module_config, is_encoder)
    if place := modules.get("Normalize"):
        for key, value in read_optional(folder / place / "config.json").items():
            if key.startswith("module_") and value not in (None, "sentence_embedding"):
                raise ModelError(f"A Normalize module whose {key} is {value} is not supported.")
    dim = general.get("truncate_dim")
    if dim is not None and not (type(dim) is int and dim > 0):
        raise ModelError(f"truncate_dim in {_GENERAL} must be above zero, not {dim!r:.40}.")
    return Pooling(
        task="embed",
        mode=mode,
        normalise="Normalize" in modules,
        include_prompt=mode == "lasttoken" or bool(module_config.get("include_prompt", True)),
        truncate_dim=dim,
    )


def _mode(config: dict[str, Any], is_encoder: bool) -> Any:
    flags = [n.removeprefix("pooling_mode_") for n, on in config.items() if "_mode_" in n and on]
    modes = config.get("pooling_mode") or [_OLD_MODES.get(name, name) for name in flags] or "mean"
    mode = modes if isinstance(modes, str) else " with ".join(map(str, modes))
    if mode not in (known := get_args(PoolingMode) if is_encoder else ("lasttoken",)):
        raise ModelError(
            f"Pooling by {mode} is not supported for this model: {', '.join(known)} is."
        )
    return mode


def _with_prompts(pooling: Pooling, general: dict[str, Any]) -> Pooling:
    saved_prompts = general.get("prompts") or {}
    if not (
        isinstance(saved_prompts, dict)
        and all(isinstance(p, str | None) for p in saved_prompts.values())
    ):
        raise ModelError(f"prompts in {_GENERAL} must map names to texts.")
    # sentence-transformers gives every model these two, and saves them even if they are empty.
    implied = ("query", "document")
    prompts = {
        name: text or "" for name, text in saved_prompts.items() if text or name not in implied
    }
    default = general.get("default_prompt_name")
    if default not in (None, *implied, *prompts):
        raise ModelError(f"default_prompt_name in {_GENERAL} names no prompt: {default!r:.60}.")
    return replace(pooling, prompt=prompts.get(default, ""), prompts=prompts)


def _label_tokens(path: Path, config: dict[str, Any]) -> tuple[int, ...]:
    module_config = read_json(path)
    if (source := module_config.get("module_input_name", "causal_logits")) != "causal_logits":
        raise ModelError(f"A LogitScore whose module_input_name is {source} is not supported.")
    tokens = [module_config.get("true_token_id")]
    if module_config.get("false_token_id") is not None:
        tokens.append(module_config["false_token_id"])
    size = config.get("vocab_size", 2**31)
    labels = tuple(token for token in tokens if type(token) is int and 0 <= token < size)
    if len(labels) < len(tokens):
        raise ModelError(f"true_token_id and false_token_id in {path} must be the model's tokens.")
    return labels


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
