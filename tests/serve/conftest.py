import os
import shutil

import pytest

from tests.serve.running import dovetail_serve


@pytest.fixture(scope="session")
def server(smollm2, tmp_path_factory):
    """`dovetail serve` on the real model, in an empty home, with its connections traced."""
    folder = tmp_path_factory.mktemp("server")
    (folder / "home").mkdir()
    strace = ["strace", "-Dfqq", "--seccomp-bpf", "-e", "trace=connect", "-o", folder / "strace"]
    with dovetail_serve(
        folder,
        smollm2,
        *("--served-model-name", "smol,alias", "--device", "cpu", "--max-model-len", 2048),
        *("--max-batch-size", 16, "--max-queued-requests", 8),
        before=strace if shutil.which("strace") else (),
        env=os.environ | {"HOME": str(folder / "home")},
    ) as running:
        yield running


@pytest.fixture
def client(server):
    return server.client
