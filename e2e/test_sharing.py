"""GPUs published through DRA, with the real scheduler."""

from e2e.builders import job


def devices(cluster, name):
    (pod,) = cluster.pods(name)
    claim = cluster.get("ResourceClaim", pod["spec"]["resourceClaims"][0]["resourceClaimName"])
    return {(each["pool"], each["device"]) for each in claim["status"]["allocation"]["devices"]["results"]}


def test_three_small_jobs_share_a_device_and_the_claim_goes_with_the_last(cluster):
    cluster.add_nodes("H100=1x1", dra=True)
    for name in "abc":
        cluster.create(job(name, sharing={"compute": 0.2}, gpuMemoryMiB=24_000))
        cluster.wait_condition(name, "Running")
    (shared,) = devices(cluster, "a") | devices(cluster, "b") | devices(cluster, "c")

    cluster.create(job("d", sharing={"compute": 0.2}, gpuMemoryMiB=24_000))
    cluster.wait_for(lambda: cluster.status("d").get("reason") == "GPUsBusy")
    cluster.add_nodes("H100=1x3", dra=True)
    cluster.wait_condition("d", "Running")
    cluster.create(job("whole", 2))
    cluster.wait_condition("whole", "Running")
    assert len({shared} | devices(cluster, "d") | devices(cluster, "whole")) == 4

    cluster.delete("TrainingJob", "a")
    cluster.patch("TrainingJob", "b", {"spec": {"suspend": True}})
    cluster.wait_for(lambda: not cluster.pods("a") and not cluster.pods("b"))
    assert (len(cluster.items("ResourceClaim")), devices(cluster, "c")) == (3, {shared})
    cluster.patch("TrainingJob", "c", {"spec": {"suspend": True}})
    cluster.wait_for(lambda: len(cluster.items("ResourceClaim")) == 2)
