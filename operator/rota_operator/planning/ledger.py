"""Who holds each node's GPUs. Every GPU is counted once: as taken, as assigned, or as on its way back."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import datetime

from rota_operator.api.job_status import Ending
from rota_operator.clock import NEVER
from rota_operator.jobs import attempts, live
from rota_operator.jobs.attempts import Verdict
from rota_operator.jobs.claims import shared_claim_name
from rota_operator.jobs.leftovers import stuck_at
from rota_operator.planning.counting import gpus_by_node, gpus_of
from rota_operator.settings import Settings
from rota_operator.view.cluster import View
from rota_operator.view.jobs import Job
from rota_operator.view.pods import WorkerPod


class Ledger:
    def __init__(self, view: View, settings: Settings, now: datetime) -> None:
        self._view = view
        self.assigned = self._count_assigned()
        """GPUs of the jobs' assignments, whether or not their pods exist."""
        self.current: dict[str, list[WorkerPod]] = defaultdict(list)
        self.leaving: dict[str, list[WorkerPod]] = defaultdict(list)
        """Workers of attempts that are over, which are expected to go."""
        self.staying: dict[str, list[WorkerPod]] = defaultdict(list)
        """Those that are stuck, or that belong to no job."""
        self.stuck_workers = 0
        self.changes_at = NEVER
        """When the next leaving worker would count as stuck."""
        for key, pods in view.worker_pods.items():
            owner = view.jobs.get(key)
            for pod in pods.values():
                if pod.node and not pod.ended:
                    self._shelf(pod, owner, settings, now)[pod.node].append(pod)

    def taken(self, node: str) -> int:
        """GPUs that rota can't have. One that is shared with a current worker is counted with that worker."""
        staying = self.staying.get(node, ())
        shared = {pod.device for pod in self.current.get(node, ()) if pod.device} if staying else set()
        return self._view.foreign_use(node)[0] + gpus_of([pod for pod in staying if pod.device not in shared])

    def lost_devices(self, node: str) -> set[str]:
        """Those whose shared claim a user's pod has kept after the last tenant. No new tenant can name it."""
        kept, devices = self._view.foreign_claims(node), self._view.nodes[node].devices
        return {device for device in devices if kept and shared_claim_name(node, device) in kept}

    def workers_on(self, node: str) -> Iterator[WorkerPod]:
        for shelf in (self.current, self.leaving, self.staying):
            yield from shelf.get(node, ())

    def yield_lost_room(self, now: datetime) -> list[Job]:
        """Ends the attempts that are not running yet and whose GPUs have gone to others, the youngest first."""
        nodes = self._view.nodes
        short = {name for name in self.assigned if name in nodes and self._is_short(name)}
        starting = [job for job in self._view.jobs.values() if short and job.status.assigned_at]
        starting = [
            job for job in starting if job.status.assignment and (job.joining() or not job.status.running_since)
        ]
        yielded = []
        for job in sorted(starting, key=lambda job: (not job.status.launched_at, job.status.assigned_at), reverse=True):
            workers = job.status.assignment.workers if job.status.assignment else ()
            new = workers[min(job.joining(), default=0) :]
            lost = next((w.node for w in new if w.gpus and w.node in short and self._is_short(w.node)), None)
            if lost:
                if not live.drop(job, (), now):
                    attempts.end(job, Verdict(Ending.YIELDED, f"other pods hold its GPUs on node {lost}"), now)
                self.assigned = self._count_assigned()
                yielded.append(job)
        return yielded

    def _count_assigned(self) -> Counter[str]:
        assignments = (job.status.assignment for job in self._view.jobs.values())
        return gpus_by_node(worker for assignment in assignments if assignment for worker in assignment.workers)

    def _is_short(self, node: str) -> bool:
        return self.taken(node) + self.assigned[node] > self._view.nodes[node].gpus

    def _shelf(self, pod: WorkerPod, job: Job | None, settings: Settings, now: datetime) -> dict[str, list[WorkerPod]]:
        if job is not None and job.is_current(pod):
            return self.current
        if not pod.gone_by and (job is None or job.uid != pod.job_uid):
            return self.staying
        overdue_at = stuck_at(pod, job, self._view.nodes, settings)
        if overdue_at <= now:
            self.stuck_workers += 1
            return self.staying
        self.changes_at = min(self.changes_at, overdue_at)
        return self.leaving
