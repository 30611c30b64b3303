"""What the server says that it serves: in its banner, and in a 404."""

import asyncio
from unittest.mock import AsyncMock, MagicMock

import pytest

from dovetail_engine.protocol.errors import ModelError
from dovetail_serve.cli.banner import banner
from dovetail_serve.cluster.messages import LoadReport
from dovetail_serve.ingress.catalog import Catalog, ServedModel
from dovetail_serve.ingress.errors import ApiError
from dovetail_serve.settings import Settings

URL = "http://127.0.0.1:8000"


def served(entries, failures):
    """`failures` has, for each model, why each of its replicas has not loaded, or None if dead."""
    settings, models = Settings(models=entries), []
    for own, causes in zip(settings.each_model(), failures, strict=True):
        feeds = MagicMock(unavailable=causes is None)
        feeds.ask_all = AsyncMock(return_value=[LoadReport("v", cause) for cause in causes or ()])
        models.append(ServedModel(own, feeds, "ingress"))
    return settings, models


def banner_of(settings, models):
    return banner(settings, URL, [asyncio.run(model.state()) for model in models])


def test_the_banner_offers_only_the_models_that_can_answer(tiny_model, tmp_path):
    failures = {"up": [None], "partly": ["No.", None], "idle": [], "torn": ["Torn."], "dead": None}
    entries = [{"model": str(tiny_model()), "served_model_name": name} for name in failures]
    entries.append({"model": str(tmp_path / "absent"), "served_model_name": "absent"})
    first, *lines = banner_of(*served(entries, [*failures.values(), []])).splitlines()
    assert first == f"Dovetail is serving up, partly, idle at {URL}"
    assert [line.split('"')[3] for line in lines[:3]] == ["up", "partly", "idle"]
    assert lines[3:] == [
        "Not served: torn failed to load: Torn.",
        "Not served: dead failed to load: Its replica died while it loaded.",
        f"Not served: absent failed to load: The model folder {tmp_path}/absent does not exist.",
    ]


def test_with_no_model_that_can_answer_there_is_an_error_in_its_place(tiny_model):
    entries = [{"model": str(tiny_model()), "served_model_name": name} for name in "ab"]
    with pytest.raises(ModelError, match=r"^a failed to load: One\. b failed to load: Two\.$"):
        banner_of(*served(entries, [["One."], ["Two."]]))


@pytest.mark.parametrize(
    ("count", "end"), [(1, "'tuned', 'n00'."), (25, "'n18', and 6 more at /v1/models.")]
)
def test_a_404_lists_the_adapters_after_the_models(tiny_model, tmp_path, count, end):
    for name in ["listed", *(f"folder/n{number:02}" for number in range(count))]:
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "adapter_config.json").write_text("{}")
    entries = [{"model": str(tiny_model()), "served_model_name": name} for name in "ab"]
    entries[0]["lora_modules"] = {"tuned": str(tmp_path / "listed")}
    entries[1]["lora_dir"] = str(tmp_path / "folder")
    with pytest.raises(ApiError, match="This server has 'a', 'b', 'tuned', 'n00'") as raised:
        Catalog(served(entries, [[], []])[1]).find("other")
    assert (raised.value.status, raised.value.message.endswith(end)) == (404, True)
