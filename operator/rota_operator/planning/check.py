"""Which of a plan's changes the operator will make. It relies on the planner for quality, but not for safety."""

import logging
from collections import Counter

from rota_scheduler.decision import Plan
from rota_scheduler.snapshot import Job, Snapshot
from rota_scheduler.terms import Assignment

Changes = dict[str, Assignment | None]
"""By job: its new assignment, or None to stop it."""

log = logging.getLogger(__name__)


def safe_changes(snapshot: Snapshot, plan: Plan) -> Changes:
    changes: Changes = {}
    room = Counter({node.name: node.gpus - node.used_gpus for node in snapshot.nodes})
    nodes, running = set(room), {job.name: job.current for job in snapshot.jobs if job.current}
    for job in snapshot.jobs:
        new, old = plan.assignments.get(job.name), job.current
        if new is old or (new and old and new.same_work(old)):
            continue
        if fault := _fault(job, new, nodes):
            log.error("The plan is not followed for a job", extra={"job": job.name, "fault": fault})
        else:
            changes[job.name] = new
    if not changes:
        return changes
    for assignment in running.values():
        _take(room, assignment)
    after = room.copy()
    for name, new in changes.items():
        _take(after, running.get(name), -1)
        _take(after, new)
    if all(_fits(after, assignment) for assignment in changes.values() if assignment):
        return changes
    log.error("The plan overcommits a node, so nothing is stopped for it")
    return _starts_that_fit({name: new for name, new in changes.items() if name not in running}, room)


def _fault(job: Job, new: Assignment | None, nodes: set[str]) -> str | None:
    if job.current and not job.resumable:
        return "it is not resumable"
    if new is None:
        return None
    if not new.workers or any(worker.node not in nodes for worker in new.workers):
        return "a worker has no node"
    in_range = job.gpus.min <= new.gpus <= job.gpus.largest and job.workers in (None, len(new.workers))
    return (
        None if in_range and new.gpus == sum(worker.gpus for worker in new.workers) else "it did not ask for that size"
    )


def _starts_that_fit(starts: Changes, room: Counter[str]) -> Changes:
    kept: Changes = {}
    for name, assignment in starts.items():
        _take(room, assignment)
        if assignment and _fits(room, assignment):
            kept[name] = assignment
        else:
            _take(room, assignment, -1)
    return kept


def _take(room: Counter[str], assignment: Assignment | None, times: int = 1) -> None:
    for worker in assignment.workers if assignment else ():
        room[worker.node] -= worker.gpus * times


def _fits(room_left: Counter[str], assignment: Assignment) -> bool:
    return all(room_left[worker.node] >= 0 for worker in assignment.workers if worker.gpus)
