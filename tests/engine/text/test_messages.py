"""The shapes of message that clients send."""

import pytest

from dovetail_engine import RequestError
from dovetail_engine.text.messages import UNREADABLE_PART_NOTE, normalise


@pytest.mark.parametrize("kind", ["image_url", "input_audio", "file"])
def test_an_unreadable_part_is_a_note_in_a_result_and_an_error_elsewhere(kind):
    parts = [{"type": "text", "text": "a"}, {"type": kind, kind: {}}, {"type": "text", "text": "b"}]
    (result,) = normalise([{"role": "tool", "tool_call_id": "1", "content": parts}])
    assert result["content"] == f"a\n{UNREADABLE_PART_NOTE}\nb"
    with pytest.raises(RequestError, match=rf"messages\[0\].content\[1\].*{kind}"):
        normalise([{"role": "user", "content": parts}])
