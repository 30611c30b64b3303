"""Gives sequences the weights of their adapters."""

import shutil
import tempfile
import threading
import weakref
from collections import deque
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file

from dovetail_engine.layers.lora import LoraLimits
from dovetail_engine.layers.model import Model
from dovetail_engine.layers.vision.tower import Tower
from dovetail_engine.loader.lora.files import (
    CONFIG,
    WEIGHTS,
    changing,
    check_complete,
    content_digest,
    fetch_adapter,
    refusal,
    unreadable,
)
from dovetail_engine.loader.lora.peft import PeftReader
from dovetail_engine.loader.lora.versions import changed_lately
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.lora import AdapterRef, AdapterWeights


class AdapterStore:
    """An adapter is mapped from a private copy of its file, for as long as anything uses it.

    So no change to the original reaches a request that has begun, and the adapters of waiting
    requests take no memory that the system cannot reclaim.
    """

    def __init__(self, model: Model, limits: LoraLimits, tower: Tower | None = None) -> None:
        self._reader = PeftReader(model, limits, tower)
        self._in_use = weakref.WeakValueDictionary[str, AdapterWeights]()
        self._latest = deque[AdapterWeights](maxlen=limits.slots)
        """These stay mapped even if idle, to serve while their files are being replaced."""
        self._loading = threading.Lock()

    def load(self, adapter: AdapterRef) -> AdapterWeights:
        """Any thread but the step loop's may call this."""
        if weights := self._in_use.get(adapter.digest):
            return weights
        with self._loading:
            try:
                weights = self._in_use.get(adapter.digest) or self._read(adapter)
            except ModelError as error:
                raise refusal(adapter.name, error) from None
            except SafetensorError as error:
                raise refusal(adapter.name, f"{WEIGHTS} may be cut short: {error}.") from None
            self._in_use[adapter.digest] = weights
        return weights

    def _read(self, adapter: AdapterRef) -> AdapterWeights:
        with tempfile.NamedTemporaryFile(prefix="dovetail-") as copy:
            try:
                config = _copy(adapter, Path(copy.name))
            except ModelError:
                if changed_lately(Path(adapter.source).expanduser()):
                    raise changing(adapter.name) from None
                raise
            tensors = load_file(copy.name)
        weights = self._reader.read(adapter.digest, config, tensors)
        self._latest.append(weights)
        return weights


def _copy(adapter: AdapterRef, destination: Path) -> bytes:
    """Copy the weights and return the config, if the files still hold what `adapter` names."""
    folder = fetch_adapter(adapter.source, adapter.revision)
    check_complete(folder)
    try:
        config = (folder / CONFIG).read_bytes()
        shutil.copyfile(folder / WEIGHTS, destination)
    except OSError as error:
        raise unreadable(error) from None
    if content_digest(config, destination) != adapter.digest:
        raise ModelError("Its files have changed, or they differ between the server's nodes.")
    return config
