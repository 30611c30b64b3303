"""Completes a model's `Pooling` with what only its loaded tokenizer knows."""

from dataclasses import replace

from transformers import PreTrainedTokenizerFast

from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.pooling import Pooling


def with_tokenizer(
    pooling: Pooling, wrapped: PreTrainedTokenizerFast, chat_template: str | None
) -> Pooling:
    """`chat_template` is the text of the setting, which outranks the model's own."""
    pooling = replace(pooling, truncation_side=wrapped.truncation_side)
    if pooling.task == "score" and pooling.mode == "lasttoken" and not pooling.label_tokens:
        pooling = replace(pooling, label_tokens=_yes_and_no(wrapped))
    if pooling.template:
        model_template = wrapped.chat_template
        default = (
            model_template.get("default") if isinstance(model_template, dict) else model_template
        )
        source = chat_template or pooling.template.source or default
        if not source:
            raise ModelError("modality_config asks for messages, but there is no chat template.")
        return replace(pooling, template=replace(pooling.template, source=source))
    if pooling.task == "score" and any(wrapped.backend_tokenizer.encode("a", "a").type_ids):
        return replace(pooling, token_types="token_type_ids" in wrapped.model_input_names)
    return pooling


def _yes_and_no(wrapped: PreTrainedTokenizerFast) -> tuple[int, ...]:
    tokens = tuple(map(wrapped.backend_tokenizer.token_to_id, ("yes", "no")))
    if None in tokens:
        raise ModelError("The model is named as a reranker, but has no tokens for yes and no.")
    return tokens
