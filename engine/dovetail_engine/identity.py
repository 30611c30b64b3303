"""Names an engine's weights: those that it started with, and those of an update."""

from pathlib import Path

from dovetail_engine.core.engine import Engine
from dovetail_engine.fingerprint import engine_parts, image_part
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.loader.weight_files import safetensors_files
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.fingerprint import Parts
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.protocol.weights import WeightUpdate


class EngineIdentity:
    """Make it before the engine has a thread of its own. Any thread may then call it."""

    def __init__(self, checkpoint: Checkpoint, options: EngineOptions, engine: Engine) -> None:
        self.checkpoint = checkpoint
        self._options = options
        self._max_model_len = engine.capacity.max_model_len
        self._device_parts = engine.device_parts()
        self._reads_images = engine.reads_images
        self.first_parts: Parts = self._parts(checkpoint, None)

    def read_update(self, folder: Path, digest: str | None = None) -> WeightUpdate:
        """This checks the folder's config, and hashes its weights unless it has their `digest`."""
        if not folder.is_dir():
            raise ModelError(f"{folder} is not a folder.")
        for path in safetensors_files(folder):
            if not path.is_file():
                raise ModelError(f"The file {path.name} is missing.")
        folder = folder.resolve()  # Other workers may have another working directory.
        return WeightUpdate(folder, self._parts(self.checkpoint.with_weights(folder), digest))

    def _parts(self, checkpoint: Checkpoint, digest: str | None) -> Parts:
        parts = engine_parts(
            checkpoint, self._options, self._max_model_len, self._device_parts, digest
        )
        if self._reads_images:
            # An update that has no tower leaves the first one in place.
            with_tower = parts if checkpoint.open_tower() else self.first_parts
            parts["images"] = image_part(checkpoint, self._options, with_tower["weights"])
        return parts
