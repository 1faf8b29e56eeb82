"""Runs the memory probe for the jobs that ask, each in a pod, and keeps the result in the job's profile."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from http import HTTPStatus
from itertools import count

from pydantic import ValidationError

from rota_operator.api.base import MAX_MESSAGE_LENGTH, Json
from rota_operator.api.resources import Probe
from rota_operator.clock import LONG_AGO, after, since
from rota_operator.jobs.memory import PROBING, memory_digest
from rota_operator.jobs.probe_pod import DEADLINE_SECONDS, RESULT_PATH, CannotProbe, probe_pod, probe_pod_name
from rota_operator.jobs.workload import Workload
from rota_operator.kube import paths
from rota_operator.kube.client import Api, ApiError
from rota_operator.progress.profiles import Profiles
from rota_operator.view.cluster import View
from rota_operator.view.jobs import Job

PODS_AT_ONCE = 16
POLL_SECONDS = 1.0


class Prober:
    """A probe pod's name follows from its job, so a new process finds it again."""

    def __init__(self, api: Api, view: View, profiles: Profiles, gpu_resource: str) -> None:
        self._api, self._view, self._profiles, self._gpu_resource = api, view, profiles, gpu_resource
        self._poll_at = LONG_AGO
        self._pods: dict[str, str] = {}
        """The UID of each probe pod that has been seen, by its path."""

    async def poll(self, now: datetime) -> None:
        """One job of each profile is probed for all, the oldest first."""
        if now < self._poll_at:
            return
        self._poll_at = after(now, POLL_SECONDS)
        waiting = (job for job in self._view.jobs.values() if job.blocker is PROBING)
        oldest = {job.profile_key: job for job in sorted(waiting, key=lambda job: job.created_at, reverse=True)}
        unwanted = self._pods.keys() - {_path(job, job.workload) for job in oldest.values() if job.workload}
        chosen = _by_turns(oldest.values())[:PODS_AT_ONCE]
        await asyncio.gather(
            *map(self._delete, unwanted), *(self._advance(job, job.workload, now) for job in chosen if job.workload)
        )

    async def _advance(self, job: Job, workload: Workload, now: datetime) -> None:
        path, digest = _path(job, workload), memory_digest(workload)
        try:
            pod = await self._find_or_create(job, workload, path)
            if all(owner["uid"] != job.uid for owner in pod["metadata"].get("ownerReferences", ())):
                raise CannotProbe(f"pod {pod['metadata']['name']} exists, and is not this job's")
            self._pods[path] = pod["metadata"]["uid"]
            result = _result(pod, digest, now)
        except CannotProbe as error:
            result = Probe(digest=digest, error=str(error)[:MAX_MESSAGE_LENGTH])
        if result:
            await self._profiles.save_probe(self._api, job, result)
            await self._delete(path)

    async def _delete(self, path: str) -> None:
        """One that is missed ends by its deadline, and goes with its job."""
        if uid := self._pods.pop(path, None):
            with suppress(ApiError):
                await self._api.call("DELETE", path, {"preconditions": {"uid": uid}})

    async def _find_or_create(self, job: Job, workload: Workload, path: str) -> Json:
        try:
            return await self._api.call("GET", path)
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
        claims = {name: self._view.claims.get(f"{job.namespace}/{name}") for name in workload.claims}
        unbound = {name for name, claim in claims.items() if not (claim and claim.volume)}
        pod = probe_pod(job, workload, self._gpu_resource, unbound)
        try:
            return await self._api.call("POST", paths.core("pods", job.namespace), pod)
        except ApiError as error:
            # A new namespace has no ServiceAccount for a moment, and a quota may have room later.
            passing = "exceeded quota" in str(error) or "serviceaccount" in str(error).lower()
            if error.transient or (passing and since(job.created_at, self._poll_at) < DEADLINE_SECONDS):
                raise
            raise CannotProbe(f"the API server refuses its pod: {error}") from None


def _path(job: Job, workload: Workload) -> str:
    return paths.core("pods", job.namespace, probe_pod_name(job, workload))


def _by_turns(jobs: Iterable[Job]) -> list[Job]:
    """Every namespace's oldest, then its second, so that one's stuck probes hold up no other's."""
    turns: dict[str, count[int]] = defaultdict(count)
    return sorted(sorted(jobs, key=lambda job: job.created_at), key=lambda job: next(turns[job.namespace]))


def _result(pod: Json, digest: str, now: datetime) -> Probe | None:
    """None while it may still come. The message is the user's program's, so nothing in it is trusted."""
    metadata, status = pod["metadata"], pod.get("status", {})
    # An injected sidecar may keep the pod running. A pod that is taken away is made again once it has gone.
    names = {
        container["name"] for container in pod["spec"]["containers"] if RESULT_PATH in container.get("command", ())
    }
    states = (each.get("state", {}) for each in status.get("containerStatuses", ()) if each["name"] in names)
    ended = next((state["terminated"] for state in states if "terminated" in state), None)
    if "deletionTimestamp" in metadata or not (ended or status.get("phase") in ("Succeeded", "Failed")):
        if since(datetime.fromisoformat(metadata["creationTimestamp"]), now) < DEADLINE_SECONDS:
            return None
        raise CannotProbe(f"its pod did not end within {DEADLINE_SECONDS} s")
    message = ended.get("message", "") if ended else ""
    last_line = message.strip().rpartition("\n")[2]
    with suppress(ValidationError):
        result = Probe.model_validate_json(last_line)
        if result.reserve_mib or result.error:
            return result.model_copy(update={"digest": digest})
    raise CannotProbe(last_line or status.get("message") or "its pod ended without a result")
