"""A thought between `<think>` and `</think>`, as Qwen3, SmolLM3 and DeepSeek-R1 write it."""

from dovetail_engine.text.formats.base import ThinkingFormat


class ThinkTagsFormat(ThinkingFormat):
    name = "think_tags"
    opener = "<think>"
    closer = "</think>"
    markers = (opener, closer)
