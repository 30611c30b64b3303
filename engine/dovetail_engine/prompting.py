"""Chooses a request's chat template, end tokens and pooling: the model's, or its adapter's."""

import copy
import functools
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.loader.files import ModelFiles
from dovetail_engine.loader.lora.catalog import AdapterCatalog
from dovetail_engine.loader.lora.chat_files import ChatFiles, Templates, read_chat_files
from dovetail_engine.loader.lora.files import refusal
from dovetail_engine.loader.lora.pooling_files import adapter_pooling
from dovetail_engine.loader.turn_ends import find_turn_ends
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.fingerprint import digest_of
from dovetail_engine.protocol.lora import AdapterRef
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.protocol.pooling import Pooling
from dovetail_engine.protocol.request import Request
from dovetail_engine.text.chat import ChatTemplate
from dovetail_engine.text.pooled_text import PooledText
from dovetail_engine.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Prompting:
    """How the requests for a model, or for one of its adapters, begin and end."""

    template: ChatTemplate
    adapter: AdapterRef | None = None
    end_tokens: frozenset[int] = frozenset()
    """Those that the adapter adds to the model's."""
    pooled_text: PooledText | None = None
    """Only an embedder or a reranker has this."""
    own_pooling: Pooling | None = None
    """The adapter's, if it is not the model's."""
    own_window: int | None = None
    """The adapter's `max_seq_length`, if it is not the model's."""

    def window(self, max_model_len: int) -> int:
        return min(self.own_window or max_model_len, max_model_len)

    def apply(self, requests: list[Request]) -> list[Request]:
        if self.adapter is None:
            return requests
        return [replace(r, adapter=self.adapter, end_tokens=self.end_tokens) for r in requests]

    def fingerprint_parts(self) -> dict[str, str]:
        """The parts that an engine does not know."""
        parts = self.template.fingerprint_parts()
        if self.adapter:
            parts["adapter"] = self.adapter.digest
        if self.end_tokens:
            parts["adapter_end_tokens"] = str(sorted(self.end_tokens))
        if self.own_pooling:
            parts["adapter_pooling"] = digest_of(asdict(self.own_pooling))
        return parts


def _joined(templates: Templates | None) -> str:
    return "\n".join(templates.values()) if isinstance(templates, dict) else templates or ""


class PromptingCatalog:
    """Trainers save a copy of the tokenizer with an adapter. Only what differs in it counts.

    So the `chat_template` setting applies to an adapter whose template is the model's own.
    """

    def __init__(
        self, checkpoint: Checkpoint, options: EngineOptions, adapters: AdapterCatalog
    ) -> None:
        self._tokenizer = tokenizer = checkpoint.tokenizer
        self._config = checkpoint.files.config if isinstance(checkpoint.files, ModelFiles) else {}
        self._options = options
        self._adapters = adapters
        self._of_folder = functools.lru_cache(64)(self._read)
        self.base = Prompting(
            self._new_template(tokenizer, options.chat_template, {}),
            pooled_text=PooledText(tokenizer, checkpoint.pooling) if checkpoint.pooling else None,
        )

    def of(self, adapter: AdapterRef | None) -> Prompting:
        """This may read the adapter's files."""
        if adapter is None:
            return self.base
        try:
            return replace(self._of_folder(self._adapters.folder(adapter)), adapter=adapter)
        except ModelError as error:
            raise refusal(adapter.name, error) from None

    def _new_template(
        self, tokenizer: Tokenizer, override: str | None, special_tokens: dict[str, str]
    ) -> ChatTemplate:
        variables = special_tokens | dict(self._options.default_chat_template_kwargs or {})
        return ChatTemplate(
            tokenizer, override, self._options.chat_template_date, variables=variables
        )

    def _read(self, folder: Path) -> Prompting:
        files = read_chat_files(folder)
        wrapped = self._tokenizer.wrapped
        has_own = bool(files.template) and files.template != wrapped.chat_template
        text = _joined(files.template if has_own else self.base.template.source)
        changed = {
            role: spelling
            for role, spelling in files.special_tokens.items()
            if role in text and spelling != wrapped.special_tokens_map.get(role)
        }
        self._check_markers(files, " ".join([text, *changed.values()]))
        if self.base.pooled_text:
            own_template = files.template if has_own else None
            return self._for_pooling(folder, self.base.pooled_text, own_template)
        template = self.base.template
        ends = self._named_ends(files)
        if has_own:
            tokenizer = self._tokenizer_with(files.template)
            template = self._new_template(tokenizer, None, changed)
            ends |= find_turn_ends(tokenizer.wrapped, None)
        elif changed:
            template = self._new_template(self._tokenizer, self._options.chat_template, changed)
        vocabulary = self._tokenizer.vocabulary
        known = {token for token in ends if 0 <= token < vocabulary.size}
        return Prompting(template, end_tokens=frozenset(known - vocabulary.end_tokens))

    def _for_pooling(self, folder: Path, text: PooledText, template: Templates | None) -> Prompting:
        own = adapter_pooling(folder, text.pooling, self._config)
        source = template.get("default") if isinstance(template, dict) else template
        if own.template and source:
            own = replace(own, template=replace(own.template, source=source))
        if own == text.pooling:
            return self.base
        window = None if own.window == text.pooling.window else own.window
        return replace(
            self.base, pooled_text=text.with_pooling(own), own_pooling=own, own_window=window
        )

    def _tokenizer_with(self, template: Templates | None) -> Tokenizer:
        """The copy shares the model's vocabulary, so it takes no memory."""
        tokenizer = copy.copy(self._tokenizer)
        tokenizer.wrapped = copy.copy(tokenizer.wrapped)
        tokenizer.wrapped.chat_template = template
        return tokenizer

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
