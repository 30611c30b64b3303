"""A thought between `[THINK]` and `[/THINK]`, as Mistral's reasoning models write it."""

from dovetail_engine.text.formats.base import ThinkingFormat


class ThinkBracketsFormat(ThinkingFormat):
    name = "think_brackets"
    opener = "[THINK]"
    closer = "[/THINK]"
    markers = (opener, closer)
