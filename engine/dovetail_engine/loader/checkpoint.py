"""A checkpoint: a model's config, tokenizer, sampling defaults and weights, in any format."""

import copy
import functools
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch

from dovetail_engine.layers.comparing import differences
from dovetail_engine.layers.config import stored_dtype
from dovetail_engine.layers.model import Model
from dovetail_engine.layers.weights import TensorSource
from dovetail_engine.loader.config import model_from_config, pooled_model
from dovetail_engine.loader.files import ModelFiles, find_files
from dovetail_engine.loader.generation import generation_defaults, named_end_tokens, token_bans
from dovetail_engine.loader.gguf.config import model_from_header, sampling_defaults
from dovetail_engine.loader.gguf.files import GGUFFiles
from dovetail_engine.loader.gguf.tokenizer import read_tokenizer
from dovetail_engine.loader.gguf.weights import GGUFWeights
from dovetail_engine.loader.pooling_tokenizer import with_tokenizer
from dovetail_engine.loader.quantise import Q8Source
from dovetail_engine.loader.safetensors import Safetensors
from dovetail_engine.loader.turn_ends import find_turn_ends
from dovetail_engine.loader.updates import open_tower
from dovetail_engine.loader.vision import find_vision
from dovetail_engine.loader.weight_files import weight_files
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.pooling import Pooling
from dovetail_engine.text.chat import read_template
from dovetail_engine.text.tokenizer import Tokenizer, load_wrapped


class Checkpoint:
    """Making one fetches no weights. No code from a checkpoint is ever run."""

    def __init__(
        self, model: str, revision: str | None = None, chat_template: str | None = None
    ) -> None:
        """`chat_template` is the setting. The marker that ends its turns becomes an end token."""
        self.named = model, revision, chat_template
        """With these, another process opens the same checkpoint."""
        template = read_template(chat_template) if chat_template else None
        self.files = files = find_files(model, revision)
        described = _build_model(files, files.pooling)
        self.config = described.config
        """Its `dtype` is only what the config says. `Checkpoint.dtype` is that of the weights."""
        self.window = described.window
        self.check_ranks = described.check_ranks
        """It refuses a `tensor_parallel_size` before any weights are fetched."""
        self.sampling_defaults = _sampling_defaults(files)
        self.tokenizer = _load_tokenizer(files, self.config.vocab_size, template)
        wrapped = self.tokenizer.wrapped
        self.pooling = with_tokenizer(files.pooling, wrapped, template) if files.pooling else None
        self.vision, self.why_no_images, self.vision_digest = find_vision(files)

    @functools.cached_property
    def dtype(self) -> torch.dtype:
        """If the config names no type, this fetches the weights, and their tensors decide."""
        files = self.files
        if isinstance(files, GGUFFiles) or _names_dtype(files):
            return self.config.dtype
        return stored_dtype(Safetensors(files.fetch_weights()).float_dtype())

    @property
    def quantisation_method(self) -> str | None:
        """As config.json would name it."""
        files = self.files
        return "gguf" if isinstance(files, GGUFFiles) else files.quantisation.method or None

    def new_model(self) -> Model:
        """The model's layers, with no weights loaded. It has the checkpoint's `dtype`."""
        dtype = None if self.dtype == self.config.dtype else self.dtype
        return _build_model(self.files, self.pooling, dtype)

    def with_weights(self, folder: Path) -> Self:
        """This model with the weights in a folder. Its tokenizer and its defaults stay.

        The folder's config.json, if it has one, must describe the same layers.
        """
        if isinstance(self.files, GGUFFiles):
            raise ModelError("A model that was loaded from GGUF cannot take new weights.")
        served = self.new_model()
        updated = copy.copy(self)
        if (folder / "config.json").exists():
            files = self.files.with_weights(folder, own_config=True)
            self._check_config(files, served)
            described = _build_model(files, self.pooling)
            # Gemma rounds a scale to the stored type, so another type can mean other layers.
            if _names_dtype(files) and not any(differences(served, described)):
                updated.files = files
                updated.config = described.config
                updated.dtype = described.config.dtype
                return updated
        updated.files = self.files.with_weights(folder, own_config=False)
        return updated

    def _check_config(self, files: ModelFiles, served: Model) -> None:
        assert isinstance(self.files, ModelFiles)
        kind = files.config.get("model_type")
        if kind != self.files.config["model_type"]:
            difference: str | None = f"model_type is {kind!r:.60}"
        elif files.quantisation != self.files.quantisation:
            difference = "quantization_config differs"
        else:
            described = _build_model(files, self.pooling, self.dtype)
            difference = next(differences(served, described), None)
        if difference:
            raise ModelError(f"config.json is not that of the served model: {difference}.")

    def weight_files(self) -> list[Path]:
        if isinstance(self.files, GGUFFiles):
            return self.files.paths
        return weight_files(self.files.fetch_weights())

    def open_weights(self, quantize: str | None = None) -> TensorSource:
        """The weights, downloaded if need be. Each is read when it is taken."""
        source: GGUFWeights | Safetensors
        if isinstance(self.files, GGUFFiles):
            source = GGUFWeights(self.files, self.config.heads.dim)
        else:
            source = Safetensors(self.files.fetch_weights(), self.files.quantisation)
        return Q8Source(source) if quantize == "q8_0" else source

    def open_tower(self) -> TensorSource | None:
        """The weights of `vision`. Some checkpoints that were tuned on text have dropped them."""
        if self.vision is None or isinstance(self.files, GGUFFiles):
            return None
        return open_tower(self.files.fetch_weights(), self.files.quantisation)


def _names_dtype(files: ModelFiles) -> bool:
    return any(map(files.config.get, ("dtype", "torch_dtype")))


def _build_model(
    files: ModelFiles | GGUFFiles, pooling: Pooling | None, dtype: torch.dtype | None = None
) -> Model:
    """`dtype` takes the place of the one in config.json."""
    if isinstance(files, GGUFFiles):
        return replace(model_from_header(files), pooling=pooling)
    config = files.config if dtype is None else files.config | {"dtype": dtype}
    return pooled_model(config, pooling) if pooling else model_from_config(config)


def _sampling_defaults(files: ModelFiles | GGUFFiles) -> dict[str, Any]:
    return sampling_defaults(files) if isinstance(files, GGUFFiles) else generation_defaults(files)


def _load_tokenizer(
    files: ModelFiles | GGUFFiles, vocab_size: int, template: str | None
) -> Tokenizer:
    if isinstance(files, GGUFFiles):
        embeds = files.pooling is not None
        return read_tokenizer(files.metadata, vocab_size, template, embeds=embeds)
    wrapped = load_wrapped(files.folder)
    ends = [*named_end_tokens(files), *find_turn_ends(wrapped, template)]
    return Tokenizer(wrapped, vocab_size, ends, token_bans(files))
