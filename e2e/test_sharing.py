"""GPUs published through DRA, with the real scheduler."""

from e2e.builders import job, pod


def devices(cluster, name):
    (worker,) = cluster.pods(name)
    claim = cluster.get("ResourceClaim", worker["spec"]["resourceClaims"][0]["resourceClaimName"])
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


def test_a_gpu_stays_taken_while_a_users_pod_names_a_claim_of_rotas(cluster):
    cluster.add_nodes("H100=1x1", dra=True)
    cluster.create(job("first"))
    cluster.wait_condition("first", "Running")
    (worker,) = cluster.pods("first")
    cluster.create(pod("guest", resourceClaims=worker["spec"]["resourceClaims"]))
    cluster.wait_pod("guest", "Running")
    cluster.delete("TrainingJob", "first")
    cluster.wait_for(lambda: not cluster.pods("first"))

    cluster.create(job("second"))
    status = cluster.wait_for(lambda: cluster.status("second"))
    assert (status["phase"], cluster.pods("second")) == ("Waiting", [])
    cluster.delete("Pod", "guest")
    cluster.wait_condition("second", "Running")
