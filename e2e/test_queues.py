"""Queues and time-sharing on a real control plane."""

import pytest

from e2e.builders import job
from rota_operator.api.names import API_VERSION

LINEAR = {("A100", gpus): float(gpus) for gpus in (4, 8)}


def queue(name, **spec):
    return {"apiVersion": API_VERSION, "kind": "Queue", "metadata": {"name": name}, "spec": spec}


def test_a_queue_borrows_idle_gpus_and_gives_them_back(cluster):
    cluster.add_nodes("A100=1x8")
    other = cluster.new_namespace()
    cluster.create(queue("vision", guarantee={"A100": 4}, namespaces=[cluster.namespace]))
    cluster.create(queue("speech", guarantee={"A100": 4}, namespaces=[other]))
    cluster.wait_for(lambda: cluster.get("Queue", "speech")["status"]["conditions"])
    cluster.create(job("borrower", (4, 8), speeds=LINEAR, steps=10**6))
    cluster.create(job("intruder", 4, queue="speech"))
    cluster.wait_for(lambda: cluster.get("Queue", "vision")["status"]["gpus"] == 8)
    cluster.create(job("owner", 4, speeds=LINEAR, steps=10**8), other)
    cluster.wait_condition("owner", "Running", namespace=other)
    cluster.wait_for(lambda: [each["status"]["gpus"] for each in cluster.items("Queue")] == [4, 4])
    cluster.wait_condition("intruder", "Admitted", False, "QueueNotAllowed")
    assert cluster.get("Queue", "vision")["status"]["gpuSeconds"] > 0
    assert cluster.status("borrower")["retries"] == 0


def test_two_jobs_take_turns_on_one_node(cluster):
    cluster.restart("operator", ROTA_POLICY="max-min-fairness", ROTA_ROUND_SECONDS="2", ROTA_RESTART_SECONDS="0")
    cluster.add_nodes("A100=1x8")
    for name in "ab":
        cluster.create(job(name, 8, speeds=LINEAR, resumable=True, backoffLimit=0))
    for name in "ab":
        cluster.wait_for(lambda name=name: cluster.status(name)["history"][0]["reason"] == "Preempted")
        cluster.wait_for(lambda name=name: cluster.status(name)["attempt"] >= 2)
        assert list(cluster.status(name)["turn"]["shares"].values()) == [pytest.approx(0.5, abs=0.01)]
