"""A checkpoint: a model's config, tokenizer, sampling defaults and weights, in any format."""

from pathlib import Path

from dovetail_engine.layers.model import Model
from dovetail_engine.layers.weights import TensorSource
from dovetail_engine.loader.config import model_from_config, pooled_model
from dovetail_engine.loader.files import find_files
from dovetail_engine.loader.generation import generation_defaults, named_end_tokens
from dovetail_engine.loader.gguf.config import model_from_header, sampling_defaults
from dovetail_engine.loader.gguf.files import GGUFFiles
from dovetail_engine.loader.gguf.tokenizer import read_tokenizer
from dovetail_engine.loader.gguf.weights import GGUFWeights
from dovetail_engine.loader.quantise import Q8Source
from dovetail_engine.loader.safetensors import Safetensors, weight_files
from dovetail_engine.loader.turn_ends import find_turn_ends
from dovetail_engine.text.chat import read_template
from dovetail_engine.text.tokenizer import Tokenizer, load_wrapped


class Checkpoint:
    """Weights are fetched only by `open_weights`. No code from a checkpoint is ever run."""

    def __init__(
        self, model: str, revision: str | None = None, chat_template: str | None = None
    ) -> None:
        """`chat_template` is the setting. The marker that ends its turns becomes an end token."""
        template = read_template(chat_template) if chat_template else None
        self.files = files = find_files(model, revision)
        self.pooling = None if isinstance(files, GGUFFiles) else files.pooling
        described = self.new_model()
        self.config, self.window = described.config, described.window
        if isinstance(files, GGUFFiles):
            self.sampling_defaults = sampling_defaults(files)
            self.tokenizer = read_tokenizer(files.metadata, self.config.vocab_size, template)
        else:
            self.sampling_defaults = generation_defaults(files)
            wrapped = load_wrapped(files.folder)
            ends = [*named_end_tokens(files), *find_turn_ends(wrapped, template)]
            self.tokenizer = Tokenizer(wrapped, self.config.vocab_size, ends)

    def new_model(self) -> Model:
        """The model's layers, with no weights loaded."""
        if isinstance(self.files, GGUFFiles):
            return model_from_header(self.files)
        if self.pooling:
            return pooled_model(self.files.config, self.pooling)
        return model_from_config(self.files.config)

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
