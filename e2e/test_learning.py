"""The loop from what workers report back to the next plan, on a real control plane."""

import pytest

from e2e.builders import job, throughput

MODEL = {"parameters": 7 * 10**9, "layers": 32, "hidden": 4096, "sequence": 2048, "globalBatch": 64}


def test_real_speeds_and_stalls_reach_the_status_the_profile_and_the_next_plan(cluster):
    cluster.add_nodes("A100=1x8")
    truth = {"throughput": throughput({("A100", 8): 20.0, ("A100", 4): 10.0}), "stallSeconds": 1}
    claimed = {("A100", 8): 80.0, ("A100", 4): 40.0}
    cluster.create(job("bert", (4, 8), truth, claimed, steps=10**7, profile="sweep"))
    progress = cluster.wait_for(lambda: (found := cluster.status("bert")["progress"])["stepsPerSecond"] and found)
    assert progress["secondsLeft"] == pytest.approx(10**7 / 20, rel=0.2)
    cluster.create(job("short", 4, {"stepsPerSecond": 0.001}, claimed, steps=1000))
    profile = cluster.wait_for(
        lambda: (found := cluster.get("ThroughputProfile", "sweep") or {})["spec"]["stalls"] and found
    )
    assert [row["stepsPerSecond"] for row in profile["spec"]["measured"]] == pytest.approx([20, 10], rel=0.2)
    assert cluster.status("bert")["assignment"]["stepsPerSecond"] == pytest.approx(10, rel=0.2)


def test_a_plan_that_runs_out_of_memory_is_replaced_for_free(cluster):
    cluster.add_nodes("A100=1x8")
    script = {"when": {"ROTA_ATTEMPT": 1}, "runSeconds": 0, "exitCode": 1, "log": "torch.OutOfMemoryError: CUDA"}
    plans = ["accumulation", "checkpointing", "zero2", "zero3"]
    cluster.create(job("llama", 8, script, model=MODEL, plans=plans, backoffLimit=0))
    status = cluster.wait_for(
        lambda: (found := cluster.status("llama"))["attempt"] == 2 and found["runningSince"] and found
    )
    plan, (worker,) = status["assignment"]["plan"], cluster.pods("llama")
    assert status["outOfMemory"][0]["plan"] != plan
    assert {"name": "ROTA_ZERO", "value": str(plan["zero"])} in worker["spec"]["containers"][0]["env"]
