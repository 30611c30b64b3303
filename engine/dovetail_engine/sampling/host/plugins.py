"""Plug-in logits processors. The settings name them, and requests pass them arguments."""

import numbers
import pkgutil
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from dovetail_engine.protocol.errors import ModelError, RequestError
from dovetail_engine.protocol.params import SamplingParams
from dovetail_engine.protocol.sampling import SamplingMetadata


class PluginError(Exception):
    """A plug-in failed for one row."""


class Plugins:
    def __init__(self, paths: Iterable[str]) -> None:
        self._by_name: dict[str, Callable[..., Any]] = {}
        for path in paths:
            try:
                plugin = pkgutil.resolve_name(path)
            except Exception as error:  # Importing runs the module.
                raise ModelError(f"Cannot import the plug-in {path}: {error!r}") from error
            name = path.replace(":", ".").rpartition(".")[2]
            if not callable(plugin) or name in self._by_name:
                raise ModelError(f"The plug-in {path} must be a function with a name of its own.")
            self._by_name[name] = plugin

    def check(self, params: SamplingParams) -> None:
        for name in (params.logits_processor_args or {}).keys() - self._by_name.keys():
            raise RequestError(
                f"logits_processor_args names {name!r:.80}, but the plug-ins here are: "
                f"{', '.join(self._by_name) or 'none'}.",
                "logits_processor_args",
            )

    def due(self, params: SamplingParams, greedy: bool) -> dict[str, Any]:
        """The arguments of the plug-ins that a row needs, in the order of the settings."""
        arguments = params.logits_processor_args or {}
        return {
            name: arguments[name]
            for name, plugin in self._by_name.items()
            if name in arguments and not (greedy and getattr(plugin, "argmax_invariant", False))
        }

    def run(self, row: Tensor, metadata: SamplingMetadata) -> int | None:
        """Let a row's plug-ins edit it in turn, until one returns a token to emit."""
        for name, arguments in (metadata.plugins or {}).items():
            try:
                result = self._by_name[name](row, metadata.tokens, arguments)
            except (Exception, SystemExit) as error:
                raise PluginError(f"The plug-in {name} raised {error!r:.500}") from error
            if isinstance(result, Tensor) and result.shape == row.shape:
                row.copy_(result.detach())
            elif result is not None:
                token = result.item() if torch.is_tensor(result) and result.numel() == 1 else result
                if not isinstance(token, numbers.Integral) or not 0 <= int(token) < len(row):
                    raise PluginError(f"The plug-in {name} returned {result!r:.80}, not a token.")
                return int(token)
        return None
