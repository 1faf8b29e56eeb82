"""How long a user waits on an idle sandbox: from `kubectl apply` to bound pods, with and without making room."""

import json
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks import harness
from e2e.builders import job
from e2e.cluster import Cluster
from rota_cli.sandbox.lifecycle import Sandbox

TRIALS = 7
SPEEDS = {("A100", gpus): float(gpus) for gpus in (8, 16)}


def seconds_to_bind(cluster: Cluster, name: str, gpus: int) -> float:
    """From before kubectl starts until a poll finds every GPU bound. The job is then deleted."""
    began = time.monotonic()
    cluster.kubectl("apply", "-f", "-", stdin=json.dumps(job(name, gpus, speeds=SPEEDS, steps=2000)))
    cluster.wait_for(lambda: sum("nodeName" in pod["spec"] for pod in cluster.pods(name)) * 8 == gpus)
    seconds = time.monotonic() - began
    cluster.delete("TrainingJob", name)
    cluster.wait_for(lambda: not cluster.pods(name))
    return seconds


def with_room_to_make(cluster: Cluster, name: str) -> float:
    """The victim's virtual pods shut down at once, so all of the time is rota's and Kubernetes'."""
    cluster.wait_for(lambda: (now := cluster.status("long"))["assignment"]["gpus"] == 16 and now["runningSince"])
    return seconds_to_bind(cluster, name, 8)


def measure(_: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        sandbox = Sandbox(Path(folder), tied=True)
        sandbox.up("A100=2x8", ())
        try:
            cluster = Cluster(sandbox)
            free = [seconds_to_bind(cluster, f"gang-{trial}", 16) for trial in range(TRIALS)]
            cluster.create(job("long", (8, 16), speeds=SPEEDS, steps=10**8))
            taken = [with_room_to_make(cluster, f"short-{trial}") for trial in range(TRIALS)]
        finally:
            sandbox.down()
    cases = {"bind": free, "makeRoom": taken}
    rows = [{"case": case, "median": statistics.median(times), "worst": max(times)} for case, times in cases.items()]
    harness.table("Seconds from kubectl apply to bound pods", rows)
    return {f"{row['case']}{kind.title()}Seconds": row[kind] for row in rows for kind in ("median", "worst")}


if __name__ == "__main__":
    harness.run(measure, __doc__)
