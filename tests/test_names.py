"""The three packages can be searched by name."""

import ast
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_each_class_name_is_used_once():
    files = [f for root in ("serve_app", "engine", "kernels") for f in (ROOT / root).rglob("*.py")]
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text())))
    names = Counter(node.name.strip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert "Scheduler" in names
    assert [name for name, count in names.items() if count > 1] == []
