"""Compiled CPU kernels are reused until something that reaches their machine code changes."""

import json
import os
import shutil
import subprocess
import sys

import llvmlite
import numba
import pytest
from llvmlite import binding

from dovetail_kernels.cpu.runtime.cache import PACKAGE, cache_key

SCALE_THREE_BY_FIVE = """
import json, logging, torch
from dovetail_kernels.cpu.backend import cpu_kernels
from dovetail_kernels.cpu.runtime.native import CACHE_KEY

logging.basicConfig(level=logging.INFO)
x = torch.full((1, 1), 3.0)
cpu_kernels(threads=1).rowwise.scale(x, 5)
print(json.dumps([CACHE_KEY, x.item()]))
"""


@pytest.fixture
def package(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(PACKAGE, tmp_path / PACKAGE.name, ignore=ignored)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def run_copy(package, **variables):
    """In a new process: the key, the kernel's result, and whether it had to be compiled."""
    paths = {"PYTHONPATH": str(package.parent), "NUMBA_CACHE_DIR": str(package.parent / "cache")}
    done = subprocess.run(
        [sys.executable, "-B", "-c", SCALE_THREE_BY_FIVE],
        env=os.environ | paths | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return *json.loads(done.stdout), "Compiled the scale kernel" in done.stderr


def test_a_kernel_is_reused_until_a_callee_in_another_folder_changes(package):
    key, result, compiled = run_copy(package)
    assert (result, compiled) == (15, True)
    assert run_copy(package, NUMBA_NUM_THREADS="7") == (key, 15, False)
    edit(package / "cpu/runtime/simd.py", "FLOATS: _B.fmul", "FLOATS: _B.fadd")
    assert run_copy(package)[1:] == (8, True)


@pytest.mark.slow
def test_the_environment_can_force_a_new_compilation(package):
    settings = [("8", "3"), ("16", "3"), ("8", "1")]
    runs = [run_copy(package, DOVETAIL_CPU_LANES=n, NUMBA_OPT=level) for n, level in settings]
    assert [run[1:] for run in runs] == [(15, True)] * 3


def test_a_constant_outside_the_cpu_folder_changes_the_key(package):
    before = cache_key(8, package)
    edit(package / "interface/attention.py", "MAX_HEAD_DIM = ", "MAX_HEAD_DIM = 2 * ")
    assert cache_key(8, package) != before


def test_every_file_that_a_cpu_kernel_could_import_changes_the_key_and_no_other_does(package):
    paths = list(package.rglob("*.py"))
    key = cache_key(8, package)
    ignored = set()
    for path in paths:
        path.write_text(path.read_text() + "\n")
        before = key
        key = cache_key(8, package)
        if key == before:
            ignored.add(path)
    folders = [package / name for name in ("checks", "gpu", "reference")]
    assert package / "cpu/linear/panels.py" in paths
    assert ignored == {path for folder in folders for path in folder.rglob("*.py")}


def test_the_key_follows_paths_inside_the_package_but_not_its_location(package):
    assert cache_key(8, package) == cache_key(8)
    (package / "cpu/rowwise/decoder.py").rename(package / "cpu/rowwise/decoder2.py")
    assert cache_key(8, package) != cache_key(8)


def test_the_compiler_its_settings_the_processor_and_the_width_change_the_key(monkeypatch):
    keys = {cache_key(8), cache_key(16)}
    monkeypatch.setattr(numba.config, "OPT", 1)
    keys.add(cache_key(8))
    monkeypatch.setattr(llvmlite, "__version__", "0.0.1")
    keys.add(cache_key(8))
    monkeypatch.setattr(binding, "get_host_cpu_features", binding.FeatureMap)
    keys.add(cache_key(8))
    assert len(keys) == 5
