"""Each private part of Ray that the server leans on still does what the server expects."""

import ast
import asyncio
import dataclasses
import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
import ray
from ray.serve._private import replica
from ray.serve._private.common import RequestMetadata
from ray.serve.handle import DeploymentResponseGenerator
from ray.serve.request_router import PendingRequest, RequestRouter

from dovetail_serve.cluster import ray_compat
from tests.serve.running import BIN, ROOT, free_port, launched, plain_ray_environment

# The servers of the quick tests use these same parts, but cannot say which of them has changed.
on_a_ray_of_its_own = pytest.mark.slow


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """What ray_probe.py saw under `serve run`, and the metrics port that it was given."""
    folder, port, metrics_port = tmp_path_factory.mktemp("probe"), free_port(), free_port()
    command = [BIN / "serve", "run", "--address", "local", "--metrics-export-port", metrics_port]
    command += ["--runtime-env-json", json.dumps({"env_vars": {"PROBE": "given"}})]
    command += ["tests.serve.cluster.ray_probe:probe", f"port={port}", "report=seen.json"]
    environment = plain_ray_environment(folder)
    with launched(command, port, folder, environment, wait=False) as run:
        assert run.process.wait(240) == 0, run.log.read_text()
    return json.loads((folder / "seen.json").read_text()) | {
        "metrics_port": metrics_port,
        "port": port,
    }


@on_a_ray_of_its_own
def test_the_flags_of_serve_run_are_found_and_used_to_connect(seen):
    used = {"address", "runtime_env", "runtime_env_json", "working_dir", "metrics_export_port"}
    assert used <= set(seen["flags"]) and ray_compat.serve_run_flags() == {}
    assert (seen["namespace"], seen["task"][2]) == ("serve", "given")
    assert seen["node"]["MetricsExportPort"] == seen["metrics_port"]


@on_a_ray_of_its_own
def test_the_head_node_has_its_resource_and_a_loopback_address(seen):
    assert seen["node"]["Resources"][ray_compat.HEAD_NODE_RESOURCE] == 1
    assert seen["node"]["NodeManagerAddress"] == "127.0.0.1"


@on_a_ray_of_its_own
def test_a_worker_is_told_from_a_driver(seen):
    assert (seen["driver_is_worker"], seen["task"][0]) == (False, True)


@on_a_ray_of_its_own
def test_workers_keep_their_priority(seen):
    assert seen["task"][1] == psutil.Process().nice()


@on_a_ray_of_its_own
def test_serve_says_where_it_listens(seen):
    assert seen["address"] == ["127.0.0.2", seen["port"]]


@on_a_ray_of_its_own
def test_each_nodes_free_resources_are_found(seen):
    (free,) = seen["free"]
    assert free["memory"] == seen["node"]["Resources"]["memory"]


@on_a_ray_of_its_own
def test_the_cause_of_a_failed_start_is_found_in_serves_report(seen):
    expected, unexpected = seen["failures"]
    assert expected == "The cause, in one line."
    assert "Traceback" in unexpected and expected in unexpected


@on_a_ray_of_its_own
def test_a_replicas_death_is_seen_and_not_before_it_happens(seen):
    assert seen["death"] == [False, True, True]


@on_a_ray_of_its_own
def test_a_handle_knows_when_its_deployment_is_gone(seen):
    assert seen["unavailable"] == [False, True]


@on_a_ray_of_its_own
def test_a_handle_knows_its_only_replica_until_that_drains(seen):
    assert seen["routes"] == [True, False, True]


@on_a_ray_of_its_own
def test_deleting_returns_while_requests_still_run(seen):
    assert seen["deleting"] == "DELETING"


def test_a_direct_ingress_is_made_to_reuse_its_port(monkeypatch):
    def start(*, event_loop, enable_so_reuseport):
        return {"event_loop": event_loop, "enable_so_reuseport": enable_so_reuseport}

    parameter = inspect.signature(replica.start_asgi_http_server).parameters["enable_so_reuseport"]
    assert parameter.kind is parameter.KEYWORD_ONLY
    assert "await start_asgi_http_server(" in inspect.getsource(replica)
    monkeypatch.setattr(replica, "start_asgi_http_server", start)
    ray_compat.let_direct_ingress_reuse_its_port()
    options = replica.start_asgi_http_server(event_loop=1, enable_so_reuseport=False)
    assert options == {"event_loop": 1, "enable_so_reuseport": True}


@pytest.mark.parametrize("changed", [None, lambda app: app, lambda enable_so_reuseport: 0])
def test_that_patch_is_skipped_if_rays_function_is_gone_or_changed(monkeypatch, changed):
    monkeypatch.delattr(replica, "start_asgi_http_server")
    if changed:
        monkeypatch.setattr(replica, "start_asgi_http_server", changed, raising=False)
    ray_compat.let_direct_ingress_reuse_its_port()
    assert getattr(replica, "start_asgi_http_server", None) is changed


def test_a_router_finds_a_calls_id_and_can_ask_for_a_pause():
    request = PendingRequest([], {}, RequestMetadata("outer", "inner"), future=None)
    assert ray_compat.call_id(request) == "inner"
    assert "internal_request_id" in inspect.signature(RequestRouter.on_request_completed).parameters
    assert dataclasses.asdict(request.routing_context)["should_backoff"] is False
    ray_compat.back_off_between_tries(request)
    assert dataclasses.asdict(request.routing_context)["should_backoff"] is True
    assert "routing_context.should_backoff" in inspect.getsource(RequestRouter)


