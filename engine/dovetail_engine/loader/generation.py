"""A checkpoint's sampling defaults, end tokens and bans, which are checked once, at load."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dovetail_engine.loader.files import ModelFiles
from dovetail_engine.protocol.errors import ModelError, RequestError
from dovetail_engine.protocol.params import SAMPLING_DEFAULTS, SamplingParams
from dovetail_engine.text.vocabulary import TokenBans


def checked_defaults(config: Mapping[str, Any], file: Path) -> dict[str, Any]:
    """The sampling defaults that `config` sets, if a request could set them too."""
    defaults = {name: config[name] for name in SAMPLING_DEFAULTS if config.get(name) is not None}
    if isinstance(top_k := defaults.get("top_k"), float) and top_k.is_integer():
        defaults["top_k"] = int(top_k)
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise ModelError(f"{file} has a bad sampling default: {error}") from error
    return defaults


def generation_defaults(files: ModelFiles) -> dict[str, Any]:
    config = files.generation_config
    file = files.folder / "generation_config.json"
    if (samples := config.get("do_sample")) not in (None, True, False):
        raise ModelError(f"do_sample in {file} must be true or false, not {samples!r:.40}.")
    greedy = samples is not None and not samples
    return checked_defaults(config | {"temperature": 0.0} if greedy else config, file)


def listed_end_tokens(config: Mapping[str, Any], file: Path) -> list[int]:
    value = config.get("eos_token_id")
    ends = [end for end in (value if isinstance(value, list) else [value]) if end is not None]
    if not all(isinstance(end, int) for end in ends):
        raise ModelError(
            f"eos_token_id in {file} must be a token id or a list of ids, not {value!r:.40}."
        )
    return ends


def named_end_tokens(files: ModelFiles) -> list[int]:
    return [
        *listed_end_tokens(files.config, files.folder / "config.json"),
        *listed_end_tokens(files.generation_config, files.folder / "generation_config.json"),
    ]


def _token_ids(value: Any, name: str) -> tuple[int, ...]:
    if not (isinstance(value, list) and all(type(token) is int and token >= 0 for token in value)):
        raise ModelError(f"The model's {name} must hold token ids, not {value!r:.40}.")
    return tuple(value)


def token_bans(files: ModelFiles) -> TokenBans:
    """The tokens that transformers' `generate` never draws. Old checkpoints have one config."""
    config = files.generation_config or files.config
    always = _token_ids(config.get("suppress_tokens") or [], "suppress_tokens")
    first = _token_ids(config.get("begin_suppress_tokens") or [], "begin_suppress_tokens")
    listed = config.get("bad_words_ids") or []
    runs = [
        _token_ids(run, "bad_words_ids") for run in (listed if type(listed) is list else [listed])
    ]
    return TokenBans(tuple(sorted({*always})), first, tuple(filter(None, runs)))
