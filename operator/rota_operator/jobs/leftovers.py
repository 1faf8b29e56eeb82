"""Pods of attempts that are over. rota waits for them and never forces them out: one may still be saving."""

from collections.abc import Mapping
from datetime import datetime

from rota_operator.clock import LONG_AGO, NEVER, after
from rota_operator.settings import Settings
from rota_operator.view.jobs import Job
from rota_operator.view.nodes import Node
from rota_operator.view.pods import WorkerPod


def unreachable(pod: WorkerPod, nodes: Mapping[str, Node]) -> bool:
    node = nodes.get(pod.node or "")
    return node is None or not node.ready


def stuck_at(pod: WorkerPod, job: Job | None, nodes: Mapping[str, Node], settings: Settings) -> datetime:
    """From when it is no longer expected to go by itself."""
    if pod.gone_by:
        return LONG_AGO if unreachable(pod, nodes) else after(pod.gone_by, settings.stuck_seconds)
    if job is None or job.is_parting(pod):
        return NEVER
    ordered_at = job.status.history[-1].ended_at if job.status.history else job.created_at
    ordered_at = job.status.live.changed_at if job.status.live else ordered_at
    return after(max(ordered_at, pod.created_at), settings.stuck_seconds)
