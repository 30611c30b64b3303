"""A checkpoint: a model's config, tokenizer, sampling defaults and weights, in any format."""

from typing import Any

from dovetail_engine.layers.causal_lm import CausalLM
from dovetail_engine.layers.weights import TensorSource
from dovetail_engine.loader.config import model_from_config
from dovetail_engine.loader.files import ModelFiles, find_files
from dovetail_engine.loader.gguf.config import model_from_header, sampling_defaults
from dovetail_engine.loader.gguf.files import GGUFFiles
from dovetail_engine.loader.gguf.tokenizer import read_tokenizer
from dovetail_engine.loader.gguf.weights import GGUFWeights
from dovetail_engine.loader.quantise import Q8Source
from dovetail_engine.loader.safetensors import Safetensors
from dovetail_engine.protocol.params import SAMPLING_DEFAULTS
from dovetail_engine.text.tokenizer import Tokenizer


def _generation_defaults(files: ModelFiles) -> dict[str, Any]:
    given = files.generation_config
    return {name: given[name] for name in SAMPLING_DEFAULTS if given.get(name) is not None}


def _end_tokens(files: ModelFiles) -> list[int | None]:
    ends = [source.get("eos_token_id") for source in (files.config, files.generation_config)]
    return [token for end in ends for token in (end if isinstance(end, list) else [end])]


class Checkpoint:
    """Weights are fetched only by `open_weights`. No code from a checkpoint is ever run."""

    def __init__(self, model: str, revision: str | None = None) -> None:
        self.files = files = find_files(model, revision)
        self.config = self.new_model().config
        if isinstance(files, GGUFFiles):
            self.sampling_defaults = sampling_defaults(files)
            self.tokenizer = read_tokenizer(files.metadata, self.config.vocab_size)
        else:
            self.sampling_defaults = _generation_defaults(files)
            self.tokenizer = Tokenizer(files.folder, self.config.vocab_size, _end_tokens(files))

    def new_model(self) -> CausalLM:
        """The model's layers, with no weights loaded."""
        if isinstance(self.files, GGUFFiles):
            return model_from_header(self.files)
        return model_from_config(self.files.config)

    def open_weights(self, quantize: str | None = None) -> TensorSource:
        """The weights, downloaded if need be. Each is read when it is taken."""
        source: GGUFWeights | Safetensors
        if isinstance(self.files, GGUFFiles):
            source = GGUFWeights(self.files, self.config.heads.dim)
        else:
            source = Safetensors(self.files.fetch_weights())
        return Q8Source(source) if quantize == "q8_0" else source
