"""A checkpoint's sampling defaults and end tokens, checked at load and not at each request."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dovetail_engine.loader.files import ModelFiles
from dovetail_engine.protocol.errors import ModelError, RequestError
from dovetail_engine.protocol.params import SAMPLING_DEFAULTS, SamplingParams


def checked_defaults(given: Mapping[str, Any], file: Path) -> dict[str, Any]:
    """The sampling defaults that `given` sets, if a request could set them too."""
    defaults = {name: given[name] for name in SAMPLING_DEFAULTS if given.get(name) is not None}
    if isinstance(top_k := defaults.get("top_k"), float) and top_k.is_integer():
        defaults["top_k"] = int(top_k)
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise ModelError(f"{file} has a bad sampling default: {error}") from error
    return defaults


def generation_defaults(files: ModelFiles) -> dict[str, Any]:
    given, file = files.generation_config, files.folder / "generation_config.json"
    if (samples := given.get("do_sample")) not in (None, True, False):
        raise ModelError(f"do_sample in {file} must be true or false, not {samples!r:.40}.")
    greedy = samples is not None and not samples
    return checked_defaults(given | {"temperature": 0.0} if greedy else given, file)


def named_end_tokens(files: ModelFiles) -> list[int]:
    tokens: list[int] = []
    sources = {"config.json": files.config, "generation_config.json": files.generation_config}
    for name, source in sources.items():
        given = source.get("eos_token_id")
        ends = [end for end in (given if isinstance(given, list) else [given]) if end is not None]
        if not all(isinstance(end, int) for end in ends):
            raise ModelError(
                f"eos_token_id in {files.folder / name} must be a token id or a list of ids, "
                f"not {given!r:.40}."
            )
        tokens += ends
    return tokens
