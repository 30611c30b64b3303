"""What an API server cannot see: the Serve config, and its agreement with the pods."""

import re
import tomllib

import pytest
import ray
from ray.autoscaler._private.kuberay import node_provider
from ray.serve.schema import HTTPOptionsSchema, ServeApplicationSchema, ServeDeploySchema

from dovetail_serve.app import _deployment_names
from dovetail_serve.cluster import ray_compat
from dovetail_serve.ingress.answer import REPLICA_WAIT_S
from dovetail_serve.settings import SettingsError, load_settings
from tests.deploy.manifests import container, variables
from tests.deploy.programs import ROOT


def check_serve_config(config):
    (application,) = config["applications"]
    ServeDeploySchema.model_validate(config)
    # Ray's schema ignores a name that it does not know.
    for part, schema in [
        (config, ServeDeploySchema),
        (config["http_options"], HTTPOptionsSchema),
        (application, ServeApplicationSchema),
    ]:
        assert not part.keys() - schema.model_fields.keys(), "unknown to Serve"
    return load_settings(application["args"])


def test_the_serve_config_passes_rays_schema_and_our_settings(overlay):
    settings = check_serve_config(overlay.serve)
    device = "cuda" if overlay.name.startswith("gpu") else "cpu"
    assert {(s.device, s.sampling_path) for s in settings.each_model()} == {(device, "auto")}
    engines = _deployment_names(settings.each_model()) if settings.models else ["Engine"]
    assert [each["name"] for each in overlay.application["deployments"]] == engines


def test_a_bad_serve_config_is_refused(overlay):
    with pytest.raises(ValueError, match="proxy_location"):
        check_serve_config(overlay.serve | {"proxy_location": "Head"})
    with pytest.raises(AssertionError, match="unknown to Serve"):
        check_serve_config(overlay.serve | {"proxy_locations": "HeadOnly"})
    overlay.application["args"] = {"model": "any", "max_replica": 2}
    with pytest.raises(SettingsError, match="max_replicas"):
        check_serve_config(overlay.serve)


def test_only_the_head_takes_traffic_and_it_holds_no_engine(overlay):
    assert overlay.serve["proxy_location"] == "HeadOnly"
    assert overlay.head["rayStartParams"]["num-cpus"] == "0"
    assert overlay.application["args"]["num_cpus"] > 0
    ports = {p["name"]: p["containerPort"] for p in container(overlay.head["template"])["ports"]}
    assert ports["serve"] == overlay.serve["http_options"]["port"]
    # KubeRay's Service selects every worker that is ready, whether or not it has a proxy.
    assert "readinessProbe" not in container(overlay.workers["template"])


def test_engines_fill_their_pods_and_max_replicas_has_room_to_be_raised(overlay):
    each = check_serve_config(overlay.serve).each_model()
    limits = container(overlay.workers["template"])["resources"]["limits"]
    assert int(limits["cpu"]) == each[0].num_cpus * each[0].actors_per_replica
    for settings in each:
        assert int(limits["cpu"]) % settings.num_cpus == 0 < settings.threads <= settings.num_cpus
        gpus = (settings.num_gpus or 0) * settings.actors_per_replica
        assert int(limits.get("nvidia.com/gpu", 0)) == gpus
    assert overlay.cluster["enableInTreeAutoscaling"]
    assert overlay.workers["maxReplicas"] >= 10 * sum(settings.max_replicas for settings in each)


def test_a_drain_ends_before_ray_stops_and_ray_before_the_pod_is_killed(overlay):
    drain = overlay.application["args"]["drain_timeout_s"]
    assert drain < overlay.service["rayClusterDeletionDelaySeconds"]
    for template in overlay.templates:
        ray_stops = float(variables(template)["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"]["value"])
        assert drain < ray_stops < template["spec"]["terminationGracePeriodSeconds"]


def test_no_pod_starts_without_the_api_key(overlay):
    assert "api_key" not in overlay.application["args"]  # Serve logs the arguments.
    for template in overlay.templates:
        source = variables(template)["DOVETAIL_API_KEY"]["valueFrom"]["secretKeyRef"]
        assert not source.get("optional")


def test_ray_needs_its_token_and_only_the_api_is_open_to_all(overlay):
    assert overlay.cluster["authOptions"]["mode"] == "token"
    policy = overlay.only("NetworkPolicy")["spec"]
    for template in overlay.templates:
        assert (
            policy["podSelector"]["matchLabels"].items() <= template["metadata"]["labels"].items()
        )
    public = [rule for rule in policy["ingress"] if "from" not in rule]
    assert public == [{"ports": [{"port": overlay.serve["http_options"]["port"]}]}]


def test_the_pods_agree_with_the_image(overlay):
    dockerfile = (ROOT / "k8s/Dockerfile").read_text()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    caches = re.findall(r"(?:HF_HOME|_CACHE_DIR)=(/\w+)/", dockerfile)
    assert overlay.cluster["rayVersion"] == ray.__version__
    for template in overlay.templates:
        assert container(template)["image"].endswith(f":{project['version']}")
        assert f"USER {template['spec']['securityContext']['runAsUser']}:" in dockerfile
        assert set(caches) == {mount["mountPath"] for mount in container(template)["volumeMounts"]}


def test_a_node_drain_may_evict_an_engine_but_not_the_head(overlay):
    budget = overlay.only("PodDisruptionBudget")["spec"]
    covered = [
        budget["selector"]["matchLabels"].items()
        <= (template["metadata"]["labels"] | {"ray.io/node-type": kind}).items()
        for template, kind in zip(overlay.templates, ["head", "worker"], strict=True)
    ]
    assert (covered, budget["minAvailable"]) == ([True, False], 1)


def test_only_the_autoscaler_holds_a_kubernetes_token_and_its_resources_are_stated(overlay):
    autoscaler = overlay.cluster["autoscalerOptions"]
    (mount,) = autoscaler["volumeMounts"]
    for template in overlay.templates:
        assert template["spec"]["automountServiceAccountToken"] is False
        assert mount["name"] not in {own["name"] for own in container(template)["volumeMounts"]}
    (volume,) = (
        v for v in overlay.head["template"]["spec"]["volumes"] if v["name"] == mount["name"]
    )
    token, authority = volume["projected"]["sources"]
    files = [token["serviceAccountToken"]["path"], authority["configMap"]["items"][0]["path"]]
    read_by_ray = [node_provider.IN_CLUSTER_TOKEN_PATH, node_provider.IN_CLUSTER_CA_CERT_PATH]
    assert [f"{mount['mountPath']}/{file}" for file in files] == read_by_ray
    assert autoscaler["resources"]["requests"].keys() == {"cpu", "memory"}


def test_every_pod_has_the_fast_path_and_haproxy_outlasts_an_old_ingress(overlay):
    shipped = ray_compat.FAST_VARIABLES | ray_compat.FAST_TUNING_VARIABLES
    drain = overlay.application["args"]["drain_timeout_s"]
    for template in overlay.templates:
        assert {name: variables(template)[name]["value"] for name in shipped} == shipped
    assert int(shipped["RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S"]) > drain + REPLICA_WAIT_S


def test_no_pod_sends_usage_statistics(overlay):
    for template in overlay.templates:
        assert variables(template)["RAY_USAGE_STATS_ENABLED"]["value"] == "0"
