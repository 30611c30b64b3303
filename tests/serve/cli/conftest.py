import pytest

from tests import tiny
from tests.serve.cli.jobs import Local


@pytest.fixture(scope="package")
def thinker(tmp_path_factory):
    """The settings of a tiny model that begins each answer inside a thought."""
    shape = {"hidden_size": 64, "intermediate_size": 96, "max_position_embeddings": 2048}
    folder = tiny.save_random(tmp_path_factory.mktemp("thinker"), "llama", shape)
    template = tiny.TEMPLATE.rpartition("<|start|>")[0]
    template += "{% if add_generation_prompt %}<|start|>assistant\n<think>{% endif %}{# </think> #}"
    return {"model": str(folder), "device": "cpu", "dtype": "bfloat16", "chat_template": template}


@pytest.fixture(scope="package")
def local(thinker):
    return Local(**thinker, speculation="off")
