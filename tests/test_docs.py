"""The Python examples in the docs run."""

import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.parametrize("page", ["python.md", "kernels.md"])
def test_a_pages_example_runs(page, capsys):
    (example,) = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    exec(example, {})
    assert capsys.readouterr().out.strip()
