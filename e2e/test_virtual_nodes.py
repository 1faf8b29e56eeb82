"""The node agent does what a kubelet would, as far as anyone can tell from the API. rota itself is off."""

import json
import subprocess

import pytest
import urllib3

from e2e.builders import pod, scripted, throughput


@pytest.fixture(scope="module")
def sandbox(start_sandbox):
    with start_sandbox("operator.replicas=0", "scheduler.replicas=0", run_pods=True) as own:
        yield own


@pytest.fixture(autouse=True)
def node(cluster):
    return cluster.add_nodes("A100=1x8")[0]


def worker(name, rank=0, attempt=1, size=1, script=None, **more):
    env = {"JOB_UID": name, "NODE_RANK": rank, "ATTEMPT": attempt, "NUM_NODES": size, "PROGRESS_PORT": 9464, **more}
    variables = [{"name": f"ROTA_{key}", "value": str(value)} for key, value in env.items()]
    return pod(f"{name}-{attempt}-{rank}", 1, script, {"env": variables})


def progress(running):
    text = urllib3.request("GET", f"http://{running['status']['podIP']}:9464/metrics").data.decode()
    return {name: float(value) for name, value in map(str.split, text.splitlines())}


def ending(ended, index=0):
    return ended["status"]["containerStatuses"][index]["state"]["terminated"]


def shell(name, line, container=None, **spec):
    return pod(name, container={"command": ["sh", "-c", line], **(container or {})}, **spec)


def test_a_gang_steps_only_when_whole_and_ends_at_its_steps(cluster):
    cluster.create(worker("gang", 0, size=2, script={"stepsPerSecond": 1000}, STEPS=100))
    assert progress(cluster.wait_pod("gang-1-0", "Running")) == {"rota_steps_completed": 0, "rota_steps_total": 100}
    cluster.create(worker("gang", 1, size=2, script={"stepsPerSecond": 1000}, STEPS=100))
    for name in ("gang-1-0", "gang-1-1"):
        assert ending(cluster.wait_pod(name, "Succeeded"))["exitCode"] == 0
        assert "ended at step 100" in cluster.logs(name)


def test_the_next_attempt_goes_on_from_the_checkpoint(cluster):
    cluster.create(worker("again", script={"stepsPerSecond": 500}))
    first = cluster.wait_pod("again-1-0", "Running")
    seen = cluster.wait_for(lambda: progress(first)["rota_steps_completed"])
    cluster.delete("Pod", "again-1-0")
    cluster.wait_for(lambda: not cluster.get("Pod", "again-1-0"))
    cluster.create(worker("again", attempt=2, script={"stepsPerSecond": 0}))
    assert progress(cluster.wait_pod("again-2-0", "Running"))["rota_steps_completed"] >= seen


def test_a_live_attempt_follows_its_membership(cluster):
    def publish(number, *ranks):
        workers = [{"pod": f"live-1-{rank}", "address": "", "processes": 4} for rank in ranks]
        annotations = {"rota.dev/membership": json.dumps({"number": number, "workers": workers})}
        cluster.patch("Pod", "live-1-0", {"metadata": {"annotations": annotations}})

    def speed_under(number):
        return cluster.wait_for(lambda: (now := progress(leader))["rota_membership"] == number and now)[
            "rota_steps_per_second"
        ]

    cluster.create(worker("live", 0, MEMBERSHIP_FILE="/membership"))
    leader = cluster.wait_pod("live-1-0", "Running")
    publish(1, 0)
    assert speed_under(1) == 4
    publish(2, 0, 1)
    cluster.create(worker("live", 1, MEMBERSHIP_FILE="/membership"))
    assert speed_under(2) == 8
    publish(3, 0)
    assert speed_under(3) == 4
    cluster.wait_pod("live-1-1", "Failed")


def test_scripted_speeds_beat_the_expected_one(cluster):
    script = {"throughput": throughput({("A100", 2): 6, ("A100", 16): 20, ("V100", 4): 1})}
    for name, gpu_type in (("scripted", "NVIDIA-A100-SXM4-80GB"), ("expected", "T4")):
        manifest = worker(name, script=script, GPU_TYPE=gpu_type, WORLD_SIZE=4)
        manifest["metadata"]["annotations"]["rota.dev/steps-per-second"] = "2.5"
        cluster.create(manifest)
    assert progress(cluster.wait_pod("scripted-1-0", "Running"))["rota_steps_per_second"] == 12
    assert progress(cluster.wait_pod("expected-1-0", "Running"))["rota_steps_per_second"] == 2.5


