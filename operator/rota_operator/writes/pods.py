"""Creates, deletes and reads a job's pods. Each answer goes straight into the view."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import TypeVar

from rota_operator.api import names
from rota_operator.api.base import Json
from rota_operator.jobs import manifests
from rota_operator.jobs.claims import by_claim
from rota_operator.kube import paths
from rota_operator.kube.client import Api, ApiError
from rota_operator.settings import Settings
from rota_operator.view.cluster import View
from rota_operator.view.jobs import Job, Refusal
from rota_operator.view.pods import WorkerPod
from rota_operator.writes import claims
from rota_operator.writes.admission import create_pod

T = TypeVar("T")
AT_ONCE = 16
LOG_SECONDS = 5.0
LOG_LINES = 100
LOG_BYTES = 2**18


class PodWriter:
    def __init__(self, api: Api, view: View, settings: Settings) -> None:
        self._api, self._view, self._settings = api, view, settings

    async def launch(self, job: Job, ranks: list[int]) -> None:
        workload, assignment, attempt = job.workload, job.assignment, job.status.attempt
        if not (workload and assignment):
            return

        async def create(rank: int) -> None:
            if job.assignment is not assignment:
                return
            pod = manifests.worker_pod(job, workload, assignment, attempt, rank, self._settings)
            worker = assignment.workers[rank]
            if worker.gpus and (node := self._view.nodes.get(worker.node)) and node.devices:
                pod, claim = by_claim(pod, job, worker, self._settings.gpu_resource)
                await claims.ensure(self._api, job, claim)
            await self._create(job, pod)

        try:
            if not workload.alone:
                await self._create_service(job)
            await _in_batches(create, ranks)
        except ApiError as error:
            if error.transient:
                raise
            job.refusal = Refusal(str(error), assignment.gpus) if job.assignment is assignment else None
        else:
            job.launched_attempt = attempt
        job.changed = True

    async def inform(self, job: Job, pods: list[WorkerPod], membership: str) -> None:
        speed = job.assignment and job.assignment.steps_per_second
        annotations = {
            names.MEMBERSHIP_ANNOTATION: membership,
            names.SPEED_ANNOTATION: f"{speed:.6g}" if speed else None,
        }

        async def annotate(pod: WorkerPod) -> None:
            change = {"metadata": {"uid": pod.uid, "annotations": annotations}}
            self._view.pod_store.put(await self._api.call("PATCH", paths.core("pods", pod.namespace, pod.name), change))

        await _in_batches(annotate, pods)

    async def delete(self, pods: list[WorkerPod]) -> None:
        await _in_batches(self._delete, pods)

    async def read_logs(self, job: Job, pods: list[WorkerPod]) -> None:
        logs = await asyncio.gather(*(self._log(job, pod) for pod in pods))
        for pod, log in zip(pods, logs, strict=True):
            if pod.uid in job.logs:
                job.logs[pod.uid], job.changed = log, True

    async def _create(self, job: Job, pod: Json) -> None:
        try:
            created = await create_pod(self._api, job, pod)
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT or "already exists" not in str(error):
                raise
            created = await self._api.call("GET", paths.core("pods", job.namespace, pod["metadata"]["name"]))
            if all(owner["uid"] != job.uid for owner in created["metadata"].get("ownerReferences", ())):
                raise ApiError(HTTPStatus.FORBIDDEN, f"{error}, and is not this job's") from None
        self._view.pod_store.put(created)

    async def _create_service(self, job: Job) -> None:
        try:
            await self._api.call("POST", paths.core("services", job.namespace), manifests.service(job))
        except ApiError as error:
            if "already exists" not in str(error):
                raise

    async def _delete(self, pod: WorkerPod) -> None:
        path = paths.core("pods", pod.namespace, pod.name)
        try:
            answer = await self._api.call("DELETE", path, {"preconditions": {"uid": pod.uid}})
            if "resourceVersion" in answer["metadata"]:  # It has none if the pod went while the request was served.
                self._view.pod_store.put(answer)
        except ApiError as error:
            if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                raise
            self._view.pod_store.drop(pod.uid)

    async def _log(self, job: Job, pod: WorkerPod) -> str:
        """The end of a failed container's log, else the start of the trainer's. Empty if the node does not answer.

        A failed pod's status has a shorter tail, often only the launcher's report.
        """
        if pod.failure and pod.failure.container:
            query = {"container": pod.failure.container, "tailLines": str(LOG_LINES)}
        elif job.workload and not pod.failure:
            query = {"container": job.workload.spec.template["spec"]["containers"][job.workload.trainer]["name"]}
        else:
            return ""
        path = paths.core("pods", pod.namespace, pod.name, "log")
        with suppress(ApiError, TimeoutError):
            return await asyncio.wait_for(self._api.text(path, **query, limitBytes=str(LOG_BYTES)), LOG_SECONDS)
        return ""


async def _in_batches(act: Callable[[T], Awaitable[None]], items: Sequence[T]) -> None:
    """Stops at the first batch with an error, once none of its requests is in flight."""
    for start in range(0, len(items), AT_ONCE):
        results = await asyncio.gather(*map(act, items[start : start + AT_ONCE]), return_exceptions=True)
        for result in results:
            if result is not None:
                raise result
