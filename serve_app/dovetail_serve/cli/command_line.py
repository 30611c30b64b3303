"""Takes the settings out of a command line, which may be written as vLLM's are.

Typer cannot read those: a flag may take several words, have dotted keys, or be cut short.
"""

import os
import re
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dovetail_engine.from_vllm.given import as_flag, with_underscores
from dovetail_engine.from_vllm.shared import SHARED_NAMES
from dovetail_engine.from_vllm.table import FLAGS, SHORT_FLAGS
from dovetail_engine.from_vllm.translation import nearest_name
from dovetail_engine.from_vllm.verdicts import Arity
from dovetail_serve.settings import Settings, SettingsError
from dovetail_serve.settings.sources import FlagName


def arity_of_setting(name: str) -> Arity:
    field = Settings.model_fields[name]
    if field.annotation in (bool, bool | None):
        return Arity.SWITCH
    if name == "api_key" or (field.default == () and name != "models"):
        return Arity.ONE_OR_MORE
    return Arity.ONE


_ARITIES = {name: flag.arity for name, flag in FLAGS.items()}
_ARITIES |= {name: arity_of_setting(name) for name in Settings.model_fields}
_ARITIES |= {f"no_{name}": arity for name, arity in _ARITIES.items() if arity is Arity.SWITCH}


@dataclass(frozen=True)
class CommandLine:
    settings: dict[str, Any]
    """Their values are text, lists of text, or a switch's bool."""
    rest: list[str]
    """The command's own options, and then its arguments."""


@dataclass(frozen=True)
class _Word:
    place: int
    text: str


@dataclass(frozen=True)
class _Use:
    """One appearance of a flag."""

    name: str
    arity: Arity
    words: list[_Word]


def split_command_line(
    words: Sequence[str], own_options: Mapping[str, Arity], argument_names: list[str]
) -> CommandLine:
    """`own_options` are the command's flags that are not settings, such as --config and -o."""
    queue = deque(_Word(place, text) for place, text in enumerate(words))
    options: list[str] = []
    arguments: list[_Word] = []
    uses: list[_Use] = []
    while queue:
        word = queue.popleft()
        spelling = word.text.partition("=")[0].replace("_", "-")
        if word.text == "--":
            arguments += queue
            queue.clear()
        elif not _is_flag(word.text):
            arguments.append(word)
        elif spelling in own_options:
            options.append(word.text)
            if queue and own_options[spelling] is Arity.ONE and "=" not in word.text:
                options.append(queue.popleft().text)
        elif spelling[:2] in own_options:  # As in -oanswers.jsonl.
            options.append(word.text)
        else:
            uses.append(_read_flag(word, queue, own_options))

    missing = argument_names[len(arguments) :]
    if missing != ["model"] or _ends_with_the_model(uses, options):
        arguments += _take_back(uses, len(missing))
    arguments.sort(key=lambda word: word.place)
    if len(arguments) > len(argument_names):
        stray = arguments[len(argument_names)].text
        raise SettingsError(f"Unexpected argument {stray}. Settings are --name value.")
    return CommandLine(_settings(uses), [*options, "--", *(word.text for word in arguments)])


def _is_flag(text: str) -> bool:
    return re.match(r"--?[A-Za-z]", text) is not None


def _name(spelling: str) -> str:
    """The name, with any dotted keys, that a long, short or shortened flag stands for."""
    head, dot, keys = spelling.partition(".")
    name = SHORT_FLAGS.get(head) or with_underscores(head.lstrip("-"))
    # vLLM takes any start of a name that only one name has, and its own log suggests such flags.
    longer = [known for known in _ARITIES if known.startswith(name)]
    is_shortened = head.startswith("--") and len(longer) == 1
    if is_shortened and longer[0].removeprefix("no_") in {*FLAGS, *SHARED_NAMES}:
        name = longer[0]
    return name + dot + keys


def _read_flag(flag: _Word, queue: deque[_Word], own_options: Mapping[str, Arity]) -> _Use:
    """Take the flag's values off the front of `queue`."""
    spelling, equals, attached = re.sub(r"^-O(?=\w)", "-O=", flag.text).partition("=")
    name = _name(spelling)
    arity = Arity.ONE if "." in name else _ARITIES.get(name, Arity.ANY)
    if arity is Arity.ANY and (meant := nearest_name(spelling, own_options)):
        raise SettingsError(f"Unknown setting {spelling}. Did you mean {meant}?")
    if equals:
        return _Use(name, arity, [_Word(flag.place, attached)])

    words = []
    if arity is Arity.SWITCH and queue and queue[0].text.lower() in ("true", "false"):
        words.append(queue.popleft())
    if arity in (Arity.ONE, Arity.ONE_OR_MORE):
        # A value may begin with a dash, as a key may. But `--api-key $UNSET --port 1` has no key.
        if not queue or _is_known_flag(queue[0].text, own_options):
            raise SettingsError(f"{as_flag(name)} needs a value.")
        words.append(queue.popleft())
    if arity in (Arity.ONE_OR_MORE, Arity.ANY):
        while queue and not _is_flag(queue[0].text) and queue[0].text != "--":
            words.append(queue.popleft())
    return _Use(name, arity, words)


def _is_known_flag(text: str, own_options: Mapping[str, Arity]) -> bool:
    spelling = text.partition("=")[0]
    name = _name(spelling).partition(".")[0]
    return _is_flag(text) and (spelling in own_options or name in _ARITIES)


def _spare_words(uses: list[_Use]) -> list[tuple[_Use, _Word]]:
    """The words that their flags can do without."""
    return [(use, word) for use in uses for word in use.words[0 if use.arity is Arity.ANY else 1 :]]


def _ends_with_the_model(uses: list[_Use], options: list[str]) -> bool:
    """Whether the last spare word is the model, as in `--served-model-name a MODEL`."""
    spare = _spare_words(uses)
    if not spare or any(use.name in ("model", "models") for use in uses):
        return False
    has_config = any(option.startswith("--config") for option in options)
    if not (has_config or os.environ.get("DOVETAIL_MODEL") or os.environ.get("DOVETAIL_MODELS")):
        return True
    text = spare[-1][1].text
    return not re.search("[={]", text) and ("/" in text or Path(text).exists())


def _take_back(uses: list[_Use], count: int) -> list[_Word]:
    """Take the last `count` spare words from their flags."""
    taken = _spare_words(uses)[-count:] if count else []
    for use, word in taken:
        use.words.remove(word)
    return [word for _, word in taken]


def _settings(uses: list[_Use]) -> dict[str, Any]:
    """Of a flag that is repeated, the last use counts, unless it is a list."""
    settings: dict[str, Any] = {}
    for use in uses:
        name = FlagName(use.name)
        texts = [word.text for word in use.words]
        if use.arity is Arity.SWITCH and not texts:
            settings[FlagName(name.removeprefix("no_"))] = not name.startswith("no_")
        elif use.arity is Arity.ONE_OR_MORE and name != "api_key":
            settings[name] = [*settings.get(name, []), *texts]
        elif name.endswith("+") and name in settings:
            settings[name] += f",{texts[0]}"
        else:
            settings[name] = texts[0] if len(texts) == 1 else texts or True
    return settings
