"""Shares of GPUs, card by card."""

import subprocess
import sys

import pytest
import ray

from dovetail_serve.cluster import gpu_packing, placement, ray_compat
from dovetail_serve.settings import Settings, SettingsError
from tests.serve.running import plain_ray_environment


def resolve(monkeypatch, cards, given, can_grow=False):
    """`given` has each model's `num_gpus`, or its settings."""
    monkeypatch.setattr(ray, "cluster_resources", lambda: {"CPU": 64, "GPU": cards})
    entries = [own if isinstance(own, dict) else {"num_gpus": own} for own in given]
    models = [{"model": f"m{number}"} | entry for number, entry in enumerate(entries)]
    return placement.resolve_devices(Settings(models=models).each_model(), can_grow)


@pytest.mark.parametrize(
    ("cards", "given", "shares"),
    [
        (2, [0.6, 0.6, None], [0.6, 0.6, 0.4]),
        (3, [0.7, 0.7, 0.6, None], [0.7, 0.7, 0.6, 0.4]),
        (2, [0.3, None], [0.3, 1]),
        (2, [0.3, None, None], [0.3, 0.7, 0.7]),
        (2, [1, None, None, None], [1, 0.33, 0.33, 0.33]),
        # Two of 0.4 would fit too, unless they came first and took one card between them.
        (2, [0.6, 0.6, None, None], [0.6, 0.6, 0.2, 0.2]),
        (2, [{"stages": 2, "num_gpus": 0.75}, None], [0.75, 0.25]),
        (1, [{"min_replicas": 3, "max_replicas": 3}, None], [0.25, 0.25]),
        (1, [{"device": "cpu"}, None], [0, 1]),
    ],
)
def test_a_default_share_is_the_largest_that_fits_on_a_card(monkeypatch, cards, given, shares):
    assert [own.num_gpus for own in resolve(monkeypatch, cards, given)] == shares


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (
            [0.6, 0.6, 0.6],
            r"shares 0.6, 0.6, 0.6 do not fit on 2 GPUs, since .* card. See num_gpus",
        ),
        ([0.4, 0.4, 0.6, 0.6], "larger shares came first"),
        ([1, 1, None], "need 3 GPU, but Ray finds 2"),
    ],
)
def test_what_cannot_fit_is_one_error_unless_the_cluster_can_grow(
    monkeypatch, caplog, given, words
):
    with pytest.raises(SettingsError, match=words):
        resolve(monkeypatch, 2, given)
    resolve(monkeypatch, 2, given, can_grow=True)
    assert len(caplog.messages) == 1


def test_an_update_does_not_count_on_room_that_is_split_between_cards(monkeypatch):
    monkeypatch.setattr(ray_compat, "free_resources_by_node", lambda: [{"GPU": 0.7}])
    each = resolve(monkeypatch, 2, [0.6, 0.6, 0.1])
    assert [placement.has_room_for_an_engine(own, each) for own in each] == [False, False, True]


PLACE = """
import json, sys, time, ray
ray.init(address="local", num_gpus=2, include_dashboard=False)
Actor = ray.remote(num_cpus=0)(type("Actor", (), {"ready": lambda self: True}))
for shares in json.loads(sys.argv[1]):
    actors, placed = [], True
    for share in shares:
        actors.append(Actor.options(num_gpus=share).remote())
        placed = placed and bool(ray.wait([actors[-1].ready.remote()], timeout=20)[0])
    print("placed:", placed)
    for actor in actors:
        ray.kill(actor)
    while ray.available_resources().get("GPU") != 2:
        time.sleep(0.2)
"""


@pytest.mark.slow
def test_ray_places_on_pretend_cards_just_what_is_said_to_fit(tmp_path):
    # The last would not fit if each share took the first card with room.
    cases = [[0.6, 0.6, 0.4, 0.4], [0.4, 0.4, 0.6, 0.6], [0.5, 0.7, 0.3, 0.5]]
    command = [sys.executable, "-c", PLACE, str(cases)]
    printed = subprocess.check_output(
        command, env=plain_ray_environment(tmp_path), text=True, timeout=400
    )
    placed = [line == "placed: True" for line in printed.splitlines() if "placed:" in line]
    assert placed == [gpu_packing.fits([shares], 2) for shares in cases] == [True, False, True]
