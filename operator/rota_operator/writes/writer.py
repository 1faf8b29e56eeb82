"""Carries out writes without holding up the cycle, in two lanes.

What starts or stops a job goes at once, one task a job: the intent first, then the pods. What only informs (other
changes of status, Events, dry runs) is rationed, and gives way to a burst of new jobs.
"""

import asyncio
import heapq
import logging
from collections import deque
from collections.abc import Coroutine
from contextlib import suppress
from datetime import datetime
from http import HTTPStatus
from typing import Any

from cachetools import TTLCache

from rota_operator import metrics
from rota_operator.api.base import Json
from rota_operator.api.job_status import TrainingJobStatus
from rota_operator.api.resources import TrainingJob
from rota_operator.clock import LONG_AGO, Clock, after, since
from rota_operator.jobs.conditions import PLANNING_FAILED, UNPLANNED
from rota_operator.kube import paths
from rota_operator.kube.client import Api, ApiError
from rota_operator.planning.resource_quotas import OVER_QUOTA
from rota_operator.settings import Settings
from rota_operator.view.cluster import View
from rota_operator.view.jobs import Job
from rota_operator.writes import admission, events
from rota_operator.writes.difference import Writes, intent
from rota_operator.writes.objects import replace_status
from rota_operator.writes.pods import PodWriter

JOBS_AT_ONCE = 24
RETRY_SECONDS = 1.0
NEWS_A_TICK = 32
"""Statuses whose words have changed."""
CHORES_A_TICK = 4
"""Of each other kind: statuses in which only figures have moved, Events, dry runs."""
BURST_JOBS = 16
BURST_SECONDS = 2.0
"""Launching that many jobs in this long is a burst. So is having half as many under way, as on a slow server."""
LONGEST_DELAY_SECONDS = 20.0
"""Of news, during a burst."""
LONGEST_CATCH_UP_SECONDS = 3.0
_POLL_SECONDS = 0.05
_QUEUED_EVENTS = 4096
_REVIEW_SECONDS = 300
_UNREVIEWED = (OVER_QUOTA, PLANNING_FAILED.reason)

log = logging.getLogger(__name__)


