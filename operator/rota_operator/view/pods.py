"""A pod, trimmed. Of other people's pods only their place, size and labels are kept."""

import re
from datetime import datetime

from msgspec import Struct

from rota_operator.api import names
from rota_operator.api.base import Json
from rota_operator.view.requests import Amounts, pod_amounts

_ENDED = ("Succeeded", "Failed")
_STILL_STARTING = ("ContainerCreating", "PodInitializing")
_REJECTED_BY_KUBELET = ("OutOf", "UnexpectedAdmissionError", "NodeAffinity", "NodePorts", "TopologyAffinityError")
_TAKEN_AWAY = ("Evicted", "Preempting", "Shutdown", "NodeShutdown", "Terminated", "NodeLost")


class Exit(Struct, frozen=True, gc=False):
    container: str | None
    code: int | None
    cause: str
    at: str = ""
    log: str = ""


class Pod(Struct, frozen=True, gc=False):
    uid: str
    namespace: str
    name: str
    node: str | None
    """Where it is bound, nominated or, for a worker, pinned."""
    gpus: int
    requests: Amounts
    labels: dict[str, str]
    node_selector: dict[str, str]
    repels: list[Json]
    """Its required anti-affinity terms."""


class WorkerPod(Pod, frozen=True, gc=False):
    """A pod whose controller is a TrainingJob. One whose labels were tampered with has attempt 0, and is removed."""

    job_key: str
    job_uid: str
    attempt: int
    rank: int
    phase: str
    ip: str | None
    created_at: datetime
    gone_by: datetime | None
    """The end of its grace period, once it is being deleted."""
    disruption: str | None
    """Why the cluster, and not its own program, ended it."""
    rejection: str | None
    """Why its node refused it."""
    unschedulable: str | None
    obstacle: str | None
    """Why a container can't start."""
    failure: Exit | None
    claim: str | None = None
    """The ResourceClaim through which rota gave it GPUs."""
    device: str | None = None
    membership: int = 0
    """The number of the one that it has been given."""
    joined: bool = False
    """Its termination message says that it trained with the others."""

    @property
    def ended(self) -> bool:
        return self.phase in _ENDED


def read_pod(raw: Json, gpu_resource: str) -> Pod | None:
    metadata, spec, status = raw["metadata"], raw["spec"], raw.get("status", {})
    labels, annotations = metadata.get("labels", {}), metadata.get("annotations", {})
    # Labels can be edited, so a probe is known by what can't: only workers have a subdomain.
    owner = None if names.PROBE_LABEL in labels and "subdomain" not in spec else _controlling_job(metadata)
    if owner is None and (status.get("phase") in _ENDED or spec.get("schedulingGates")):
        return None
    node = spec.get("nodeName") or status.get("nominatedNodeName")
    if owner and not node:
        node = annotations.get(names.NODE_ANNOTATION)
    requests = pod_amounts(spec)
    claims = spec.get("resourceClaims", ()) if owner else ()
    claim = next((each.get("resourceClaimName") for each in claims if each["name"] == names.CLAIM_IN_POD), None)
    gpus = int(requests.pop(gpu_resource, 0)) or (_number(annotations.get(names.GPUS_ANNOTATION, "")) if claim else 0)
    selector, repels = spec.get("nodeSelector", {}), required_terms(spec, "podAntiAffinity")
    common = (metadata["uid"], metadata["namespace"], metadata["name"], node, gpus, requests, labels, selector, repels)
    if owner is None:
        return Pod(*common)
    deletion = metadata.get("deletionTimestamp")
    conditions = {condition["type"]: condition for condition in status.get("conditions", ())}
    return WorkerPod(
        *common,
        job_key=f"{metadata['namespace']}/{owner['name']}",
        job_uid=owner["uid"],
        attempt=_number(labels.get(names.ATTEMPT_LABEL, "")) if names.RANK_LABEL in labels else 0,
        rank=_number(labels.get(names.RANK_LABEL, "")),
        phase=status.get("phase", "Pending"),
        ip=status.get("podIP"),
        created_at=datetime.fromisoformat(metadata["creationTimestamp"]),
        gone_by=datetime.fromisoformat(deletion) if deletion else None,
        disruption=_disruption(status, conditions.get("DisruptionTarget", {})),
        rejection=_words(status) if status.get("reason", "").startswith(_REJECTED_BY_KUBELET) else None,
        unschedulable=_unschedulable(conditions.get("PodScheduled", {})),
        obstacle=_obstacle(status),
        failure=_failure(status),
        claim=claim,
        device=annotations.get(names.DEVICE_ANNOTATION) if claim else None,
        membership=_membership(annotations.get(names.MEMBERSHIP_ANNOTATION, "")),
        joined=_joined(status),
    )


def required_terms(spec: Json, kind: str) -> list[Json]:
    affinity = (spec.get("affinity") or {}).get(kind) or {}
    return affinity.get("requiredDuringSchedulingIgnoredDuringExecution") or []


def _controlling_job(metadata: Json) -> Json | None:
    for owner in metadata.get("ownerReferences", ()):
        if owner.get("controller") and owner["kind"] == "TrainingJob" and owner["apiVersion"].startswith(names.PREFIX):
            return dict(owner)
    return None


def _number(label: str) -> int:
    return int(label) if label.isdecimal() else 0


def _membership(text: str) -> int:
    found = re.match(r'\{"number": (\d{1,9}),', text)
    return int(found[1]) if found else 0


def _joined(status: Json) -> bool:
    states = (container.get("state", {}) for container in status.get("containerStatuses", ()))
    return any(names.JOINED in state.get("terminated", {}).get("message", "") for state in states)


def _words(state: Json) -> str:
    return ": ".join(state[key] for key in ("reason", "message") if state.get(key))


def _disruption(status: Json, condition: Json) -> str | None:
    # Only the reason is kept: a preemption's message may name another namespace's pod.
    if condition.get("status") == "True":
        return str(condition.get("reason", "DisruptionTarget"))
    over_its_own_limit = "exceed" in status.get("message", "")
    return str(status["reason"]) if status.get("reason") in _TAKEN_AWAY and not over_its_own_limit else None


def _unschedulable(condition: Json) -> str | None:
    return _words(condition) if condition.get("reason") == "Unschedulable" else None


def _obstacle(status: Json) -> str | None:
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        waiting = container.get("state", {}).get("waiting")
        if waiting and waiting.get("reason") not in _STILL_STARTING:
            return _words(waiting)
    return None


def _failure(status: Json) -> Exit | None:
    """A container that failed. It need not have ended the pod: a sidecar may keep that running."""
    failed = status.get("phase") == "Failed"
    containers = (*status.get("containerStatuses", ()), *(status.get("initContainerStatuses", ()) if failed else ()))
    for container in containers:
        ended = container.get("state", {}).get("terminated")
        if ended and ended["exitCode"] != 0:
            cause = _words(status) or ended.get("reason", "Error")
            at, log = ended.get("finishedAt") or "", ended.get("message", "")
            return Exit(container["name"], ended["exitCode"], cause, at, log)
    return Exit(None, None, _words(status) or "Error") if failed else None
