"""Reads what sentence-transformers saved beside an adapter for an embedder or a reranker."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from dovetail_engine.loader.json_files import read_optional
from dovetail_engine.loader.pooling import find_modules, read_pooling
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.pooling import Pooling


def _shared(pooling: Pooling) -> dict[str, object]:
    """What all of a model's adapters have in common, since they share its workers and tokenizer."""
    return {
        "task": pooling.task,
        "pooling mode": pooling.mode,
        "LogitScore": pooling.label_tokens,
        "do_lower_case": pooling.lowercase,
        "use of messages": pooling.template is not None,
    }


def read_adapter_pooling(folder: Path, base: Pooling, config: dict[str, Any]) -> Pooling:
    """`base` and `config` are the model's. Any chat template is left as the model has it."""
    own = read_pooling(folder, config) if find_modules(folder) else None
    if own is None:
        return base
    # sentence-transformers moves lowercasing into the tokenizer, and does not save the key again.
    own = replace(own, lowercase=own.lowercase or base.lowercase)
    for name, value in _shared(base).items():
        if (given := _shared(own)[name]) != value:
            raise ModelError(
                f"Its {name} is {given}, but the model's is {value}. "
                "Merge the adapter, and serve it as a model."
            )
    tokenizer = read_optional(folder / "tokenizer_config.json")
    template = own.template and base.template and replace(own.template, source=base.template.source)
    return replace(
        own,
        window=own.window or base.window,
        truncation_side=tokenizer.get("truncation_side", base.truncation_side),
        token_types=base.token_types,
        template=template,
    )
