"""Chooses a request's chat template, end tokens and pooling: the model's, or its adapter's."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path

from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.loader.files import ModelFiles
from dovetail_engine.loader.lora.chat_files import ChatFiles, Templates, read_chat_files
from dovetail_engine.loader.lora.files import refusal
from dovetail_engine.loader.lora.pooling_files import read_adapter_pooling
from dovetail_engine.loader.turn_ends import find_turn_ends
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.protocol.pooling import Pooling
from dovetail_engine.text.chat import ChatTemplate
from dovetail_engine.text.image_tags import ImageSpelling
from dovetail_engine.text.pooled_text import PooledText
from dovetail_engine.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Prompting:
    """How the requests for a model, or for one of its adapters, begin and end."""

    template: ChatTemplate
    end_tokens: frozenset[int] = frozenset()
    """Those that the adapter adds to the model's."""
    pooled_text: PooledText | None = None
    """Only an embedder or a reranker has this."""
    adapter_pooling: Pooling | None = None
    """The adapter's, if it is not the model's."""
    adapter_window: int | None = None
    """The adapter's `max_seq_length`, if it is not the model's."""


def _joined(templates: Templates | None) -> str:
    return "\n".join(templates.values()) if isinstance(templates, dict) else templates or ""


def _image_spelling(checkpoint: Checkpoint) -> ImageSpelling | None:
    """It is None if the model reads no images, or if its tokenizer lacks their tokens."""
    if checkpoint.vision is None:
        return None
    layout = checkpoint.vision.layout
    added = checkpoint.tokenizer.added
    if not {layout.marker, layout.token} <= added.keys():
        return None
    return ImageSpelling(added[layout.marker].content, added[layout.token].content)


class PromptingCatalog:
    """Trainers save a copy of the tokenizer with an adapter. Only what differs in it counts.

    So the `chat_template` setting applies to an adapter whose template is the model's own.
    """

    def __init__(self, checkpoint: Checkpoint, options: EngineOptions) -> None:
        self._tokenizer = tokenizer = checkpoint.tokenizer
        self._config = checkpoint.files.config if isinstance(checkpoint.files, ModelFiles) else {}
        self._options = options
        self.image_spelling = _image_spelling(checkpoint)
        self._of_folder = functools.lru_cache(64)(self._read)
        self.base = Prompting(
            self._new_template(tokenizer, options.chat_template, {}),
            pooled_text=PooledText(tokenizer, checkpoint.pooling) if checkpoint.pooling else None,
        )

    def of_adapter(self, name: str, folder: Path) -> Prompting:
        """`folder` holds one version of the adapter's tokenizer files, which this may read."""
        try:
            return self._of_folder(folder)
        except ModelError as error:
            raise refusal(name, error) from None

    def _new_template(
        self, tokenizer: Tokenizer, override: str | None, special_tokens: dict[str, str]
    ) -> ChatTemplate:
        variables = special_tokens | dict(self._options.default_chat_template_kwargs or {})
        return ChatTemplate(
            tokenizer,
            override,
            self._options.chat_template_date,
            variables=variables,
            image_spelling=self.image_spelling,
        )

    def _read(self, folder: Path) -> Prompting:
        files = read_chat_files(folder)
        wrapped = self._tokenizer.wrapped
        has_template = bool(files.template) and files.template != wrapped.chat_template
        text = _joined(files.template if has_template else self.base.template.source)
        changed = {
            role: spelling
            for role, spelling in files.special_tokens.items()
            if role in text and spelling != wrapped.special_tokens_map.get(role)
        }
        self._check_markers(files, " ".join([text, *changed.values()]))
        if self.base.pooled_text:
            adapter_template = files.template if has_template else None
            return self._for_pooling(folder, self.base.pooled_text, adapter_template)
        template = self.base.template
        ends = self._named_ends(files)
        if has_template:
            tokenizer = self._tokenizer.with_chat_template(files.template)
            template = self._new_template(tokenizer, None, changed)
            ends |= find_turn_ends(tokenizer.wrapped, None)
        elif changed:
            template = self._new_template(self._tokenizer, self._options.chat_template, changed)
        vocabulary = self._tokenizer.vocabulary
        known = {token for token in ends if 0 <= token < vocabulary.size}
        return Prompting(template, end_tokens=frozenset(known - vocabulary.end_tokens))

    def _for_pooling(self, folder: Path, text: PooledText, template: Templates | None) -> Prompting:
        pooling = read_adapter_pooling(folder, text.pooling, self._config)
        source = template.get("default") if isinstance(template, dict) else template
        if pooling.template and source:
            pooling = replace(pooling, template=replace(pooling.template, source=source))
        if pooling == text.pooling:
            return self.base
        return Prompting(
            self.base.template,
            pooled_text=text.with_pooling(pooling),
            adapter_pooling=pooling,
            adapter_window=None if pooling.window == text.pooling.window else pooling.window,
        )

    def _named_ends(self, files: ChatFiles) -> set[int]:
        ends = set(files.end_ids)
        if spelling := files.special_tokens.get("eos_token"):
            if (token := self._tokenizer.backend.token_to_id(spelling)) is None:
                raise ModelError(f"Its end token {spelling!r:.60} is not a token of the model.")
            ends.add(token)
        return ends

    def _check_markers(self, files: ChatFiles, written: str) -> None:
        """A marker that only the adapter's tokenizer knows would reach the model as text."""
        for spelling, token in files.added_tokens.items():
            if spelling in written and self._tokenizer.backend.token_to_id(spelling) != token:
                raise ModelError(
                    f"Its chat template writes {spelling!r:.60}, which the model's tokenizer does "
                    f"not have as token {token}. Merge the adapter, and serve it as a model."
                )
