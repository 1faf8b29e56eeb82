"""Runs the memory probe for the jobs that ask, each in a pod, and keeps the result in the job's profile."""

import asyncio
import heapq
from contextlib import suppress
from datetime import datetime
from http import HTTPStatus

from pydantic import ValidationError

from rota_operator.api.base import MAX_MESSAGE_LENGTH, Json
from rota_operator.api.resources import Probe
from rota_operator.clock import LONG_AGO, after, since
from rota_operator.jobs.memory import PROBING
from rota_operator.jobs.probe_pod import DEADLINE_SECONDS, CannotProbe, probe_pod, probe_pod_name
from rota_operator.jobs.workload import Workload
from rota_operator.kube import paths
from rota_operator.kube.client import Api, ApiError
from rota_operator.progress.profiles import Profiles
from rota_operator.view.cluster import View
from rota_operator.view.jobs import Job

PODS_AT_ONCE = 16
POLL_SECONDS = 1.0


class Prober:
    """It keeps no state: a probe pod's name follows from its job, so a new process finds it again."""

    def __init__(self, api: Api, view: View, profiles: Profiles) -> None:
        self._api, self._view, self._profiles = api, view, profiles
        self._poll_at = LONG_AGO

    async def poll(self, now: datetime) -> None:
        """One job of each profile is probed for all, the oldest first."""
        if now < self._poll_at:
            return
        self._poll_at = after(now, POLL_SECONDS)
        waiting = (job for job in self._view.jobs.values() if job.blocker is PROBING)
        oldest = {job.profile_key: job for job in sorted(waiting, key=lambda job: job.created_at, reverse=True)}
        chosen = heapq.nsmallest(PODS_AT_ONCE, oldest.values(), key=lambda job: job.created_at)
        await asyncio.gather(*(self._advance(job, job.workload, now) for job in chosen if job.workload))

    async def _advance(self, job: Job, workload: Workload, now: datetime) -> None:
        path = paths.core("pods", job.namespace, probe_pod_name(job, workload))
        try:
            pod = await self._find_or_create(job, workload, path)
            result = _result(pod, workload.digest, now)
        except CannotProbe as error:
            result = Probe(digest=workload.digest, error=str(error)[:MAX_MESSAGE_LENGTH])
        if result:
            await self._profiles.save_probe(self._api, job, result)
            with suppress(ApiError):
                await self._api.call("DELETE", path)

    async def _find_or_create(self, job: Job, workload: Workload, path: str) -> Json:
        try:
            return await self._api.call("GET", path)
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
        try:
            return await self._api.call("POST", paths.core("pods", job.namespace), probe_pod(job, workload))
        except ApiError as error:
            # A new namespace has no ServiceAccount for a moment, and a quota may have room later.
            passing = error.transient or "exceeded quota" in str(error) or "serviceaccount" in str(error).lower()
            if passing and since(job.created_at, self._poll_at) < DEADLINE_SECONDS:
                raise
            raise CannotProbe(f"the API server refuses its pod: {error}") from None


def _result(pod: Json, digest: str, now: datetime) -> Probe | None:
    """None while it may still come. The message is the user's program's, so nothing in it is trusted."""
    status = pod.get("status", {})
    if status.get("phase") not in ("Succeeded", "Failed"):
        if since(datetime.fromisoformat(pod["metadata"]["creationTimestamp"]), now) < DEADLINE_SECONDS:
            return None
        raise CannotProbe(f"its pod did not end within {DEADLINE_SECONDS} s")
    states = [container.get("state", {}) for container in status.get("containerStatuses", ())]
    message = next((state["terminated"].get("message", "") for state in states if "terminated" in state), "")
    last_line = message.strip().rpartition("\n")[2]
    with suppress(ValidationError):
        result = Probe.model_validate_json(last_line)
        if result.reserve_mib or result.error:
            return result.model_copy(update={"digest": digest})
    raise CannotProbe(last_line or status.get("message") or "its pod ended without a result")
