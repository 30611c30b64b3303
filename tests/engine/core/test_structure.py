"""Rules of the engine's shape that no import contract can hold, checked on its source."""

import ast
import re
from pathlib import Path

import pytest

import dovetail_engine
from dovetail_engine.cache.allocation import Allocation
from dovetail_engine.core.answer import AnswerState
from dovetail_engine.core.sequence import Progress, Sequence, Timestamps

ROOT = Path(dovetail_engine.__file__).parent
MUTATORS = {"append", "extend", "insert", "pop", "remove", "clear", "sort", "reverse"}

WRITERS = {
    **dict.fromkeys([*Sequence.__slots__, *AnswerState.__slots__, *Allocation.__slots__]),
    **dict.fromkeys(Progress.__slots__, "core/scheduler.py"),
    **dict.fromkeys(Timestamps.__slots__, "core/stats.py"),
    "allocation": "core/admission.py",
}
"""The one file that may write each of a sequence's attributes from outside its class, if any."""

STEP_MESSAGES = {"output", "step", "inputs", "metadata"}
"""The variables that hold a step's messages, some of whose fields have the same names."""


def sources(*patterns):
    paths = [path for pattern in patterns for path in ROOT.glob(pattern)]
    return {path.relative_to(ROOT).as_posix(): path.read_text() for path in paths}


def written_attributes(tree):
    """Each `a.b` that is assigned, deleted, assigned into, or changed by a list's method."""
    for node in ast.walk(tree):
        target = None
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            target = node.value if isinstance(node, ast.Subscript) else node
        elif isinstance(node, ast.Attribute) and node.attr in MUTATORS:
            target = node.value
        if isinstance(target, ast.Attribute):
            yield target


def stray_writes(files):
    return [
        f"{name}: {ast.unparse(target)}"
        for name, source in files.items()
        for target in written_attributes(ast.parse(source))
        if ast.unparse(target.value) not in {"self", *STEP_MESSAGES}
        if WRITERS.get(target.attr, name) != name
    ]


def test_each_part_of_a_sequence_has_one_writer():
    files = sources("core/*.py", "spec_decode/*.py", "llm/*.py", "study.py")
    assert {*WRITERS.values()} - {None} <= files.keys()
    assert stray_writes(files) == []


@pytest.mark.parametrize(
    "line",
    [
        "sequence.progress.computed = 0",
        "progress.in_flight += 1",
        "sequence.answer.finished = True",
        "sequence.tokens.append(1)",
        "sequence.tokens[0] = 1",
        "del sequence.allocation",
        "a, sequence.timestamps.last_token_at = pair",
    ],
)
def test_a_second_writer_is_found(line):
    assert len(stray_writes({"core/step.py": line})) == 1


def own_attributes(nodes):
    return {
        node.attr
        for root in nodes
        for node in ast.walk(root)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if ast.unparse(node.value) == "self"
    }


def late_attributes(source):
    """Those that an object's constructor does not always set."""
    for kind in (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ClassDef)):
        declared = {ast.unparse(n.target) for n in kind.body if isinstance(n, ast.AnnAssign)}
        constructor = [n for n in kind.body if getattr(n, "name", "") == "__init__"]
        always = [n for c in constructor for n in c.body if not isinstance(n, ast.If | ast.For)]
        for name in own_attributes([kind]) - own_attributes(always) - declared:
            yield f"{kind.name}.{name}"


def test_an_object_has_all_its_attributes_when_its_constructor_returns():
    packages = "core", "executor", "worker", "spec_decode", "cache", "sampling", "telemetry"
    files = sources(*(f"{package}/**/*.py" for package in packages))
    assert [name for source in files.values() for name in late_attributes(source)] == []
    late = "class A:\n def __init__(self):\n  if x: self.b = 1\n def start(self): self.c = 1"
    assert sorted(late_attributes(late)) == ["A.b", "A.c"]


def test_only_the_choice_of_a_device_names_one():
    """The back ends differ in their kernels, so the sampler and the runner have no such branch."""
    names_a_device = re.compile(r"is_cpu|is_cuda|\.cuda\b|device\.type|[\"'](cpu|cuda)[\"']")
    files = sources("worker/*.py", "sampling/**/*.py", "executor/*.py", "core/*.py", "builder.py")
    assert [name for name in files if names_a_device.search(files[name])] == ["worker/device.py"]
