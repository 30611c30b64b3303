"""Reads what a checkpoint's files say of images. Whatever they say, its text model is served."""

import logging
from typing import Any, NamedTuple

from dovetail_engine.loader.config import parsed_config
from dovetail_engine.loader.files import ModelFiles
from dovetail_engine.loader.gguf.files import GGUFFiles
from dovetail_engine.loader.json_files import read_optional
from dovetail_engine.models.registry import BY_WRAPPER_TYPE
from dovetail_engine.models.vision.common import Preprocessing, Vision
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.fingerprint import digest_of

log = logging.getLogger(__name__)

_TEXT_ONLY = "This model reads only text."
_PROVENANCE = "_name_or_path", "transformers_version", "dtype", "torch_dtype", "model_type"


class FoundVision(NamedTuple):
    vision: Vision | None
    why_none: str = ""
    digest: str = ""
    """That of the settings which decide an image's features."""


def find_vision(files: ModelFiles | GGUFFiles) -> FoundVision:
    if isinstance(files, GGUFFiles):
        return FoundVision(None, "A model that is loaded from GGUF reads only text.")
    outer = files.outer_config
    wrapper = BY_WRAPPER_TYPE.get(str(outer.get("model_type")))
    if not (wrapper and isinstance(outer.get("vision_config"), dict)) or files.pooling:
        return FoundVision(None, _TEXT_ONLY)
    try:
        settings = _preprocessing(files)
        vision = wrapper.vision_module.from_transformers(parsed_config(outer), settings)
    except (ModelError, ArithmeticError, AttributeError, TypeError, ValueError) as error:
        problem = f"This model's vision tower cannot be served: {error}"
        log.warning("%s It will read only text.", problem)
        return FoundVision(None, problem)
    tower = {k: v for k, v in outer["vision_config"].items() if k not in _PROVENANCE}
    described = [tower, repr(vision.tower.config), repr(vision.layout), repr(vision.spec)]
    return FoundVision(vision, digest=digest_of(described))


def _preprocessing(files: ModelFiles) -> Preprocessing:
    """As in transformers, settings inside the whole processor's file come first."""
    settings: Any = read_optional(files.folder / "processor_config.json").get("image_processor")
    settings = settings or read_optional(files.folder / "preprocessor_config.json")
    settings = {name: value for name, value in settings.items() if value is not None}
    if not settings.get("do_resize", True):
        raise ModelError("An image processor with do_resize off is not supported.")
    return settings
