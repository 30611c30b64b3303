"""Gives a tensor the name that it has in the plain form of its model."""

import re

_RENAMES = [
    (r"^(model\.language_model|language_model\.model|model\.text_model)\.", "model."),
    (r"^(language_model\.(?=lm_head\.)|model\.(?=mtp\.))", ""),
    (r"^(?=(embed_tokens|layers|norm)\.)", "model."),  # A decoder that was saved with no head.
    (r"^(bert|roberta)\.", ""),
    (r"(?<=LayerNorm\.)gamma$", "weight"),
    (r"(?<=LayerNorm\.)beta$", "bias"),
]
_TOWER_RENAMES = [
    (r"^model\.", ""),
    (r"^(vision_tower\.)?vision_model\.", "vision_tower."),
    (r"^(vision_embedder|embed_vision\.multimodal_embedder)\.", "embed_vision."),
]
_VISION = re.compile(
    r"(model\.)?(visual|vision_(tower|model|embedder)|embed_vision|multi_modal_projector"
    r"|connector)(\.|$)"
)
_AUDIO = re.compile(r"(model\.)?(audio_tower|embed_audio)\.")


def text_model_name(name: str) -> str | None:
    """None stands for a tensor that only images or sound pass through."""
    return None if _VISION.match(name) or _AUDIO.match(name) else _renamed(name, _RENAMES)


def tower_name(name: str) -> str | None:
    """None stands for a tensor that is no part of a vision tower or of its projection."""
    return _renamed(name, _TOWER_RENAMES) if _VISION.match(name) else None


def _renamed(name: str, renames: list[tuple[str, str]]) -> str:
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name
