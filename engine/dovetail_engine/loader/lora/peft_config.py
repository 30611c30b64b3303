"""Reads `adapter_config.json`. As in PEFT, a key that PEFT does not know is ignored."""

import json
import math
import re
from typing import Any

from dovetail_engine.protocol.errors import ModelError

UNSUPPORTED = frozenset(
    {
        "alora_invocation_tokens",
        "arrow_config",
        "astra_config",
        "bias",
        "corda_config",
        "init_lora_weights",
        "kasa_config",
        "layer_replication",
        "loftq_config",
        "lora_bias",
        "lora_ga_config",
        "megatron_config",
        "monteclora_config",
        "trainable_token_indices",
        "use_bdlora",
        "use_dora",
        "use_qalora",
        "velora_config",
    }
)
"""PEFT's settings that change what an adapter computes, and that Dovetail does not apply."""

_HARMLESS = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}
"""Other ways to initialise, such as PiSSA, change the base model's weights."""


class PeftConfig:
    def __init__(self, text: bytes) -> None:
        """`text` must be valid JSON."""
        config = json.loads(text)
        if not isinstance(config, dict) or config.get("peft_type") != "LORA":
            raise ModelError("Its peft_type must be LORA.")
        for name, value in config.items():
            if value and name in UNSUPPORTED and value not in _HARMLESS.get(name, ()):
                raise ModelError(f"Its setting {name}={json.dumps(value):.60} is not supported.")
        self._config: dict[str, Any] = config

    def saves_whole(self, module: str) -> bool:
        """Whether `modules_to_save` names this module, or one that it is part of."""
        names = self._config.get("modules_to_save")
        return isinstance(names, list) and any(f"{name}." in f"{module}." for name in names)

    def rank(self, key: str) -> int:
        """`key` is the name of the adapted module or parameter."""
        return int(self._setting("r", "rank_pattern", key))

    def scale(self, key: str) -> float:
        alpha = self._setting("lora_alpha", "alpha_pattern", key)
        rank = self.rank(key)
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)

    def key_of(self, module: str) -> str:
        """PEFT matches its patterns with a weight's name, if that is what was targeted."""
        targets = self._config.get("target_parameters")
        weight = f"{module}.weight"
        if isinstance(targets, list) and any(f".{weight}".endswith(f".{t}") for t in targets):
            return weight
        return module

    def _setting(self, name: str, patterns: str, key: str) -> float:
        """As in PEFT, the first pattern that matches the end of a key overrides a setting."""
        value = self._config.get(name, 8)
        try:
            for pattern, module_value in (self._config.get(patterns) or {}).items():
                if re.match(rf"(.*\.)?({pattern})$", key):
                    value = module_value
                    break
        except (AttributeError, re.error):
            raise ModelError(f"Its {patterns} must map regular expressions to numbers.") from None
        if not (isinstance(value, int | float) and abs(value) < 1e30):
            raise ModelError(f"Its {name} must be a number, not {value!r:.40}.")
        return value
