"""The committed dashboards and Prometheus files."""

import json

import yaml

from tests.deploy.programs import ROOT

FOLDER = ROOT / "k8s/monitoring"


def load(name):
    return yaml.safe_load((FOLDER / name).read_text())


def alerts():
    groups = load("alerts.yml")["groups"]
    return {rule["alert"]: rule["expr"] for group in groups for rule in group["rules"]}


def dashboards():
    return [json.loads(path.read_text()) for path in sorted(ROOT.glob("dashboards/*.json"))]
