"""A real Prometheus scrapes the sandbox, with the chart's rules loaded, and answers the dashboard's queries."""

import json
import math
import re
import subprocess

import pytest
import urllib3
import yaml

from e2e.builders import job
from rota_cli.sandbox import programs
from rota_cli.sandbox.bundled import CHART
from rota_cli.sandbox.ports import free_ports
from rota_operator.api.names import API_VERSION

RULES = CHART / "monitoring" / "alerts.yaml"
PANELS = json.loads((CHART / "monitoring" / "dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel.get("targets", ())]


@pytest.fixture
def prometheus(cluster, tmp_path):
    scrapes = [
        {"job_name": f"rota-{name}", "static_configs": [{"targets": [cluster.url(name).removeprefix("http://")]}]}
        for name in ("operator", "extender")
    ]
    intervals = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    configuration = {"global": intervals, "rule_files": [str(RULES)], "scrape_configs": scrapes}
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(configuration))
    address = f"127.0.0.1:{next(free_ports())}"
    command = [programs.fetch(["prometheus ==2.34.0"]) / "prometheus", f"--web.listen-address={address}"]

    def query(expression):
        fields = {"query": re.sub(r"\$__(rate_interval|range)", "5m", expression)}
        retries = urllib3.Retry(10, backoff_factor=0.1, status_forcelist=[503])
        answer = urllib3.request("GET", f"http://{address}/api/v1/query", fields=fields, retries=retries).json()
        assert answer["status"] == "success", answer
        return [value for found in answer["data"]["result"] if not math.isnan(value := float(found["value"][1]))]

    with subprocess.Popen(command, cwd=tmp_path) as server:
        try:
            yield query
        finally:
            server.kill()


def test_every_dashboard_query_returns_data_and_no_alert_is_blind(cluster, prometheus):
    cluster.wait_for(lambda: prometheus("up") == [1, 1])
    cluster.add_nodes("A100=1x8")
    queue = {
        "apiVersion": API_VERSION,
        "kind": "Queue",
        "metadata": {"name": "vision"},
        "spec": {"guarantee": {"A100": 8}},
    }
    cluster.create(queue)
    speeds = {("A100", 4): 10, ("A100", 8): 20}
    cluster.create(job("grows", (4, 8), speeds=speeds, steps=10**7, queue="vision"))
    cluster.create(job("too-large", 16, queue="vision"))
    cluster.wait_for(lambda: cluster.status("grows")["progress"]["stepsPerSecond"])
    cluster.create(job("short", 4, script={"stepsPerSecond": 0}, steps=10, queue="vision"))
    cluster.wait_condition("short", "Running")

    for expression in QUERIES:
        cluster.wait_for(lambda expression=expression: prometheus(expression) or {}[expression])
    for metric in set(re.findall(r"\brota_\w+", RULES.read_text())):
        assert prometheus(metric), metric
    assert sum(prometheus("rota_gpus")) == 8
    assert prometheus('ALERTS{severity="critical"}') == []
