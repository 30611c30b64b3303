"""Reads what a trainer saved beside an adapter about its chats, without loading a tokenizer."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dovetail_engine.loader.generation import listed_end_tokens
from dovetail_engine.loader.json_files import read_optional
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.text.chat import read_template_file

Templates = str | dict[str, str]
"""One chat template, or several by name."""


@dataclass(frozen=True, kw_only=True)
class ChatFiles:
    template: Templates | None
    special_tokens: dict[str, str]
    """Their spellings by role, such as `eos_token`."""
    end_ids: list[int]
    added_tokens: dict[str, int]


def _templates(folder: Path, config: dict[str, Any]) -> Templates | None:
    """As in transformers, template files outrank the entry in the tokenizer's config."""
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (default := folder / "chat_template.jinja").exists():
        files = {"default": default} | files
    named = {
        name: read_template_file(path, f"{path.name} cannot be read")
        for name, path in files.items()
    }
    if not named:
        listed = (read_optional(folder / "chat_template.json") | config).get("chat_template")
        if isinstance(listed, str | None):
            return listed
        if isinstance(listed, list):
            listed = {each["name"]: each["template"] for each in listed}
        if not (isinstance(listed, dict) and all(isinstance(t, str) for t in listed.values())):
            raise ModelError(f"Its chat_template must be text, not {listed!r:.40}.")
        named = listed
    return named["default"] if [*named] == ["default"] else named


def _special_tokens(saved: dict[str, Any]) -> dict[str, str]:
    tokens = {role: token for role, token in saved.items() if role.endswith("_token")}
    spellings = {role: t["content"] if isinstance(t, dict) else t for role, t in tokens.items()}
    return {role: text for role, text in spellings.items() if isinstance(text, str)}


def _added_tokens(folder: Path, config: dict[str, Any]) -> dict[str, int]:
    added = read_optional(folder / "added_tokens.json")
    for token, entry in config.get("added_tokens_decoder", {}).items():
        added[entry["content"]] = int(token)
    for entry in read_optional(folder / "tokenizer.json").get("added_tokens", ()):
        added[entry["content"]] = entry["id"]
    return added


def read_chat_files(folder: Path) -> ChatFiles:
    config = read_optional(folder / "tokenizer_config.json")
    generation = folder / "generation_config.json"
    try:
        return ChatFiles(
            template=_templates(folder, config),
            special_tokens=_special_tokens(
                read_optional(folder / "special_tokens_map.json") | config
            ),
            end_ids=listed_end_tokens(read_optional(generation), Path(generation.name)),
            added_tokens=_added_tokens(folder, config),
        )
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        problem = f"Its tokenizer's files are not as transformers saves them: {error!r:.100}."
        raise ModelError(problem) from error