def test_a_rule_fails_only_the_pod_that_it_names(cluster):
    script = [{"when": {"ROTA_NODE_RANK": 1}, "runSeconds": 0, "exitCode": 3, "log": "OutOfMemoryError"}]
    for rank in (0, 1):
        manifest = worker("crash", rank, size=2, script=script)
        manifest["spec"]["containers"][0]["terminationMessagePolicy"] = "FallbackToLogsOnError"
        cluster.create(manifest)
    ended = ending(cluster.wait_pod("crash-1-1", "Failed"))
    assert ended["exitCode"] == 3 and ended["message"].endswith("OutOfMemoryError\n")
    assert cluster.kubectl("logs", "crash-1-1", "--tail=1").stdout == "OutOfMemoryError\n"
    cluster.wait_pod("crash-1-0", "Running")


@pytest.mark.parametrize(
    ("script", "reason"), [({"waiting": "ImagePullBackOff"}, "ImagePullBackOff"), ({"typo": 1}, "ConfigError")]
)
def test_a_pod_waits_until_its_script_lets_it_start(cluster, script, reason):
    cluster.create(pod("stuck", script=script))
    cluster.wait_for(
        lambda: reason in cluster.get("Pod", "stuck")["status"]["containerStatuses"][0]["state"]["waiting"]["reason"]
    )
    cluster.patch("Pod", "stuck", {"metadata": scripted({})})
    state = cluster.wait_pod("stuck", "Running")["status"]["containerStatuses"][0]["state"]
    assert list(state) == ["running"]


@pytest.mark.parametrize(("seconds", "phase", "code"), [(0.1, "Succeeded", 0), (600, "Failed", 137)])
def test_a_deleted_pod_has_its_grace_period_and_no_more(cluster, seconds, phase, code):
    manifest = pod("slow", script={"shutdownSeconds": seconds}, terminationGracePeriodSeconds=1)
    manifest["metadata"]["finalizers"] = ["example.com/keep"]
    cluster.create(manifest)
    cluster.wait_pod("slow", "Running")
    cluster.delete("Pod", "slow")
    assert ending(cluster.wait_pod("slow", phase))["exitCode"] == code
    cluster.patch("Pod", "slow", {"metadata": {"finalizers": None}})
    cluster.wait_for(lambda: not cluster.get("Pod", "slow"))


def test_a_surplus_pod_is_rejected(cluster, node):
    cluster.create(pod("first", 6, nodeName=node))
    cluster.create(pod("surplus", 3, nodeName=node))
    cluster.create(pod("fits", 2, nodeName=node))
    assert cluster.wait_pod("surplus", "Failed")["status"]["reason"] == "OutOfnvidia.com/gpu"
    cluster.wait_pod("fits", "Running")


def test_pods_go_with_their_node_but_stay_on_one_that_is_out_of_reach(cluster, node):
    cluster.create(pod("held", nodeName=node))
    cluster.wait_pod("held", "Running")
    cluster.set_reachable(node, False)
    (other,) = cluster.add_nodes("A100=1x8")
    cluster.create(pod("lost", nodeName=other))
    cluster.wait_pod("lost", "Running")
    cluster.delete("Pod", "held")
    cluster.remove_nodes(other)
    cluster.wait_for(lambda: not cluster.get("Pod", "lost"))
    assert cluster.get("Pod", "held")["status"]["phase"] == "Running"
    cluster.set_reachable(node, True)
    cluster.wait_for(lambda: not cluster.get("Pod", "held"))


