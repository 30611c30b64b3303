"""A request for an adapter goes where that adapter is."""

from collections import Counter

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
