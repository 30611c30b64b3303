"""Reads the JSON files of a checkpoint."""

import json
from pathlib import Path
from typing import Any

from dovetail_engine.protocol.errors import ModelError


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"Cannot read {path}: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    if not isinstance(content := _read(path), dict):
        raise ModelError(f"{path} does not hold a JSON object.")
    return content


def read_optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def read_json_list(path: Path) -> list[dict[str, Any]]:
    content = _read(path)
    if not (isinstance(content, list) and all(isinstance(each, dict) for each in content)):
        raise ModelError(f"{path} does not hold a list of JSON objects.")
    return content
