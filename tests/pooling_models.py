"""Tiny embedders and rerankers, laid out as published ones are, and texts for them."""

import json
import random

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests import tiny

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WORDS = "the quick brown fox jumps over a lazy dog while Zoë reads 42 naïve 日本 poems !".split()  # noqa: SIM905


def texts(*lengths):
    return [" ".join(random.Random(n).choices(WORDS, k=n)) for n in lengths]


def vectors(llm, given, **options):
    return np.array([result.outputs.embedding for result in llm.embed(given, **options)])


def scores(llm, *given, **options):
    return np.array([result.outputs.score for result in llm.score(*given, **options)])


def save_unigram(folder):
    """A tokenizer with XLM-RoBERTa's special tokens and template."""
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *(f"▁{word}" for word in WORDS), "▁", *"as<>/"]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=3))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Metaspace()
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>",
        pair="<s> $A </s> </s> $B </s>",
        special_tokens=[("<s>", 0), ("</s>", 2)],
    )
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)
    wrapped.model_max_length = 64
    wrapped.save_pretrained(folder)


def save_tiny(folder, kind, auto, dtype=torch.float32, **options):
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.for_model(kind, **tiny.SHAPE | options))
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter) * (parameter.ndim == 1)
    model.to(dtype).save_pretrained(folder)
    return folder


def save_xlm(folder, auto=transformers.AutoModel, **options):
    shape = {"max_position_embeddings": 66, "type_vocab_size": 1, "num_labels": 1} | options
    save_unigram(save_tiny(folder, "xlm-roberta", auto, **shape))
    return folder


def add_modules(folder, mode, *others):
    names = ["Transformer", "Pooling", *others]
    listed = [
        {"idx": i, "name": str(i), "path": f"{i}_{name}" if i else ""}
        | {"type": f"sentence_transformers.models.{name}"}
        for i, name in enumerate(names)
    ]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    pooling = {"word_embedding_dimension": 48, "pooling_mode_mean_tokens": False}
    (folder / "1_Pooling/config.json").write_text(
        json.dumps(pooling | {f"pooling_mode_{mode}": True})
    )
    return folder


def save_qwen3_embedding(folder):
    """Laid out as Qwen3-Embedding is: no head, no prefix, and a closing end token."""
    tiny.save_tokenizer(save_tiny(folder, "qwen3", transformers.AutoModel, head_dim=16))
    wrapped = transformers.AutoTokenizer.from_pretrained(folder, pad_token="<|end|>")
    closing = processors.TemplateProcessing(single="$A <|end|>", special_tokens=[("<|end|>", 1)])
    wrapped.backend_tokenizer.post_processor = closing
    wrapped.save_pretrained(folder)
    return add_modules(folder, "lasttoken", "Normalize")


def edit(file, **keys):
    content = json.loads(file.read_text()) if file.exists() else {}
    file.write_text(json.dumps(content | keys))
