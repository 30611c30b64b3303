"""A model's files, in a folder or on the hub. Importing this does not import torch."""

import contextlib
import copy
import glob
import logging
from pathlib import Path
from typing import Any, Self

from huggingface_hub.utils import disable_progress_bars

from dovetail_engine.loader import hub
from dovetail_engine.loader.gguf.files import GGUFFiles, fetch_tagged, tags
from dovetail_engine.loader.json_files import read_json, read_optional
from dovetail_engine.loader.pooling import find_modules, module_configs, read_pooling
from dovetail_engine.loader.quantisation_config import QuantisationConfig
from dovetail_engine.loader.quantisation_files import find_quantisation
from dovetail_engine.loader.qwen3_reranker import pooling_by_name
from dovetail_engine.loader.weight_files import candidates
from dovetail_engine.models.registry import (
    BY_MODEL_TYPE,
    BY_WRAPPER_TYPE,
    ENCODER_KINDS,
    ENCODERS,
    FAMILIES,
    WRAPPERS,
)
from dovetail_engine.protocol.errors import ModelError

log = logging.getLogger(__name__)

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model", "vocab.txt"]


def _text_config(raw: dict[str, Any]) -> dict[str, Any]:
    """The config of a multimodal checkpoint's text model takes a few outer keys."""
    wrapper = BY_WRAPPER_TYPE.get(str(raw.get("model_type")))
    inner = raw.get("text_config")
    if not (wrapper and isinstance(inner, dict)):
        return raw
    if wrapper.text_type == "llama" and inner.get("model_type", "llama") != "llama":
        raise ModelError(f"{wrapper.architecture} is supported only with Llama as its text model.")
    kept = "architectures", "quantization_config", "dtype", "torch_dtype", "tie_word_embeddings"
    outer = {key: raw[key] for key in (*kept, "eos_token_id") if raw.get(key)}
    return inner | outer | {"model_type": wrapper.text_type}


def _refuse_unsupported_encoder(raw: dict[str, Any]) -> None:
    supported = [ENCODERS[raw["model_type"]] + kind for kind in ENCODER_KINDS]
    if (named := (raw.get("architectures") or supported)[0]) not in supported:
        raise ModelError(
            f"The architecture {named} is not supported. These are: {', '.join(supported)}."
        )


def _has_experts(raw: dict[str, Any]) -> bool:
    return any(map(raw.get, ("num_experts", "num_local_experts", "n_routed_experts")))


def _refuse_unsupported(raw: dict[str, Any], pools: bool) -> None:
    family = BY_MODEL_TYPE.get(str(raw.get("model_type")))
    usual = family.architecture if family else raw.get("model_type")
    named = (raw.get("architectures") or [usual])[0]
    if _has_experts(raw) and not (family and family.has_experts):
        sparse = ", ".join(each.architecture for each in FAMILIES if each.has_experts)
        raise ModelError(
            f"{named} is not supported as a mixture of experts (MoE). These are: {sparse}."
        )
    supported = [each.architecture for each in FAMILIES]
    headless = pools and family and family.architecture.replace("ForCausalLM", "Model")
    wrappers = [each.architecture for each in WRAPPERS if each.text_type == raw.get("model_type")]
    if family is None or named not in (*supported, *wrappers, headless):
        supported += [each.architecture for each in WRAPPERS]
        supported += [f"{name}Model" for name in ENCODERS.values()]
        raise ModelError(
            f"The architecture {named} is not supported. These are: {', '.join(supported)}."
        )
    if (activation := raw.get("hidden_activation") or raw.get("hidden_act")) not in (
        None,
        *family.activations,
    ):
        wanted = family.activations[0]
        raise ModelError(f"The activation {activation} is not supported, only {wanted}.")


def _read_config(folder: Path) -> tuple[dict[str, Any], QuantisationConfig]:
    config = _text_config(read_json(folder / "config.json"))
    found = find_quantisation(folder, config)
    quantisation = QuantisationConfig.parse(found, _has_experts(config))
    if quantisation.method == "gptq":
        # These settings give the tensors their values, so the fingerprint must see them.
        config["quantization_config"] = found
    return config, quantisation


