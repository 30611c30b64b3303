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
    pooling = read_pooling(folder, config) if find_modules(folder) else None
    if pooling is None:
        return base
    # sentence-transformers moves lowercasing into the tokenizer, and does not save the key again.
    pooling = replace(pooling, lowercase=pooling.lowercase or base.lowercase)
    for name, value in _shared(base).items():
        if (adapter_value := _shared(pooling)[name]) != value:
            raise ModelError(
                f"Its {name} is {adapter_value}, but the model's is {value}. "
                "Merge the adapter, and serve it as a model."
            )
    tokenizer = read_optional(folder / "tokenizer_config.json")
    template = None
    if pooling.template and base.template:
        template = replace(pooling.template, source=base.template.source)
    return replace(
        pooling,
        window=pooling.window or base.window,
        truncation_side=tokenizer.get("truncation_side", base.truncation_side),
        token_types=base.token_types,
        template=template,
    )