def test_a_call_that_was_routed_but_not_yet_awaited_is_cancelled_too():
    async def cancel_with(cancel):
        routed, result = asyncio.Future(), Mock()
        routed.set_result(result)
        cancel(DeploymentResponseGenerator(routed, RequestMetadata("a", "b"), False))
        return result.cancel.called

    cancels = DeploymentResponseGenerator.cancel, ray_compat.cancel_call
    assert [asyncio.run(cancel_with(cancel)) for cancel in cancels] == [False, True]


READ_BACK = """
import json, sys
from ray._common.usage import usage_lib
from ray._private import ray_constants
from ray.serve._private import constants
known = vars(ray_constants) | vars(constants) | {
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": constants.CONTROL_LOOP_INTERVAL_S,
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": constants.PROXY_READY_CHECK_TIMEOUT_S,
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": ray_constants.ENABLE_RAY_CLUSTER,
    "RAY_USAGE_STATS_ENABLED": usage_lib.usage_stats_enabled(),
    "RAY_USAGE_STATS_REPORT_URL": usage_lib._usage_stats_report_url(),
}
print(json.dumps({name: known[name] for name in sys.argv[1:]}))
"""


def test_ray_reads_each_variable():
    variables = ray_compat.LOOPBACK_VARIABLES | ray_compat.TUNING_VARIABLES
    variables |= ray_compat.direct_ingress_variables(8123)
    variables |= ray_compat.FAST_VARIABLES | ray_compat.FAST_TUNING_VARIABLES
    del variables["RAY_worker_niceness"]  # Ray's C++ reads it. A test above sees its effect.
    command = [sys.executable, "-c", READ_BACK, *variables]
    read = json.loads(subprocess.check_output(command, env=os.environ | variables))
    assert read == {
        name: value if value.startswith("file:") else float(value)
        for name, value in variables.items()
    }


def test_ray_does_not_ask_the_cloud_when_it_finds_our_file(tmp_path, monkeypatch):
    from ray._common.usage import usage_lib

    asked = []
    monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", lambda: asked.append(1))
    reporter = Path(ray.__file__).parent / "dashboard/modules/usage_stats/usage_stats_head.py"
    (name,) = re.findall(r'expanduser\("~/(.+?)"\)', reporter.read_text())
    usage_lib.get_cluster_config_to_report(str(tmp_path / name))
    assert asked == [1]
    ray_compat.prevent_cloud_probe(tmp_path)
    usage_lib.get_cluster_config_to_report(str(tmp_path / name))
    assert asked == [1]


def test_only_the_process_that_would_ask_the_cloud_gets_another_home(tmp_path, monkeypatch):
    from ray._private import node, services

    assert "ray._private.services.start_api_server(" in inspect.getsource(node)
    monkeypatch.setattr(services, "start_api_server", lambda: Path.home())
    users = Path.home()
    with ray_compat.without_cloud_probe(tmp_path):
        assert (services.start_api_server(), Path.home()) == (tmp_path, users)
    assert [file.name for file in tmp_path.iterdir()] == ["ray_bootstrap_config.yaml"]


@pytest.mark.parametrize(
    ("error", "line"),
    [
        (RuntimeError("The cause.\nThe last 20 lines of a log:\n..."), "The cause."),
        (RuntimeError('\x1b[36mray::f()\x1b[39m\n  File "a.py"\nOSError: Full.'), "OSError: Full."),
        (ray.exceptions.RayTaskError("f", "Traceback", OSError("Full.")), "Full."),
        (TimeoutError(), "TimeoutError"),
    ],
)
def test_an_error_of_rays_is_cut_to_its_cause(error, line):
    assert ray_compat.cause_in_one_line(error) == line


PRIVATE_MODULE = re.compile(r"ray(\.\w+)*\.(_|dashboard\b)")
PRIVATE_TEXT = re.compile(r"RAY_(?!AUTH_)\w+$|node:__|SERVE_CONTROLLER|ray_bootstrap")
PRIVATE_ATTRIBUTES = {"WORKER_MODE", "internal_request_id", "routing_context"}


def private_uses(source):
    """Yield the code that reaches a private or undocumented part of Ray."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=names):
                private = any(PRIVATE_MODULE.match(alias.name) for alias in names)
            case ast.ImportFrom(module=module, names=names):
                private = any(PRIVATE_MODULE.match(f"{module}.{alias.name}") for alias in names)
            case ast.Attribute(attr=name):
                code = ast.unparse(node)
                private = name in PRIVATE_ATTRIBUTES or code.endswith("context().worker")
                private |= name.startswith("_") and code.startswith(("ray.", "serve."))
            case ast.keyword(arg=str(name)):
                private = name.startswith("_")
            case ast.Constant(value=str(text)):
                private = PRIVATE_TEXT.match(text)
            case _:
                private = False
        if private:
            yield ast.unparse(node)


@pytest.mark.parametrize(
    "code",
    [
        "import ray._private.worker",
        "from ray.serve import _private",
        "from ray.dashboard.modules import dashboard_sdk",
        "ray._config.worker_niceness()",
        "serve.delete(name, _blocking=False)",
        "ray.get_runtime_context().worker.mode",
        "request.metadata.internal_request_id",
        "{'node:__internal_head__': 1}",
        "os.environ['RAY_SERVE_LOG_TO_STDERR']",
    ],
)
def test_the_search_finds_each_kind_of_private_use(code):
    assert list(private_uses(code))


def test_no_other_module_uses_a_private_part_of_ray():
    uses = {
        path.name: found
        for path in (ROOT / "serve_app").rglob("*.py")
        if (found := list(private_uses(path.read_text())))
    }
    assert uses.pop("ray_compat.py")
    assert uses == {}
