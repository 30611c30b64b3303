"""Alert rules and dashboards as files. The tests in test_prometheus.py run their queries."""

import re
import shutil

from dashboards import panels
from tests.deploy import monitoring
from tests.deploy.programs import ROOT, run


def test_promtool_passes_the_scrape_config_and_its_rules():
    checked = run("promtool", "check", "config", monitoring.FOLDER / "prometheus.yml")
    assert f"{len(monitoring.alerts())} rules found" in checked.stdout


def test_the_alerts_pass_their_unit_tests():
    tested = run("promtool", "test", "rules", monitoring.FOLDER / "alerts.test.yml")
    assert "SUCCESS" in tested.stdout


def test_the_unit_tests_notice_a_changed_threshold(tmp_path):
    rules = (monitoring.FOLDER / "alerts.yml").read_text()
    (tmp_path / "alerts.yml").write_text(rules.replace("> 0.02", "> 0.2"))
    cases = shutil.copy(monitoring.FOLDER / "alerts.test.yml", tmp_path)
    tested = run("promtool", "test", "rules", cases, check=False)
    assert tested.returncode
    assert "DovetailErrors" in tested.stdout + tested.stderr


def test_every_alert_is_seen_to_fire_and_is_in_the_manual():
    cases = [
        c for test in monitoring.load("alerts.test.yml")["tests"] for c in test["alert_rule_test"]
    ]
    fired = {case["alertname"] for case in cases if case.get("exp_alerts")}
    explained = re.findall(r"^\| `(Dovetail\w+)`", (ROOT / "docs/operations.md").read_text(), re.M)
    assert set(monitoring.alerts()) == fired == set(explained)


def test_the_scrape_goes_once_through_the_service(overlay):
    (job,) = monitoring.load("prometheus.yml")["scrape_configs"]
    service, port = overlay.only("RayService")["metadata"], overlay.serve["http_options"]["port"]
    target = f"{service['name']}-serve-svc.{service['namespace']}.svc:{port}"
    assert job["static_configs"] == [{"targets": [target]}]


def test_the_committed_dashboards_are_current():
    committed = {path: path.read_text() for path in ROOT.glob("dashboards/*.json")}
    assert committed == panels.files(), "run: python -m dashboards.panels"
