"""What the application asks of Serve, on a cluster that is only described."""

import pytest
import ray

from dovetail_serve.app import build
from dovetail_serve.cluster import placement, ray_compat
from dovetail_serve.settings import Settings


@pytest.fixture
def configs(monkeypatch, tmp_path):
    """Gives the configs of the ingress and the engine, where the nodes have `free` left."""

    def configs(free=(), **settings):
        monkeypatch.setattr(ray, "cluster_resources", lambda: {"CPU": 64, "GPU": 8})
        monkeypatch.setattr(ray_compat, "free_resources_by_node", lambda: free)
        ingress = build(Settings(model=str(tmp_path), **settings), False)._bound_deployment
        engine = ingress.init_args[1]._bound_deployment
        return ingress._deployment_config, engine._deployment_config

    return configs


@pytest.mark.parametrize(
    ("settings", "free", "surges"),
    [
        ({"device": "cpu"}, [{}], True),
        ({"device": "cpu", "num_cpus": 4}, [{"CPU": 2}, {"CPU": 4}], True),
        ({"device": "cpu", "num_cpus": 4}, [{"CPU": 2}, {"CPU": 3}], False),
        ({"num_cpus": 1}, [{"CPU": 8}, {"GPU": 1}], False),
        ({"stages": 2}, [{"GPU": 1}], False),
        ({"stages": 2}, [{"GPU": 1}, {"GPU": 1}], True),
        ({"stages": 2, "tensor_parallel_size": 2}, [{"GPU": 3}], False),
        ({"stages": 2, "tensor_parallel_size": 2}, [{"GPU": 4}], True),
    ],
)
def test_an_update_starts_a_new_engine_first_only_if_one_fits(configs, settings, free, surges):
    ingress, engine = configs(free, **settings)
    assert (ingress.max_surge_percent, engine.max_surge_percent > 0) == (100, surges)


@pytest.mark.parametrize(("least", "initial"), [(0, 1), (1, None), (2, None)])
def test_an_update_keeps_the_number_of_engines_unless_it_may_be_none(configs, least, initial):
    _, engine = configs(min_replicas=least, max_replicas=4)
    assert engine.autoscaling_config.initial_replicas == initial


def test_the_ingress_outlasts_an_engines_drain_and_the_wait_for_another(configs):
    drains = [config.graceful_shutdown_timeout_s for config in configs(drain_timeout_s=7)]
    assert drains == [307, 7]


@pytest.mark.parametrize(
    ("gpus", "own", "shares"),
    [
        (8, {}, [1, 1, 1]),
        (1, {}, [0.33] * 3),
        (2, {}, [0.5] * 3),
        (3, {"tensor_parallel_size": 2}, [1, 0.5, 0.5]),
        (1, {"num_gpus": 0.8}, [0.8, 0.1, 0.1]),
    ],
)
def test_several_models_share_the_gpus_that_there_are(monkeypatch, gpus, own, shares):
    monkeypatch.setattr(ray, "cluster_resources", lambda: {"CPU": 64, "GPU": gpus})
    each = Settings(models=[{"model": "a"} | own, {"model": "b"}, {"model": "c"}]).each_model()
    assert [s.num_gpus for s in placement.resolve_devices(each, cluster_can_grow=False)] == shares
