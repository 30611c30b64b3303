"""A request goes where its prefix or its adapter is."""

import hashlib
import random
from collections import Counter

from dovetail_engine.protocol.images import Grid, ImageRun, PromptImage
from dovetail_serve.cluster.affinity import PrefixAffinity


def test_a_replica_that_holds_the_adapter_is_preferred_unless_it_is_busy():
    affinity, idle = PrefixAffinity(), dict.fromkeys("abcd", 0)
    for holder in idle:
        assert affinity.choose([5] * 40, idle, "digest", {holder}) == holder
        assert affinity.choose([5] * 40, idle | {holder: 9}, "digest", {holder}) != holder


def test_before_any_holds_it_all_of_an_adapters_prompts_go_to_one_replica():
    idle = dict.fromkeys("abcd", 0)
    assert len({PrefixAffinity().choose([n], idle, "digest") for n in range(40)}) == 1


def test_new_prompts_and_new_adapters_are_spread_evenly():
    idle = dict.fromkeys("abcd", 0)
    prompts = Counter(PrefixAffinity().choose([n], idle) for n in range(1000))
    adapters = Counter(PrefixAffinity().choose([1], idle, f"digest {n}") for n in range(1000))
    assert all(200 < counts[name] < 300 for counts in (prompts, adapters) for name in idle)


def test_a_prefix_leaves_a_clearly_busier_replica_and_a_conversation_follows():
    affinity, system = PrefixAffinity(), random.Random(0).choices(range(999), k=70)
    home = affinity.choose(system, {"a": 0, "b": 0})
    (away,) = {"a", "b"} - {home}
    assert affinity.choose(system + [1] * 60, {home: 12, away: 8}) == home
    assert affinity.choose(system + [2] * 60, {home: 13, away: 8}) == away
    assert affinity.choose(system + [2] * 200, {home: 0, away: 0}) == away
    assert affinity.choose(system + [3] * 60, {home: 0, away: 0}) == home


def image_at(start, number):
    digest = hashlib.sha256(bytes([number])).digest()
    return PromptImage(b"", digest, 0, (ImageRun(start, Grid(8, 8)),), "image")


def test_prompts_that_differ_only_in_their_images_are_spread_out():
    affinity = PrefixAffinity()
    idle = {"a": 0, "b": 0}
    chosen = {affinity.choose([7] * 80, idle, images=[image_at(4, n)]) for n in range(40)}
    assert chosen == {"a", "b"}


def test_a_later_turn_goes_to_the_replica_that_has_its_image():
    affinity = PrefixAffinity()
    idle = {"a": 0, "b": 0}
    first_turn = [7] * 400  # Its image lies beyond the last doubling, which is at 256.
    home = affinity.choose(first_turn, idle, images=[image_at(300, 1)])
    away = affinity.choose(first_turn, idle | {home: 9}, images=[image_at(300, 2)])
    assert away != home
    later_turn = first_turn + [8] * 50
    assert affinity.choose(later_turn, idle, images=[image_at(300, 1)]) == home
    assert affinity.choose(later_turn, idle, images=[image_at(300, 2)]) == away
