"""The operator's own reasons to keep a job from the planner."""

from datetime import datetime

from rota_operator.api.job_status import Ending
from rota_operator.jobs import attempts
from rota_operator.jobs.attempts import Verdict
from rota_operator.jobs.leftovers import stuck_at, unreachable
from rota_operator.jobs.memory import note_memory
from rota_operator.planning.queues import QueueTree
from rota_operator.settings import Settings
from rota_operator.view.cluster import View
from rota_operator.view.jobs import Job, Why


def find_blocker(job: Job, view: View, queues: QueueTree, settings: Settings, now: datetime) -> Why | None:
    """A job whose pods exist has none but a spec that can't be read; it then runs on, and its GPUs count as taken."""
    status = job.status
    if status.finished:
        return Why(status.reason, status.message)
    if job.workload is None:
        return Why("InvalidSpec", job.problem or "")
    if job.workload.spec.suspend:
        return Why("Suspended", "spec.suspend is set")
    queue, closed = queues.admit(job.namespace, job.workload.spec.queue)
    if not (closed and status.assignment):
        job.update(queue=queue)
    if status.assignment:
        stuck = None if status.launched_at else _stuck(job, view, settings, now)
        if stuck:
            attempts.end(job, Verdict(Ending.YIELDED, stuck.message), now)
        return stuck
    missing = next((name for name in job.workload.claims if f"{job.namespace}/{name}" not in view.claims), None)
    no_claim = Why("MissingVolume", f"PersistentVolumeClaim {missing} does not exist") if missing else None
    probing = note_memory(job, view)
    return _stuck(job, view, settings, now) or _pause(job, now) or closed or no_claim or probing


def _stuck(job: Job, view: View, settings: Settings, now: datetime) -> Why | None:
    for pod in job.leftovers():
        if not pod.ended and job.due(stuck_at(pod, job, view.nodes, settings), now):
            where = f"on unreachable node {pod.node}" if unreachable(pod, view.nodes) else "past its grace period"
            return Why("WorkerStuck", f"pod {pod.name} is {where} and may still run; the job goes on once it is gone")
    return None


def _pause(job: Job, now: datetime) -> Why | None:
    status = job.status
    last = status.history[-1].message if status.history else ""
    if job.out_of_retries:
        return Why("Failing", last)
    if status.refusal:
        return Why(Ending.POD_REFUSED, f"the API server refuses its pods: {status.refusal}")
    if status.retry_at is None or job.due(status.retry_at, now):
        return None
    return Why("BackOff", f"{last}; the next attempt waits until {status.retry_at:%H:%M:%S} UTC")
