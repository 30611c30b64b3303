"""Finds the tokens with which a chat template ends the model's turn.

Fine-tuned models often keep their base model's end token in their config, and never write it.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from transformers import PreTrainedTokenizerFast

from dovetail_engine.text.formats.registry import TURN_ENDS, parsed_markers

_THOUGHT = "DovetailThought"
_ANSWER = "DovetailAnswer"
_THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")
_BRACKETED = re.compile(r"<.+>|\[.+\]")


def _templates(wrapped: PreTrainedTokenizerFast, override: str | None) -> Iterator[str]:
    model_template = wrapped.chat_template
    return filter(
        None,
        [
            override,
            *(model_template.values() if isinstance(model_template, dict) else [model_template]),
        ],
    )


def _render(wrapped: PreTrainedTokenizerFast, template: str, **fields: Any) -> str:
    """Renders a question and its answer. The result is empty if the template refuses them."""
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _ANSWER, **fields}]
    try:
        return wrapped.apply_chat_template(chat, chat_template=template, tokenize=False)
    except Exception:  # `ChatTemplate` reports a broken template.
        return ""


def find_turn_ends(
    wrapped: PreTrainedTokenizerFast, override: str | None, guessed: Iterable[int] = ()
) -> set[int]:
    """Returns the marker that follows an answer in each template, and the `guessed` end tokens.

    A marker that a template also writes between a thought and its answer closes only a message,
    as Harmony's `<|end|>` does, so it is left out.
    """
    markers = {
        added.content: token
        for token, added in wrapped.backend_tokenizer.get_added_tokens_decoder().items()
        if added.special or _BRACKETED.fullmatch(added.content)
    }
    ends = set(guessed)
    inside = {markers[text] for text in parsed_markers(markers) & markers.keys()}
    for template in _templates(wrapped, override):
        ends.update(markers[text] for text in TURN_ENDS & markers.keys() if text in template)
        after = _render(wrapped, template).partition(_ANSWER)[2].lstrip()
        if following := max(filter(after.startswith, markers), key=len, default=None):
            ends.add(markers[following])
        thinking = _render(wrapped, template, **dict.fromkeys(_THOUGHT_FIELDS, _THOUGHT))
        between = thinking.partition(_THOUGHT)[2].rpartition(_ANSWER)[0]
        inside.update(token for text, token in markers.items() if text in between)
    return ends - inside