class ModelFiles:
    """An unsupported model is refused from its config, before any weights are downloaded."""

    def __init__(self, model: str, revision: str | None = None) -> None:
        with disable_progress_bars():
            self.folder = hub.fetch(model, revision, _SMALL_FILES)
        # A snapshot's folder is named after its commit, from which the weights must come too.
        self._model = model
        self._revision = self.folder.name
        if not (self.folder / "config.json").exists():
            self._refuse_adapter()
        # Some GGUF repositories have a config.json, but few have a tokenizer.
        if not all(any(self.folder.glob(name)) for name in ("config.json", "tokenizer*")):
            self._refuse_untagged_gguf()
        if not (self.folder / "config.json").exists():
            raise ModelError(f"{model} has no config.json.")
        self.config, self.quantisation = _read_config(self.folder)
        self.outer_config = read_json(self.folder / "config.json")
        """The whole file. For a multimodal checkpoint, `config` is only its text model's."""
        modules = find_modules(self.folder)
        if self.config.get("model_type") in ENCODERS:
            _refuse_unsupported_encoder(self.config)
        else:
            _refuse_unsupported(self.config, "Pooling" in modules)
        if names := module_configs(modules):
            with disable_progress_bars():
                self._fetch(names)
        self.pooling = read_pooling(self.folder, self.config) or pooling_by_name(model, self.config)
        self.generation_config = read_optional(self.folder / "generation_config.json")

    def with_weights(self, folder: Path, own_config: bool) -> Self:
        """The same model with the weights of a local folder, and perhaps with its config."""
        files = copy.copy(self)
        files.folder = folder
        files._model = str(folder)
        if own_config:
            files.config, files.quantisation = _read_config(folder)
        return files

    def fetch_weights(self) -> Path:
        """The folder that holds the weights. Progress is shown if they must be downloaded."""
        if not any(map(self._fetch_if_there, candidates(self.folder))):
            self._refuse_adapter()
            self._refuse_untagged_gguf()
        elif (self.folder / "adapter_config.json").exists():
            log.warning(
                "%s has an adapter_config.json beside whole weights. The weights are taken as "
                "already merged, and no adapter is applied.",
                self._model,
            )
        return self.folder

    def _fetch_if_there(self, names: list[str]) -> bool:
        """Whether the model has any of these files."""
        paths = [self.folder / name for name in names]
        cached = all(path.exists() for path in paths)
        with disable_progress_bars() if cached else contextlib.nullcontext():
            self._fetch(names)
        return any(path.exists() for path in paths)

    def _fetch(self, names: list[str]) -> None:
        hub.fetch(self._model, self._revision, [*map(glob.escape, names)], nested=True)

    def _refuse_adapter(self) -> None:
        if (self.folder / "adapter_config.json").exists():
            raise ModelError(
                f"{self._model} is a LoRA adapter: it has an adapter_config.json, and no whole "
                "model. Serve its base model, and name the adapter in lora_modules."
            )

    def _refuse_untagged_gguf(self) -> None:
        if choices := tags(hub.list_files(self._model, self._revision)):
            raise ModelError(
                f"{self._model} holds GGUF files. Name one, as in {self._model}:{choices[0]}. "
                f"Choose from: {', '.join(choices)}."
            )


def find_files(model: str, revision: str | None = None) -> ModelFiles | GGUFFiles:
    """`model` is a GGUF file, or else a folder or a hub id, where `:tag` chooses a GGUF file."""
    path = Path(model).expanduser()
    if path.is_file():
        return GGUFFiles(path)
    place, colon, tag = model.rpartition(":")
    if not path.exists() and colon:
        return GGUFFiles(fetch_tagged(place, tag, revision))
    if not path.exists() and path.suffix == ".gguf":
        raise ModelError(
            f"The file {model} does not exist. For one on the hub, use owner/repo:TAG."
        )
    return ModelFiles(model, revision)


def pin_revision(model: str, revision: str | None) -> str | None:
    """The revision with which `find_files` finds the same files after a push to the repository."""
    if Path(model).expanduser().exists() or (model.endswith(".gguf") and ":" not in model):
        return revision
    return hub.resolve_commit(model.rpartition(":")[0] or model, revision)
