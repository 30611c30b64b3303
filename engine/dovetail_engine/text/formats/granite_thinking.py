"""Granite 3.3's thoughts, after which it writes its answer between two more tags."""

from collections.abc import Collection

from dovetail_engine.text.formats.think_tags import ThinkTagsFormat


class GraniteThinkingFormat(ThinkTagsFormat):
    name = "granite"
    stray_markers = "<response>", "</response>"

    def detect(self, template: str, added_tokens: Collection[str]) -> bool:
        return all(sign in template for sign in (self.opener, "<response>", "<|start_of_role|>"))
