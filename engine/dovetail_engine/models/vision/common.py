"""What a family's `from_transformers` gives, and what several read in the same way."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from dovetail_engine.images.layout import ImageLayout
from dovetail_engine.layers.config import checked_heads
from dovetail_engine.layers.vision.patches import Normalisation
from dovetail_engine.layers.vision.tower import Tower, TowerConfig
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.images import ImageSpec
from dovetail_kernels.interface.attention import Heads

Preprocessing = Mapping[str, Any]
"""The image processor's settings. A family fills in those of its published checkpoints."""

LANCZOS = 1
BILINEAR = 2
BICUBIC = 3


class Vision(NamedTuple):
    layout: ImageLayout
    tower: Tower
    """It has no weights. A worker loads a copy."""
    spec: ImageSpec


def normalisation(settings: Preprocessing, normalises: bool = True) -> Normalisation:
    def channels(name: str, usual: float) -> tuple[float, ...]:
        value = settings.get(name, usual)
        red, green, blue = value if isinstance(value, list) else [value] * 3
        return float(red), float(green), float(blue)

    rescale = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    if settings.get("do_normalize", normalises):
        return Normalisation(
            float(rescale), channels("image_mean", 0.5), channels("image_std", 0.5)
        )
    return Normalisation(float(rescale), (0.0,) * 3, (1.0,) * 3)


def check_activation(name: str) -> None:
    if name != "gelu_pytorch_tanh":
        raise ModelError(f"The activation {name} is not supported, only gelu_pytorch_tanh.")


def axial_heads(query: int, kv: int, dim: int) -> Heads:
    if dim % 4:
        raise ModelError(f"A rope in two dimensions cannot turn heads of size {dim}.")
    return checked_heads(query, kv, dim)


def rope_theta(hf: Any, usual: float) -> float:
    return float((getattr(hf, "rope_parameters", None) or {}).get("rope_theta", usual))


def siglip_config(hf: Any, settings: Preprocessing, merge_size: int) -> TowerConfig:
    tower = hf.vision_config
    check_activation(tower.hidden_act)
    heads = tower.num_attention_heads
    return TowerConfig(
        hidden_size=tower.hidden_size,
        intermediate_size=tower.intermediate_size,
        heads=checked_heads(heads, heads, tower.hidden_size // heads),
        norm_eps=float(tower.layer_norm_eps),
        patch_size=tower.patch_size,
        merge_size=merge_size,
        out_size=hf.text_config.hidden_size,
        normalisation=normalisation(settings),
    )
