"""The protocols stay small, and their users cannot tell one back end from another."""

import ast
import dataclasses
from pathlib import Path

import pytest
import torch

from dovetail_kernels.backends import host_kernels
from dovetail_kernels.gpu.backend import triton_kernels
from dovetail_kernels.interface import Kernels

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def nodes():
    paths = [
        path for root in ("kernels", "engine", "serve_app") for path in (ROOT / root).rglob("*.py")
    ]
    return [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def test_no_protocol_has_over_a_dozen_methods(nodes):
    sizes = {
        node.name: sum(isinstance(x, ast.FunctionDef | ast.AsyncFunctionDef) for x in node.body)
        for node in nodes
        if isinstance(node, ast.ClassDef) and "Protocol" in " ".join(map(ast.unparse, node.bases))
    }
    assert {"Executor", "Runtime", "SamplingKernels"} <= sizes.keys()
    assert {name: size for name, size in sizes.items() if size > 12} == {}


def test_nothing_asks_which_back_end_it_has(nodes):
    parts = {"kernels", *(field.name for field in dataclasses.fields(Kernels))}
    asked = [
        ast.unparse(node.args[0])
        for node in nodes
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "hasattr")
    ]
    assert asked
    assert [
        name for name in asked if "kernels" in name and name.split(".")[-1].lstrip("_") in parts
    ] == []


def test_a_weight_of_another_back_end_is_refused():
    weight = triton_kernels(torch.device("cpu")).linear.pack(torch.ones(4, 4))
    with pytest.raises(TypeError, match="takes a PanelWeight, not a TritonWeight"):
        host_kernels(threads=1).linear.matmul(torch.ones(1, 4), weight, torch.ones(1, 4))
