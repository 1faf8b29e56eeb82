"""Two operator replicas on a real API server."""

import pytest

from e2e.builders import job

REPLICAS = ("operator", "operator-1")


@pytest.fixture(scope="module")
def sandbox(start_sandbox):
    with start_sandbox("operator.replicas=2") as sandbox:
        yield sandbox


def leads(cluster, replica):
    return "\nrota_operator_leader 1" in cluster.metrics(replica)


def test_the_standby_takes_over_and_restarts_no_job(cluster):
    cluster.add_nodes("A100=2x8")
    cluster.create(job("bert", 12, resumable=True))
    cluster.wait_condition("bert", "Running")
    pods = {pod["metadata"]["uid"] for pod in cluster.pods("bert")}
    (leader,) = (replica for replica in REPLICAS if leads(cluster, replica))

    cluster.sandbox.stop(leader, grace_seconds=60)
    lease = cluster.api.get("Lease", "rota-operator", "rota-system")
    assert lease["spec"].get("holderIdentity") != cluster.sandbox.component(leader).env["ROTA_POD_NAME"]
    cluster.create(job("gpt", 4))
    cluster.wait_condition("gpt", "Running")
    assert {pod["metadata"]["uid"] for pod in cluster.pods("bert")} == pods
    assert cluster.status("bert")["attempt"] == 1
