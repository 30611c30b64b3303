import os

import pytest

from tests import plugins
from tests.serve.running import ROOT, dovetail_serve


@pytest.fixture(scope="session")
def server(smollm2, tmp_path_factory):
    """`dovetail serve` on the real model."""
    with dovetail_serve(
        tmp_path_factory.mktemp("server"),
        smollm2,
        *("--served-model-name", "smol,alias", "--device", "cpu", "--max-model-len", 2048),
        *("--max-batch-size", 16, "--max-queued-requests", 8, "--kv-cache-gb", 0.25),
        *("--logits-processors", ",".join([*plugins.PATHS, "examples.plugins:no_repeats"])),
        env=os.environ | {"PYTHONPATH": str(ROOT)},
    ) as running:
        yield running


@pytest.fixture
def client(server):
    return server.client
