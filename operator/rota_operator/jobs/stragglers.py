"""Replaces a worker that the runtime reports as not worth keeping."""

from collections import Counter
from datetime import datetime

from rota_operator.api.job_status import Ending
from rota_operator.jobs import attempts, live
from rota_operator.jobs.attempts import Verdict
from rota_operator.planning.gpu_types import GpuTypes
from rota_operator.settings import Settings
from rota_operator.view.cluster import View
from rota_operator.view.jobs import Job
from rota_operator.view.pods import WorkerPod


def replace_slow_worker(job: Job, view: View, settings: Settings, now: datetime) -> None:
    """One at a time: while its node is avoided, no other is replaced. The planner then finds the job a better one."""
    slow = next((pod for pod in job.workers().values() if pod.name in job.meter.slow_pods), None)
    held_back = settings.freeze or settings.observe_only or job.status.avoided_nodes or job.status.finished_workers
    if not (slow and slow.node and slow.gpus and job.spec and job.spec.resumable) or held_back:
        return
    if not live.drop(job, {slow.rank}, now):
        if not _has_stand_in(job, slow, view):
            return
        attempts.end(job, Verdict(Ending.MOVED, f"worker {slow.rank} on node {slow.node} was too slow to keep"), now)
    attempts.avoid(job, slow.node, now)


def _has_stand_in(job: Job, slow: WorkerPod, view: View) -> bool:
    """A slow worker beats none: a restart is worth it only if another node of the type has the GPUs free."""
    nodes = [node for node in view.nodes.values() if node.ready]
    gpu_type = GpuTypes(nodes, view.gpu_types).of_node
    used = Counter[str | None]()
    for pod in view.placed_pods():
        used[pod.node] += pod.gpus
    own = {pod.node for pod in job.workers().values()}
    return any(
        gpu_type.get(node.name) == gpu_type.get(slow.node or "") and node.gpus - used[node.name] >= slow.gpus
        for node in nodes
        if not node.cordoned and node.name not in own
    )
