"""A real Prometheus scrapes a loaded server, and runs the dashboards' and the alerts' queries."""

import contextlib
import math
import re
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import yaml

from tests.deploy import monitoring
from tests.deploy.programs import daemon
from tests.serve.running import free_port
from tests.serve.waiting import wait_until

VARIABLES = {"$model": "smol", "$__rate_interval": "1m"}
PANELS = {
    f"{dashboard['uid']}: {panel['title']}": [target["expr"] for target in panel["targets"]]
    for dashboard in monitoring.dashboards()
    for panel in dashboard["panels"]
}


class Prometheus:
    def __init__(self, port):
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}")
        self.scraped_at = None
        """Queries are evaluated at this good scrape, so a later one that times out harms none."""

    def ready(self):
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/-/ready").is_success

    def get(self, path, **params):
        response = self.http.get(f"/api/v1/{path}", params=params)
        assert response.is_success, response.text
        return response.json()["data"]

    def numbers(self, query):
        """The values of a query's series, but for NaN, which Grafana draws as nothing."""
        found = self.get("query", query=query, time=self.scraped_at)["result"]
        values = [float(series["value"][1]) for series in found]
        return [value for value in values if not math.isnan(value)]

    def await_scrape(self):
        query = f"timestamp(up) > {time.time()} and up == 1"
        (series,) = wait_until(lambda: self.get("query", query=query)["result"])
        self.scraped_at = series["value"][1]

    def choices(self, variable):
        """What Grafana would offer for a `label_values(series, label)` variable."""
        series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        return self.get(f"label/{label}/values", **{"match[]": filled(series)})


def filled(query, replica=".*"):
    for name, value in (VARIABLES | {"$replica": replica}).items():
        query = query.replace(name, value)
    return query


@pytest.fixture(scope="module")
def prometheus(server, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("prometheus"), free_port()
    config = monitoring.load("prometheus.yml")
    config["rule_files"] = [str(monitoring.FOLDER / name) for name in config["rule_files"]]
    config["global"] = {"evaluation_interval": "1s"}
    config["scrape_configs"][0] |= {
        "scrape_interval": "1s",
        "static_configs": [{"targets": [f"127.0.0.1:{server.port}"]}],
    }
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))

    def ask(seed):
        body = {"prompt": "Once upon a time", "max_tokens": 16, "ignore_eos": True, "seed": seed}
        server.post("/v1/completions", stream=True, **body).raise_for_status()

    running = Prometheus(port)
    with daemon(
        "prometheus",
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        f"--web.listen-address=127.0.0.1:{port}",
        folder=folder,
        ready=running.ready,
    ):
        running.await_scrape()
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(ask, range(16)))
        running.await_scrape()
        yield running


def test_the_variables_offer_the_model_and_its_engine(prometheus, server):
    engines = [sample.labels["replica"] for sample in server.samples("num_requests_running")]
    for dashboard in monitoring.dashboards():
        source, model, replica = dashboard["templating"]["list"]
        assert source["type"] == "datasource"
        assert prometheus.choices(model) == ["smol"]
        assert prometheus.choices(replica) == engines


@pytest.mark.parametrize("panel", PANELS)
def test_a_panel_has_data_for_all_replicas_and_for_one(prometheus, server, panel):
    engine = server.samples("num_requests_running")[0].labels["replica"]
    for query in PANELS[panel]:
        for replica in (".*", engine):
            assert prometheus.numbers(filled(query, replica)), query


def test_the_shares_of_the_step_add_up_to_one(prometheus):
    queries = PANELS["dovetail-tail: Share of the step"]
    shares = [share for query in queries for share in prometheus.numbers(filled(query))]
    assert sum(shares) == pytest.approx(1)


@pytest.mark.parametrize("alert", monitoring.alerts())
def test_an_alert_finds_the_series_that_it_compares(prometheus, alert):
    # With `bool`, a comparison gives 0 or 1 for each series, where it would have dropped some.
    query, comparisons = re.subn(r" (==|[<>]=?) ", r" \1 bool ", monitoring.alerts()[alert])
    assert comparisons
    assert prometheus.numbers(query), query


def test_every_rule_is_evaluated_and_a_healthy_server_raises_none(prometheus):
    def rules():
        return [rule for group in prometheus.get("rules")["groups"] for rule in group["rules"]]

    wait_until(lambda: all(rule["health"] != "unknown" for rule in rules()))
    states = {rule["name"]: (rule["health"], rule["state"]) for rule in rules()}
    assert states == dict.fromkeys(monitoring.alerts(), ("ok", "inactive"))
