"""Creates the claims that workers name, and deletes those that none does."""

from contextlib import suppress
from http import HTTPStatus
from itertools import islice

from rota_operator.api.base import Json
from rota_operator.jobs.claims import shared_claim_name
from rota_operator.jobs.manifests import reference
from rota_operator.kube import paths
from rota_operator.kube.client import Api, ApiError
from rota_operator.view.cluster import View
from rota_operator.view.jobs import Job

DELETES_A_TICK = 16


async def ensure(api: Api, job: Job, claim: Json) -> None:
    try:
        await api.call("POST", paths.dra("resourceclaims", job.namespace), claim)
    except ApiError as error:
        if "already exists" not in str(error):
            raise
        await _join(api, job, claim)


async def _join(api: Api, job: Job, claim: Json) -> None:
    """The write also fails a sweep that has just found the claim unused. A conflict means: try again shortly."""
    path = paths.dra("resourceclaims", job.namespace, claim["metadata"]["name"])
    try:
        metadata = (await api.call("GET", path))["metadata"]
        if "deletionTimestamp" in metadata:
            raise ApiError(HTTPStatus.NOT_FOUND, "it is being deleted")
        owners = [owner for owner in metadata.get("ownerReferences", ()) if owner["uid"] != job.uid]
        change = {"resourceVersion": metadata["resourceVersion"], "ownerReferences": [*owners, reference(job)]}
        await api.call("PATCH", path, {"metadata": change})
    except ApiError as error:
        raise (
            ApiError(HTTPStatus.CONFLICT, f"{path}: {error}") if error.status == HTTPStatus.NOT_FOUND else error
        ) from None


async def sweep(api: Api, view: View) -> None:
    own = [claim for claim in view.claim_store.items.values() if claim.own and not claim.deleting]
    named = _named(view) if own else set()
    for claim in islice((claim for claim in own if (claim.namespace, claim.name) not in named), DELETES_A_TICK):
        if (claim.namespace, claim.name) not in _named(view):  # Launches go on between these writes.
            options = {"preconditions": {"uid": claim.uid, "resourceVersion": claim.version}}
            with suppress(ApiError):
                await api.call("DELETE", paths.dra("resourceclaims", claim.namespace, claim.name), options)


def _named(view: View) -> set[tuple[str, str]]:
    """By the workers that have not ended, and by those that are still to be made."""
    pods = (pod for pods in view.worker_pods.values() for pod in pods.values())
    named = {(pod.namespace, pod.claim) for pod in pods if pod.claim and not pod.ended}
    for job in view.jobs.values():
        for rank, worker in zip(job.ranks, job.assignment.workers if job.assignment else (), strict=True):
            own = job.pod_name(job.status.attempt, rank)
            named.add((job.namespace, shared_claim_name(worker.node, worker.device) if worker.device else own))
    return named
