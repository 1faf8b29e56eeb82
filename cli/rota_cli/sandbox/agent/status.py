"""Pod statuses in a kubelet's words, as strategic merge patches: conditions that others set, stay."""

import time

from rota_cli.sandbox.agent.interface import Container, timestamp
from rota_cli.sandbox.api import Object

DEADLINE_EXCEEDED = {
    "phase": "Failed",
    "reason": "DeadlineExceeded",
    "message": "Pod was active on the node longer than the specified deadline",
}


def is_sidecar(spec: Object) -> bool:
    return spec.get("restartPolicy") == "Always"


def addresses(pod_address: str) -> Object:
    return {"podIP": pod_address, "podIPs": [{"ip": pod_address}], "hostIP": "127.0.0.1"}


def refused(reason: str, message: str) -> Object:
    return {"phase": "Failed", "reason": reason, "message": message}


def node_lost() -> Object:
    condition = _condition("DisruptionTarget", True, time.time())
    cause = {"reason": "DeletionByPodGC", "message": "PodGC: node no longer exists"}
    return {"phase": "Failed", "conditions": [condition | cause]}


def of_pod(
    pod: Object, containers: dict[str, Container], began_at: float, over: bool, waiting: Object | None
) -> Object:
    main = [containers.get(spec["name"]) for spec in pod["spec"]["containers"]]
    started = [container for container in main if container and container.started_at]
    ready = len(started) == len(main) and all(container.running for container in started)
    changed_at = max((c.exit.result().at if c.exit.done() else c.started_at or 0 for c in started), default=began_at)
    if over:
        succeeded = len(started) == len(main) and not any(container.exit.result().code for container in started)
        phase = "Succeeded" if succeeded else "Failed"
    else:
        phase = "Running" if started else "Pending"
    initialized = bool(started) or not pod["spec"].get("initContainers")

    def statuses(field: str) -> list[Object]:
        return [_of_container(spec, containers.get(spec["name"]), waiting) for spec in pod["spec"].get(field, [])]

    return {
        "phase": phase,
        "startTime": timestamp(began_at),
        "conditions": [
            _condition("Initialized", initialized, began_at),
            _condition("ContainersReady", ready, changed_at),
            _condition("Ready", ready, changed_at),
        ],
        "initContainerStatuses": statuses("initContainers"),
        "containerStatuses": statuses("containers"),
    }


def _condition(kind: str, holds: bool, since: float) -> Object:
    return {"type": kind, "status": str(holds), "lastTransitionTime": timestamp(since)}


def _of_container(spec: Object, container: Container | None, waiting: Object | None) -> Object:
    state: Object
    if container is None or container.started_at is None:
        state = {"waiting": waiting or {"reason": "PodInitializing"}}
    elif container.running:
        state = {"running": {"startedAt": timestamp(container.started_at)}}
    else:
        code, at, reason, message = container.exit.result()
        times = {"startedAt": timestamp(container.started_at), "finishedAt": timestamp(at)}
        state = {"terminated": {"exitCode": code, "reason": reason, "message": message, **times}}
    running = "running" in state
    return {
        "name": spec["name"],
        "image": spec["image"],
        "imageID": "",
        "restartCount": 0,
        "ready": running,
        "started": running,
        "state": state,
    }
