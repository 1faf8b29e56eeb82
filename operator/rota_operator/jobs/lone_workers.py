"""Only the runtime joins the pods of a live attempt. Without it each trains alone, and may well exit 0."""

import re
from collections.abc import Mapping

from rota_operator.view.jobs import Job
from rota_operator.view.pods import WorkerPod

MESSAGE = (
    "liveResize needs a script that uses rota's runtime, and its workers showed no sign of it, so each trained alone: "
    "do not use what they saved"
)
_LOGGED_BY_THE_RUNTIME = re.compile(r"rota: (starting|resumed) at step \d")


def trained_together(job: Job, pods: Mapping[int, WorkerPod]) -> bool | None:
    """Asked when the first worker exits 0, and it answers for the rest. None until rank 0's log has been read."""
    live = job.status.live
    if not live or live.confirmed or len(live.ranks) == 1 or job.status.finished_workers:
        return True
    if any(pod.joined for pod in pods.values()):
        return True
    # A script may overwrite the termination message, and rota-runtime 0.1.0 writes none.
    log = job.logs.setdefault(pods[0].uid, None)
    if log is None:
        return None
    job.logs.clear()
    return bool(_LOGGED_BY_THE_RUNTIME.search(log))