def test_kubectl_follows_a_log_to_its_end(cluster):
    cluster.create(pod("talks"))
    cluster.wait_pod("talks", "Running")
    command = [cluster.sandbox.folder.kubectl, "-n", cluster.namespace, "logs", "-f", "talks"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as follower:
        assert "played by" in follower.stdout.readline()
        cluster.patch("Pod", "talks", {"metadata": scripted({"runSeconds": 0, "log": "goodbye"})})
        assert follower.stdout.read().endswith("goodbye\n")


def test_a_claim_gets_a_gpu_that_is_published_through_dra(cluster):
    (name,) = cluster.add_nodes("H100=1x2", dra=True)
    assert "nvidia.com/gpu" not in cluster.get("Node", name)["status"]["allocatable"]
    selector = {"cel": {"expression": "device.capacity['gpu.nvidia.com'].memory.isGreaterThan(quantity('70Gi'))"}}
    request = {"name": "gpu", "exactly": {"deviceClassName": "gpu.nvidia.com", "selectors": [selector]}}
    cluster.create({"kind": "ResourceClaim", "metadata": {"name": "gpu"}, "spec": {"devices": {"requests": [request]}}})
    cluster.create(pod("claims", resourceClaims=[{"name": "gpu", "resourceClaimName": "gpu"}]))
    assert cluster.wait_pod("claims", "Running")["spec"]["nodeName"] == name


def test_a_command_gets_its_environment_and_volumes_and_reports_its_end(cluster):
    cluster.create({"kind": "ConfigMap", "metadata": {"name": "code"}, "data": {"greeting": "hello"}})
    cluster.create({"kind": "Secret", "metadata": {"name": "key"}, "stringData": {"KEY": "sesame"}})
    storage = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
    cluster.create({"kind": "PersistentVolumeClaim", "metadata": {"name": "data"}, "spec": storage})
    volumes = [
        {"name": "code", "configMap": {"name": "code"}},
        {"name": "data", "persistentVolumeClaim": {"claimName": "data"}},
    ]
    container = {
        "envFrom": [{"secretRef": {"name": "key"}}],
        "env": [
            {"name": "ME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
            {"name": "OUT", "value": "/data/$(ME)"},
        ],
        "volumeMounts": [{"name": "code", "mountPath": "/code"}, {"name": "data", "mountPath": "/data"}],
    }
    first = {**container, "name": "first", "image": "i", "command": ["sh", "-c", "cp /code/greeting $OUT"]}
    line = 'cat "$OUT"; echo " $KEY"; printf bye >/dev/termination-log; exit 7'
    cluster.create(shell("real", line, container, volumes=volumes, initContainers=[first]))
    ended = ending(cluster.wait_pod("real", "Failed"))
    assert (ended["exitCode"], ended["message"]) == (7, "bye")
    assert cluster.logs("real") == "hello sesame\n"
    assert (cluster.sandbox.folder.volumes / cluster.namespace / "data" / "real").read_text() == "hello"


def test_a_command_sees_annotations_change(cluster):
    item = {"path": "word", "fieldRef": {"fieldPath": "metadata.annotations['word']"}}
    mount = {"volumeMounts": [{"name": "pod", "mountPath": "/etc/pod"}]}
    line = "until grep go /etc/pod/word; do sleep 0.05; done"
    cluster.create(shell("reads", line, mount, volumes=[{"name": "pod", "downwardAPI": {"items": [item]}}]))
    cluster.wait_pod("reads", "Running")
    cluster.patch("Pod", "reads", {"metadata": {"annotations": {"word": "go"}}})
    cluster.wait_pod("reads", "Succeeded")


def test_a_command_that_ignores_sigterm_is_killed_with_all_that_it_started(cluster):
    agent = cluster.sandbox.component("node-agent").process()
    line = "trap 'echo told' TERM; (setsid sleep 300 &); echo ready; while true; do sleep 0.05; done"
    cluster.create(shell("stubborn", line, terminationGracePeriodSeconds=1))
    cluster.wait_pod("stubborn", "Running")
    cluster.wait_for(lambda: cluster.logs("stubborn"))
    family = agent.children(recursive=True)
    assert len(family) >= 3
    cluster.delete("Pod", "stubborn")
    cluster.wait_for(lambda: not cluster.get("Pod", "stubborn"))
    assert not any(process.is_running() for process in family)
    kept = cluster.sandbox.folder.logs / "pods" / f"{cluster.namespace}_stubborn_train.log"
    assert kept.read_text() == "ready\ntold\n"


def test_each_gang_meets_at_a_local_port_of_its_own(cluster):
    def meeting_point(name, gang):
        env = [{"name": "MASTER_ADDR", "value": f"{gang}-0.{gang}"}, {"name": "MASTER_PORT", "value": "29500"}]
        cluster.create(shell(name, "echo $MASTER_ADDR:$MASTER_PORT", {"env": env}, hostname=name, subdomain=gang))
        cluster.wait_pod(name, "Succeeded")
        return cluster.logs(name)

    assert meeting_point("a-0", "a") == meeting_point("a-1", "a") != meeting_point("b-0", "b")
    assert cluster.logs("a-0").startswith("127.0.0.1:")
