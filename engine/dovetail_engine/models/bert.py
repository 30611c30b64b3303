"""BERT, RoBERTa and XLM-RoBERTa, as embedders and as cross-encoders."""

from typing import Any

from dovetail_engine.layers.classifier import Classifier
from dovetail_engine.layers.config import ModelConfig, checked_heads, stored_dtype
from dovetail_engine.layers.encoder import Encoder
from dovetail_engine.layers.rope import Rope
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.pooling import Pooling


def from_transformers(hf: Any, pooling: Pooling) -> Encoder:
    classifies = pooling.task == "score"
    only = {"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False}
    for name, value in only.items():
        if (given := getattr(hf, name, value)) != value:
            raise ModelError(f"An encoder whose {name} is {given} is not supported, only {value}.")
    if classifies and hf.num_labels != 1:
        raise ModelError(f"A reranker has one label, but this classifier has {hf.num_labels}.")
    is_bert = hf.model_type == "bert"
    width = hf.hidden_size
    heads = hf.num_attention_heads
    first_position = 0 if is_bert else hf.pad_token_id + 1
    config = ModelConfig(
        vocab_size=hf.vocab_size,
        hidden_size=width,
        intermediate_size=hf.intermediate_size,
        num_layers=hf.num_hidden_layers,
        heads=checked_heads(heads, heads, width // heads),
        rope=Rope(theta=1.0, share=0.0),
        max_positions=hf.max_position_embeddings - first_position,
        norm_eps=float(hf.layer_norm_eps),
        dtype=stored_dtype(hf.dtype),
        tied_head=False,
    )
    head = (
        ("pooler.dense", "classifier") if is_bert else ("classifier.dense", "classifier.out_proj")
    )
    classifier = Classifier(*head, width) if classifies else None
    return Encoder(config, pooling, hf.type_vocab_size, first_position, classifier)
