"""Gives sequences the weights of their adapters."""

import shutil
import tempfile
import threading
import weakref
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file

from dovetail_engine.layers.model import Model
from dovetail_engine.loader.lora.catalog import (
    CONFIG,
    WEIGHTS,
    content_digest,
    fetch_adapter,
    refusal,
    unreadable,
)
from dovetail_engine.loader.lora.peft import read_pairs
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.lora import AdapterRef, AdapterWeights


class AdapterStore:
    """An adapter is mapped from a private copy of its file, for as long as anything uses it.

    So no change to the original reaches a request that has begun, and the adapters of waiting
    requests take no memory that the system cannot reclaim.
    """

    def __init__(self, model: Model, max_rank: int) -> None:
        self._shapes = {
            target.name: (target.rows, linear.in_features)
            for linear in model.adaptable()
            for target in linear.lora_targets
        }
        self._max_rank = max_rank
        self._in_use = weakref.WeakValueDictionary[str, AdapterWeights]()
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
            except OSError as error:
                raise unreadable(adapter.name, error) from None
            except SafetensorError as error:
                raise refusal(adapter.name, f"{WEIGHTS} may be cut short: {error}.") from None
            self._in_use[adapter.digest] = weights
        return weights

    def _read(self, adapter: AdapterRef) -> AdapterWeights:
        folder = fetch_adapter(adapter.source, adapter.revision)
        config = (folder / CONFIG).read_bytes()
        with tempfile.NamedTemporaryFile(prefix="dovetail-") as copy:
            shutil.copyfile(folder / WEIGHTS, copy.name)
            if content_digest(config, Path(copy.name)) != adapter.digest:
                raise ModelError("Its files have changed since the request arrived. Send it again.")
            tensors = load_file(copy.name)
        pairs = read_pairs(config, tensors, self._shapes, self._max_rank)
        return AdapterWeights(adapter.digest, pairs)
