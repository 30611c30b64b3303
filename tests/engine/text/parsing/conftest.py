import pytest

pytest.register_assert_rewrite("tests.engine.text.parsing.reading")
