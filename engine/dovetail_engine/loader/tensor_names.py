"""Gives a tensor the name that it has in the plain form of its model."""

import re

_RENAMES = [
    (r"^(model\.language_model|language_model\.model)\.", "model."),
    (r"^(language_model\.(?=lm_head\.)|model\.(?=mtp\.))", ""),
    (r"^(?=(embed_tokens|layers|norm)\.)", "model."),  # A decoder that was saved with no head.
    (r"^(bert|roberta)\.", ""),
    (r"(?<=LayerNorm\.)gamma$", "weight"),
    (r"(?<=LayerNorm\.)beta$", "bias"),
]
_OTHER_MODALITIES = re.compile(
    r"(model\.)?(visual|(vision|audio)_tower|vision_embedder|embed_(vision|audio)"
    r"|multi_modal_projector)\."
)


def text_model_name(name: str) -> str | None:
    """None stands for a tensor that only images or sound pass through."""
    if _OTHER_MODALITIES.match(name):
        return None
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name