class Writer:
    def __init__(self, api: Api, view: View, settings: Settings, clock: Clock) -> None:
        self._api, self._view, self._settings, self._clock = api, view, settings, clock
        self._pods = PodWriter(api, view, settings)
        self._slots = asyncio.Semaphore(JOBS_AT_ONCE)
        self._tasks: set[asyncio.Task[None]] = set()
        self._urgent: set[asyncio.Task[None]] = set()
        self._crowded_at = LONG_AGO
        self._launches: deque[datetime] = deque(maxlen=BURST_JOBS)
        self._events: deque[Json] = deque(maxlen=_QUEUED_EVENTS)
        self._accepted: TTLCache[tuple[str, str], dict[str, float]] = TTLCache(1024, _REVIEW_SECONDS)
        """What admission added to the templates that passed a dry run, by namespace and digest."""

    def carry_out(self, job: Job, writes: Writes) -> None:
        job.launching = job.assignment if writes.create else None
        task = self._for_job(job, self._write(job, writes))
        self._urgent.add(task)
        task.add_done_callback(self._urgent.discard)

    def in_burst(self, now: datetime) -> bool:
        if len(self._urgent) >= BURST_JOBS / 2:
            self._crowded_at = now
        began_at = self._launches[0] if len(self._launches) == BURST_JOBS else LONG_AGO
        return since(max(began_at, self._crowded_at), now) < BURST_SECONDS

    def tick(self, now: datetime) -> None:
        """Starts the second lane's next few writes, unless its last are still under way: the server sets the pace."""
        burst = self.in_burst(now)
        if len(self._tasks) - len(self._urgent) >= (1 if burst else NEWS_A_TICK // 2):
            return
        idle = [job for job in self._view.jobs.values() if job.status is not job.stored or not job.reviewed]
        idle = [job for job in idle if not job.busy and not job.changed and job.write_after <= now]
        news, figures = self._unsaved(idle, now)
        if burst:
            news, figures = [job for job in news if since(job.saved_at, now) > LONGEST_DELAY_SECONDS], []
        for jobs, most in ((news, CHORES_A_TICK if burst else NEWS_A_TICK), (figures, CHORES_A_TICK)):
            for job in heapq.nsmallest(most, jobs, key=lambda job: job.saved_at):
                self._for_job(job, self._save(job))
        if not burst:
            self._review([job for job in idle if not (job.reviewed or job.busy)], now)
            for _ in range(min(CHORES_A_TICK if news else NEWS_A_TICK // 2, len(self._events))):
                self._spawn(self._post(self._events.popleft()))

    async def catch_up(self) -> None:
        """While many writes are queued, another cycle would only add to them, and take CPU time from them."""
        with suppress(TimeoutError):
            async with asyncio.timeout(LONGEST_CATCH_UP_SECONDS):
                while len(self._urgent) > 3 * JOBS_AT_ONCE:
                    await asyncio.sleep(_POLL_SECONDS)

    async def drain(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _unsaved(self, jobs: list[Job], now: datetime) -> tuple[list[Job], list[Job]]:
        news, figures = [], []
        for job in jobs:
            status, stored = job.status, job.stored
            if status is stored or status.reason == UNPLANNED.reason:
                continue
            rested_seconds = since(job.saved_at, now)
            if _headline(status) != _headline(stored) and (status.phase != stored.phase or rested_seconds >= 1):
                news.append(job)
            elif rested_seconds >= self._settings.status_seconds:
                figures.append(job)
        return news, figures

    def _review(self, jobs: list[Job], now: datetime) -> None:
        asked: set[tuple[str, str]] = set()
        for job in jobs:
            if job.status.assignment or job.status.finished or job.workload is None:
                job.reviewed = bool(job.status.launched_at or not job.status.assignment)
            elif _wants_review(job, now):
                key = (job.namespace, job.workload.digest)
                if key in self._accepted and not job.status.refusal:
                    job.reviewed = True
                    job.update(added_resources=self._accepted[key])
                elif key not in asked and len(asked) < CHORES_A_TICK:
                    asked.add(key)
                    self._for_job(job, self._dry_run(job, key))

    async def _dry_run(self, job: Job, key: tuple[str, str]) -> None:
        """So that a fault in the template of a job that has to wait shows now, and not hours later."""
        if (workload := job.workload) is None:
            return
        smallest = workload.sample_assignment(workload.request.gpus.min, worker_gpus=1)
        refusal = await admission.dry_run(self._api, job, workload, smallest, self._settings)
        if job.workload is workload and not job.status.assignment:
            job.reviewed, job.refusal, job.changed = True, refusal, True
            if refusal is None:
                job.update(refusal=None)
                self._accepted[key] = job.status.added_resources

    async def _write(self, job: Job, writes: Writes) -> None:
        async with self._slots:
            if intent(job.status) != intent(job.stored):
                await self._save(job)
            if not writes.intent == intent(job.status) == intent(job.stored) or self._view.jobs.get(job.key) is not job:
                return
            await self._pods.inform(job, writes.inform, writes.membership)
            await self._pods.delete(writes.delete)
            if writes.create:
                await self._pods.launch(job, writes.create)
                self._launches.append(self._clock())
            if writes.expire:
                await self._expire(job)
        await self._pods.read_logs(job, writes.read_logs)

    async def _save(self, job: Job) -> None:
        old, new, now = job.stored, job.status, self._clock()
        sent = new.to_json()
        job.own_json = (*job.own_json[:1], sent)
        metadata = {"name": job.name, "namespace": job.namespace, "uid": job.uid, "resourceVersion": job.version}
        try:
            answer = await replace_status(self._api, TrainingJob, metadata, sent)
        except ApiError as error:
            if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                raise
            return await self._refresh(job)
        if sent in job.own_json:
            job.stored, job.own_json, job.saved_at = new, (sent,), now
        self._view.job_store.put(answer)
        for attempt in new.ended_since(old):
            metrics.record_stop(attempt.reason)
        for warning, reason, message in events.happenings(old, new):
            log.info(message, extra={"job": job.key, "reason": reason})
            self._events.append(events.event(job, warning, reason, message, now))
        return None

    async def _refresh(self, job: Job) -> None:
        """The job was edited or deleted, and the watch may be slow to say so."""
        try:
            latest = await self._api.call("GET", paths.custom(TrainingJob, job.namespace, job.name))
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return self._view.job_store.drop(job.uid)
        if latest["metadata"]["uid"] != job.uid:
            self._view.job_store.drop(job.uid)
        return self._view.job_store.put(latest)

    async def _expire(self, job: Job) -> None:
        options = {"preconditions": {"uid": job.uid, "resourceVersion": job.version}, "propagationPolicy": "Background"}
        try:
            await self._api.call("DELETE", paths.custom(TrainingJob, job.namespace, job.name), options)
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
        self._view.job_store.drop(job.uid)

    async def _post(self, event: Json) -> None:
        with suppress(ApiError):
            await self._api.call("POST", paths.core("events", event["metadata"]["namespace"]), event)

    def _for_job(self, job: Job, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        async def guarded() -> None:
            try:
                await work
            except Exception as error:
                trace = not isinstance(error, ApiError)
                log.warning("A write failed", extra={"job": job.key, "error": str(error)}, exc_info=trace)
                job.write_after = after(self._clock(), RETRY_SECONDS)
            finally:
                job.busy, job.launching = False, None
                if job.changed or not job.settled:
                    self._view.wake()

        job.busy = True
        return self._spawn(guarded())

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def _wants_review(job: Job, now: datetime) -> bool:
    """A job that was refused is kept from the planner until a dry run passes."""
    if job.status.refusal:
        return (job.status.retry_at or now) <= now
    return job.blocker is None and job.waiting is not None and job.waiting.reason not in _UNREVIEWED


def _headline(status: TrainingJobStatus) -> tuple[object, ...]:
    """What people wait to see, and what a new process could not work out again."""
    speed_known = status.progress and status.progress.steps_per_second is not None
    return (
        (status.phase, status.reason, status.observed_generation, status.retries, status.retry_at),
        (status.launched_at, status.finished_workers, status.held_since, bool(status.alternatives), speed_known),
    )
