"""Everything about a model but its weights."""

from dovetail_engine.model.config import parse_config
from dovetail_engine.model.files import ModelFiles
from dovetail_engine.model.weights import Safetensors, TensorSource
from dovetail_engine.request import SAMPLING_DEFAULTS
from dovetail_engine.text.tokenizer import Tokenizer


class Checkpoint:
    """A model's config, tokenizer and sampling defaults. None of its code is ever run."""

    def __init__(self, model: str, revision: str | None = None) -> None:
        self.files = files = ModelFiles(model, revision)
        self.config = parse_config(files.config)
        generation = files.generation_config
        self.sampling_defaults = {
            name: generation[name] for name in SAMPLING_DEFAULTS if generation.get(name) is not None
        }
        ends = [source.get("eos_token_id") for source in (files.config, generation)]
        end_tokens = [t for end in ends for t in (end if isinstance(end, list) else [end])]
        self.tokenizer = Tokenizer(files.folder, self.config.vocab_size, end_tokens)

    def open_weights(self, quantize: str | None = None) -> TensorSource:
        """The weights, downloaded if need be."""
        return Safetensors(self.files.fetch_weights())
