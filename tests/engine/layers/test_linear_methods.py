"""A weight's format belongs to its linear method. No layer or model asks about it."""

import ast
from dataclasses import dataclass
from pathlib import Path

import torch

import dovetail_engine
from dovetail_engine.builder import build_engine
from dovetail_engine.layers.linear_methods import Matrix
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.worker.loading import ModelSource
from tests.engine.driving import PLAIN, engine_for, random_prompt, request, run


@dataclass(frozen=True)
class RowListMethod:
    """A format that the engine has never heard of: a list of rows, each stored negated."""

    def concatenate(self, parts):
        return [row for part in parts for row in part]

    def equal(self, a, b):
        return a == b

    def pack(self, packer, data, bias, dtype):
        return packer.pack(-torch.tensor(data, dtype=dtype), bias)


def test_a_new_method_mixes_with_floats_and_needs_no_change_to_a_layer(tiny_model):
    folder = tiny_model("llama-biased")
    options = EngineOptions(**PLAIN)
    source = ModelSource.open(Checkpoint(str(folder)), options)
    converted = []
    take_matrix = source.weights.take_matrix

    def take_some_as_lists(name, rows, columns, selected):
        matrix = take_matrix(name, rows, columns, selected)
        if not any(part in name for part in ("q_proj", "k_proj", "up_proj", "lm_head")):
            return matrix
        converted.append(name)
        return Matrix(RowListMethod(), (-matrix.data).tolist())

    source.weights.take_matrix = take_some_as_lists
    asked = request("a", random_prompt(20), max_tokens=3)
    mixed, floats = (
        run(e, asked)["a"] for e in (build_engine(source, options), engine_for(folder))
    )
    assert len(converted) == 7
    assert torch.equal(torch.stack(mixed.logits), torch.stack(floats.logits))


def test_no_layer_or_model_refers_to_a_format():
    root = Path(dovetail_engine.__file__).parent
    files = [*(root / "layers").glob("*.py"), *(root / "models").glob("*.py")]
    formats = {"Quantised", "Scheme", "scheme", "FloatMethod", "BlockMethod"}

    def names(file):
        nodes = ast.walk(ast.parse(file.read_text()))
        return {getattr(node, "id", None) or getattr(node, "attr", None) for node in nodes}

    assert [file.name for file in files if names(file) & formats] == ["linear_methods.py"]
