"""A real Kubernetes API server, with no nodes and no operator, judges the built manifests."""

import contextlib
import gzip
import json
import os
import secrets
from pathlib import Path

import httpx
import pytest

from tests.deploy.manifests import container
from tests.deploy.programs import daemon, require, run
from tests.serve.running import free_port
from tests.serve.waiting import wait_until


@pytest.fixture(scope="module")
def rayservice_schema():
    folder, name = os.environ.get("DOVETAIL_TEST_DATA"), "rayservice-crd.yaml.gz"
    if not folder or not Path(folder, name).exists():
        pytest.skip(f"DOVETAIL_TEST_DATA does not name a folder with KubeRay's {name}")
    return gzip.decompress(Path(folder, name).read_bytes()).decode()


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    url, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))

    def ready():
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{url}/health").is_success

    with daemon(
        "etcd",
        f"--listen-client-urls={url}",
        f"--advertise-client-urls={url}",
        f"--listen-peer-urls={peer}",
        f"--initial-advertise-peer-urls={peer}",
        f"--initial-cluster=default={peer}",
        folder=tmp_path_factory.mktemp("etcd"),
        ready=ready,
    ):
        yield url


@pytest.fixture(scope="module")
def kubectl(rayservice_schema, etcd, tmp_path_factory):
    require("kube-apiserver", "kubectl")
    folder, port, token = tmp_path_factory.mktemp("kubernetes"), free_port(), secrets.token_hex()
    run("openssl", "genrsa", "-out", folder / "accounts.key", 2048)
    (folder / "tokens.csv").write_text(f"{token},test,test,system:masters\n")
    (folder / "kubeconfig").touch()
    connection = [
        f"--kubeconfig={folder}/kubeconfig",
        f"--cache-dir={folder}/cache",
        f"--server=https://127.0.0.1:{port}",
        f"--certificate-authority={folder}/apiserver.crt",
        f"--token={token}",
    ]

    def call(*arguments, **options):
        return run("kubectl", *connection, *arguments, **options)

    with daemon(
        "kube-apiserver",
        f"--etcd-servers={etcd}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        f"--secure-port={port}",
        "--cert-dir=.",
        "--token-auth-file=tokens.csv",
        "--service-account-issuer=test",
        "--service-account-key-file=accounts.key",
        "--service-account-signing-key-file=accounts.key",
        "--service-cluster-ip-range=10.0.0.0/24",
        "--endpoint-reconciler-type=none",  # The default refuses to advertise loopback.
        "--disable-admission-plugins=ServiceAccount",  # No controller is there to make accounts.
        folder=folder,
        ready=lambda: call("get", "--raw=/readyz", check=False).returncode == 0,
    ):
        call("apply", "--server-side", "-f-", stdin=rayservice_schema)
        wait_until(lambda: call("get", "rayservices", check=False).returncode == 0)
        call("create", "namespace", "dovetail")
        call("label", "namespace", "dovetail", "pod-security.kubernetes.io/enforce=restricted")
        yield call


def complaints(kubectl, objects):
    """The server's errors and warnings about creating the objects."""
    flags = ["--dry-run=server", "--validate=strict", "-o=name", "-f-"]
    result = kubectl("create", *flags, stdin="\n".join(map(json.dumps, objects)), check=False)
    assert result.stderr or len(result.stdout.split()) == len(objects)
    return result.stderr


def pods(overlay):
    """The RayService schema checks only a template's shape, so each is also tried as a pod."""
    overlay.head["template"]["spec"]["serviceAccountName"] = "dovetail"  # KubeRay adds this.
    return [
        {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": template["metadata"] | {"name": f"pod-{index}", "namespace": "dovetail"},
            "spec": template["spec"],
        }
        for index, template in enumerate(overlay.templates)
    ]


def test_the_built_manifests_are_accepted(kubectl, overlay):
    assert complaints(kubectl, overlay.objects) == ""


def test_the_pods_are_valid_and_meet_the_restricted_security_standard(kubectl, overlay):
    assert complaints(kubectl, pods(overlay)) == ""


def test_a_misspelt_field_and_a_bad_value_are_refused(kubectl, overlay):
    overlay.workers["maxReplica"] = 3
    assert "maxReplica" in complaints(kubectl, overlay.objects)
    del overlay.workers["maxReplica"]
    overlay.cluster["authOptions"]["mode"] = "password"
    assert "authOptions.mode" in complaints(kubectl, overlay.objects)


def test_a_root_pod_and_a_mount_without_its_volume_are_refused(kubectl, overlay):
    head, worker = overlay.templates
    head["spec"]["securityContext"]["runAsUser"] = 0
    container(worker)["volumeMounts"][0]["name"] = "missing"
    said = complaints(kubectl, pods(overlay))
    assert "runAsUser=0" in said
    assert 'Not found: "missing"' in said
