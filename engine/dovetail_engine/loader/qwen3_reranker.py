"""Qwen3-Reranker as it was first published, and as its many copies are.

Those files are a chat model's, with nothing from sentence-transformers, so only the name tells.
"""

import re
from pathlib import Path
from typing import Any

from dovetail_engine.protocol.pooling import MessageTemplate, Pooling

_NAME = re.compile(r"qwen3[-_]reranker", re.IGNORECASE)
_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {{ messages[0].content if messages[2:] else '' }}\n"
    "<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
)
"""The prompt that the model was trained with."""


def pooling_by_name(model: str, config: dict[str, Any]) -> Pooling | None:
    """The score is the probability of yes against no. The tokenizer supplies their ids."""
    path = Path(model)
    # A snapshot in the hub's cache is models--OWNER--NAME/snapshots/COMMIT.
    name = path.parts[-3] if path.parent.name == "snapshots" and path.parts[2:] else path.name
    if config.get("model_type") != "qwen3" or not _NAME.search(name):
        return None
    template = MessageTemplate(source=_TEMPLATE, format="flat")
    return Pooling(
        task="score", mode="lasttoken", sigmoid=True, prompt=_INSTRUCTION, template=template
    )
