import functools
import gc
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest

# Torch reads this when it is imported. Its threads spin while they wait for each other, so beside
# a busy test worker a small operation takes many times as long on two threads as on one.
os.environ.setdefault("OMP_NUM_THREADS", "1")

from tests import backends, ordering

if not backends.ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton is first imported.

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def pytest_addoption(parser):
    parser.addoption("--shard", default="1/1", help="2/3 runs the second of three shares of tests")


def pytest_configure(config):
    """Property tests draw the same examples in every run, unless `--hypothesis-seed` is given."""
    config.addinivalue_line("markers", "ray: starts a Ray of its own")
    try:
        from hypothesis import HealthCheck, settings
    except ImportError:  # The GPU tests run without it.
        return
    settings.register_profile(
        "dovetail",
        derandomize=config.getoption("--hypothesis-seed", None) is None,
        print_blob=True,
        deadline=None,
        database=None,
        suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
    )
    settings.load_profile("dovetail")


def pytest_terminal_summary(terminalreporter, config):
    seed = config.getoption("--hypothesis-seed", None)
    if seed is not None and terminalreporter.stats.get("failed"):
        terminalreporter.write_line(
            f"To draw the same examples again: make test-full SEED={seed} ARGS='-k TEST_NAME'"
        )


def pytest_generate_tests(metafunc):
    """A test that takes `backend` runs on each, and with `dtype` in each type that suits it."""
    if {"backend", "dtype"} <= set(metafunc.fixturenames):
        pairs = [(name, dtype) for name in backends.NAMES for dtype in backends.DTYPES[name]]
        metafunc.parametrize(("backend", "dtype"), pairs, ids=str)
    elif "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", backends.NAMES)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    ordering.keep_shard(items, config.getoption("--shard"))
    ordering.arrange(items, grouped=config.pluginmanager.hasplugin("xdist"))


def pytest_collection_finish():
    """Spare each later garbage collection a walk over the libraries, which would stall a test."""
    gc.freeze()


@pytest.fixture
def device(backend, monkeypatch):
    return backends.select(backend, monkeypatch)


@pytest.fixture(scope="module")
def uninterpreted():
    """Calls a function in a process whose Triton kernels are for the compiler."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0", CUDA_VISIBLE_DEVICES=""):
            pool.submit(int).result()  # The process starts with its first task.
        yield lambda function, *given, **named: pool.submit(function, *given, **named).result()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny checkpoint, by its name in `tiny.VARIANTS`."""
    from tests import tiny

    return functools.cache(
        lambda variant="llama": tiny.save_model(tmp_path_factory.mktemp(variant), variant)
    )


@pytest.fixture(scope="session")
def tiny_vision(tmp_path_factory):
    """The folder of a tiny checkpoint that reads images, by its name in `tiny_vision.VARIANTS`."""
    from tests.tiny_vision import save_model

    return functools.cache(
        lambda variant="idefics3": save_model(tmp_path_factory.mktemp(variant), variant)
    )


@pytest.fixture(scope="session")
def smolvlm():
    """The folder of the real model that reads images."""
    from dovetail_engine.loader.files import ModelFiles

    return ModelFiles(SMOLVLM).fetch_weights()


@pytest.fixture(scope="session")
def smollm2():
    """The folder of the real model."""
    from dovetail_engine.loader.files import ModelFiles

    return ModelFiles(SMOLLM2).fetch_weights()
