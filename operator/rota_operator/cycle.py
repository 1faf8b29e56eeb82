"""The one cycle for the whole cluster: view -> snapshot -> plan -> check -> difference -> writes.

It reads the view and changes working statuses. Only `Writer` changes the cluster. If planning fails, nothing moves.
"""

import asyncio
import logging
import time
from datetime import datetime
from typing import Protocol

from rota_operator import metrics
from rota_operator.clock import LONG_AGO, NEVER, Clock, after
from rota_operator.jobs import lifecycle
from rota_operator.kube.client import Api
from rota_operator.planning.adoption import adopt
from rota_operator.planning.check import Changes, safe_changes
from rota_operator.planning.ledger import Ledger
from rota_operator.planning.queue_usage import QueueUsage
from rota_operator.planning.queues import QueueTree
from rota_operator.planning.snapshot import take_snapshot
from rota_operator.progress.profiles import Profiles
from rota_operator.settings import Settings
from rota_operator.view.cluster import View
from rota_operator.view.jobs import Job, Refusal, Why
from rota_operator.writes import admission
from rota_operator.writes.difference import Difference
from rota_operator.writes.writer import Writer
from rota_scheduler.decision import Plan
from rota_scheduler.snapshot import Snapshot
from rota_scheduler.terms import Assignment

VETS_AT_ONCE = 24
VET_SECONDS = 5.0
RETRY_SECONDS = 2.0

log = logging.getLogger(__name__)


class Planner(Protocol):
    async def plan(self, snapshot: Snapshot) -> Plan: ...

    async def publish_room(self, snapshot: Snapshot, plan: Plan) -> None: ...


class Cycle:
    def __init__(self, api: Api, view: View, planner: Planner, settings: Settings, clock: Clock) -> None:
        self._api, self._view, self._planner, self._settings, self._clock = api, view, planner, settings, clock
        self.writer = Writer(api, view, settings, clock)
        self.profiles = Profiles(view)
        self.queue_usage = QueueUsage(view, settings)
        self._queues = QueueTree({})
        self._plan_at = LONG_AGO
        self._plan_after = LONG_AGO

    async def run(self) -> bool:
        """Whether a plan was made and followed."""
        view, now = self._view, self._clock()
        ledger = self._follow_jobs(now)
        if not (view.replan or now >= self._plan_at) or now < self._plan_after:
            return False
        view.replan, self._plan_at = False, min(after(now, self._settings.resync_seconds), ledger.changes_at)
        queues = self.queue_usage.for_planner(self._queues, now)
        snapshot = take_snapshot(view, ledger, queues, self.profiles, self._settings, now)
        jobs = [view.jobs[job.name] for job in snapshot.jobs]
        try:
            plan = await self._ask(snapshot)
            changes = await self._doable(safe_changes(snapshot, plan), jobs)
            await self._planner.publish_room(snapshot, plan)
        except BaseException:
            self._plan_at = self._plan_after = after(self._clock(), RETRY_SECONDS)
            raise
        if changes is None or not view.fresh or not self._adopt(jobs, snapshot, plan, changes, now):
            view.wake(replan=True)
            return False
        self._follow_jobs(self._clock(), after_plan=True)
        self.queue_usage.take_plan(self._queues, plan, now)
        if plan.replan_seconds is not None:
            self._plan_at = min(self._plan_at, after(now, plan.replan_seconds))
        return True

    def next_run_at(self) -> datetime:
        """When to run again if no event comes."""
        plan_at = self._plan_after if self._view.replan else max(self._plan_at, self._plan_after)
        return min(plan_at, min((job.wake_at for job in self._view.jobs.values()), default=NEVER))

    def _follow_jobs(self, now: datetime, after_plan: bool = False) -> Ledger:
        """Everything that needs no plan: statuses follow the pods, and pods follow the statuses."""
        view, everything = self._view, self._view.recheck
        if everything:
            view.recheck, self._queues = False, QueueTree(dict(view.queues))
        for job in view.jobs.values():
            if everything or job.changed or job.wake_at <= now:
                self._advance(job, now)
        ledger = Ledger(view, self._settings, now)
        if yielded := ledger.yield_lost_room(now):
            for job in yielded:
                self._advance(job, now)
            ledger, view.replan = Ledger(view, self._settings, now), True
        difference = Difference(view, ledger, self._settings, now)
        for job in view.jobs.values():
            if not (job.settled or job.busy) and job.due(job.write_after, now):
                self._write(job, difference)
        if after_plan:
            self._plan_at = min(self._plan_at, ledger.changes_at)
            metrics.record_jobs(job.status for job in view.jobs.values())
            metrics.set_stuck_workers(ledger.stuck_workers)
        return ledger

    def _advance(self, job: Job, now: datetime) -> None:
        before = job.standing
        try:
            lifecycle.advance(job, self._view, self._queues, self._settings, now)
        except Exception:
            self._set_aside(job)
        self._view.replan |= job.standing != before

    def _write(self, job: Job, difference: Difference) -> None:
        try:
            if writes := difference.of(job):
                self.writer.carry_out(job, writes)
        except Exception:
            self._set_aside(job)

    def _set_aside(self, job: Job) -> None:
        """A fault with one job leaves it as it is, and is no reason to fail the others."""
        log.exception("A job is set aside", extra={"job": job.key})
        job.blocker, job.changed, job.settled = Why("InternalError", "see the operator's log"), False, True
        job.wake_at = after(self._clock(), self._settings.resync_seconds)

    async def _ask(self, snapshot: Snapshot) -> Plan:
        began = time.monotonic()
        plan = await self._planner.plan(snapshot)
        metrics.record_plan(snapshot, plan, time.monotonic() - began)
        return plan

    async def _doable(self, changes: Changes, jobs: list[Job]) -> Changes | None:
        """None if the plan stops a job for the sake of pods that the API server would refuse."""
        changing = [(job, changes[job.key]) for job in jobs if job.key in changes]
        if not any(job.status.assignment for job, _ in changing):
            return changes
        slots = asyncio.Semaphore(VETS_AT_ONCE)
        gaining = [
            (job, new) for job, new in changing if new and (not job.assignment or new.gpus > job.assignment.gpus)
        ]
        passed = await asyncio.gather(*(self._vet(job, new, slots) for job, new in gaining))
        return changes if all(passed) else None

    async def _vet(self, job: Job, assignment: Assignment, slots: asyncio.Semaphore) -> bool:
        if job.workload is None:
            return False
        try:
            async with slots, asyncio.timeout(VET_SECONDS):
                job.refusal = await admission.vet(self._api, job, job.workload, assignment, self._settings)
        except Exception as error:
            job.refusal = Refusal(str(error) or f"no answer to a dry run in {VET_SECONDS:g} s", assignment.gpus)
        job.changed |= job.refusal is not None
        return job.refusal is None

    def _adopt(self, jobs: list[Job], snapshot: Snapshot, plan: Plan, changes: Changes, now: datetime) -> bool:
        """False if it would stop jobs on the strength of one that has changed since the snapshot."""
        stale = {
            job.key for job in jobs if job.key in changes and (job.changed or self._view.jobs.get(job.key) is not job)
        }
        if stale and any(job.current and job.name in changes for job in snapshot.jobs):
            return False
        explained, decided_at = set(snapshot.explain), self._clock()
        self._view.replan |= bool(stale)
        for job in jobs:
            try:
                if job.key not in stale:
                    adopt(job, plan, changes, job.key in explained, now, decided_at)
            except Exception:
                log.exception("A plan can't be recorded for a job", extra={"job": job.key})
        return True
