import shutil

import pytest

from tests.serve.in_process import served_in_process
from tests.serve.trainer import Trainer


@pytest.fixture(scope="package")
def _trainer(tiny_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("updates")
    shutil.copytree(tiny_model(), root / "base")
    settings = {"model": str(tiny_model()), "served_model_name": "tiny", "device": "cpu"}
    settings |= {"weight_update_dir": str(root), "logits_processors": "tests.plugins:dawdle"}
    with served_in_process(**settings, speculation="off") as server:
        yield Trainer(server, root)


@pytest.fixture
def trainer(_trainer):
    """Each test starts on the first weights, with empty caches and no pause."""
    _trainer.call("/resume")
    _trainer.update("base")
    _trainer.call("/reset_prefix_cache")
    return _trainer
