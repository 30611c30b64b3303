"""Reads how an embedder or a reranker takes its texts. This does not import torch.

That is the config of sentence-transformers' Transformer module, and some of the tokenizer's. Each
key that could change a result is either followed or refused.
"""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, get_args

from dovetail_engine.loader.json_files import read_optional
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.pooling import MessageFormat, MessageTemplate, Pooling

_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
"""Old releases named the file after the model's family."""

_KEYS = (
    *("max_seq_length", "do_lower_case", "unpad_inputs", "backend"),
    *("transformer_task", "modality_config", "module_output_name", "processing_kwargs"),
    *("model_args", "config_args", "tokenizer_args"),
    *("model_kwargs", "config_kwargs", "processor_kwargs"),
)
_IDLE_LOADER_KEYS = (
    "trust_remote_code",
    "dtype",
    "torch_dtype",
    "attn_implementation",
    "use_cache",
)
_TOKENIZER_KEYS = ("trust_remote_code", "padding_side", "use_fast", "model_max_length")
_PADDING_KEYS = ("padding", "padding_side", "pad_to_multiple_of", "return_tensors")
_USUAL_CALL = {"truncation": (True, "longest_first"), "add_special_tokens": (True,)}
_NOT_VARIABLES = (
    *("max_length", "truncation", "padding", "return_tensors", "restore_suffix"),
    *("chat_template", "tokenize", "return_dict", "tokenizer_kwargs", "conversation", "messages"),
)


class _Section:
    """An object in the file, which knows its own path for errors."""

    def __init__(self, values: Any, file: str, path: str = "") -> None:
        self._file = file
        self._path = path
        if not isinstance(values, dict | None):
            raise ModelError(f"{path.rstrip('.')} in {file} must be a JSON object.")
        self.values: dict[str, Any] = values or {}

    def section(self, *names: str) -> "_Section":
        """The object under the first of these names that the file has."""
        name = next((name for name in names if name in self.values), names[0])
        return _Section(self.values.get(name), self._file, f"{self._path}{name}.")

    def allow_only(self, keys: Collection[str]) -> None:
        for key, value in self.values.items():
            if key not in keys and value not in (None, {}):
                self.refuse(key)

    def expect(self, key: str, allowed: Collection[Any]) -> None:
        if key in self.values and self.values[key] not in allowed:
            self.refuse(key)

    def refuse(self, key: str) -> NoReturn:
        value = self.values[key]
        raise ModelError(f"{self._path}{key} = {value!r:.80} in {self._file} is not supported.")


def read_inputs(folder: Path, pooling: Pooling, has_modules: bool) -> Pooling:
    """Without modules.json, sentence-transformers reads only the tokenizer's files."""
    module = _module_config(folder) if has_modules else _Section({}, "")
    module.allow_only(_KEYS)
    module.section("model_args", "model_kwargs").allow_only(_IDLE_LOADER_KEYS)
    module.section("config_args", "config_kwargs").allow_only(_IDLE_LOADER_KEYS)
    loading = module.section("tokenizer_args", "processor_kwargs")
    loading.allow_only(_TOKENIZER_KEYS)
    _check_output(module, pooling)
    tokenizer = read_optional(folder / "tokenizer_config.json")
    window = (
        _call_length(module.section("processing_kwargs"))
        or loading.values.get("model_max_length")
        or module.values.get("max_seq_length")
        or tokenizer.get("model_max_length")
    )
    template = _message_template(module)
    if not has_modules and (
        tokenizer.get("chat_template") or (folder / "chat_template.jinja").exists()
    ):
        template = MessageTemplate()
    if template and pooling.task == "score":
        module.expect("do_lower_case", (False, None))
    return replace(
        pooling,
        window=int(window) if isinstance(window, int | float) and 0 < window < 2**31 else None,
        lowercase=bool(module.values.get("do_lower_case")),
        template=template,
    )


def _module_config(folder: Path) -> _Section:
    for family in _FAMILIES:
        name = f"sentence_{family}_config.json"
        if values := read_optional(folder / name):
            return _Section(values, name)
    return _Section({}, "")


def _check_output(module: _Section, pooling: Pooling) -> None:
    """Refuses a module that hands on something other than final states or logits."""
    tasks: tuple[str, ...]
    if pooling.task == "embed":
        tasks = ("feature-extraction",)
    elif pooling.label_tokens:
        tasks = ("text-generation", "any-to-any")
    else:
        tasks = ("sequence-classification",)
    module.expect("transformer_task", tasks)
    output = "last_hidden_state" if pooling.task == "embed" else "logits"
    modalities = module.section("modality_config")
    if modalities.values and not modalities.values.keys() & {"text", "message"}:
        module.refuse("modality_config")
    used = modalities.section("message", "text")
    used.expect("method", ("forward",))
    used.expect("method_output_name", (output, [output]))
    if pooling.task == "embed":
        module.expect("module_output_name", (None, "token_embeddings"))


def _call_length(processing: _Section) -> Any:
    """Checks the arguments with which the tokenizer is called, and gives any length in them."""
    length = None
    for name in ("text", "common"):
        call = processing.section(name)
        call.allow_only(("max_length", "logits_to_keep", *_PADDING_KEYS, *_USUAL_CALL))
        for key, allowed in _USUAL_CALL.items():
            call.expect(key, allowed)
        length = call.values.get("max_length") or length
    return length


def _message_template(module: _Section) -> MessageTemplate | None:
    modalities = module.section("modality_config")
    if "message" not in modalities.values:
        return None
    message = modalities.section("message")
    message.expect("format", get_args(MessageFormat))
    variables = module.section("processing_kwargs").section("chat_template")
    variables.allow_only(variables.values.keys() - _NOT_VARIABLES)
    return MessageTemplate(format=message.values.get("format", "auto"), variables=variables.values)
