"""The cluster's GPUs by type, and who has them."""

from collections import Counter
from collections.abc import Callable, Iterable

from msgspec import Struct

from rota_cli.cluster import Json
from rota_cli.overview.jobs import Job


class Pool(Struct, rename="camel"):
    """Use is None where the user may not see all of it."""

    gpu_type: str
    nodes: int = 0
    gpus: int = 0
    assigned: int | None = None
    other_pods: int | None = None
    free: int | None = None
    """On nodes that are ready and not cordoned."""


def count_pools(
    raw_nodes: list[Json],
    declared: list[Json],
    read_jobs: Callable[[], list[Job] | None],
    others: list[Json] | None,
    resource: str,
) -> list[Pool]:
    # Imported here, where it costs no time: the API server is still busy with the list of jobs.
    from rota_operator.api.resources import GPUType
    from rota_operator.planning.gpu_types import GpuTypes
    from rota_operator.view.nodes import read_node
    from rota_operator.view.requests import pod_amounts

    nodes = [read_node(raw, resource) for raw in raw_nodes]
    type_of = GpuTypes(nodes, {raw["metadata"]["name"]: GPUType.model_validate(raw) for raw in declared}).of_node
    jobs = read_jobs()
    assigned, taken = _assigned(jobs or ()), Counter[str]()
    for pod in others or ():
        taken[pod["spec"].get("nodeName", "")] += int(pod_amounts(pod["spec"]).get(resource, 0))
    pools = []
    for gpu_type in sorted(set(type_of.values())):
        own = [node for node in nodes if type_of.get(node.name) == gpu_type]
        pool = Pool(gpu_type, len(own), sum(node.gpus for node in own))
        if jobs is not None:
            pool.assigned = sum(assigned[node.name] for node in own)
        if others is not None:
            pool.other_pods = sum(taken[node.name] for node in own)
        if jobs is not None and others is not None:
            usable = (node for node in own if node.ready and not node.cordoned)
            pool.free = sum(max(node.gpus - assigned[node.name] - taken[node.name], 0) for node in usable)
        pools.append(pool)
    return pools


def _assigned(jobs: Iterable[Job]) -> Counter[str]:
    """By node. A GPU that jobs share counts once."""
    workers = [worker for job in jobs if job.assignment for worker in job.assignment.workers]
    gpus = Counter(node for node, _ in {(worker.node, worker.device) for worker in workers if worker.device})
    for worker in workers:
        gpus[worker.node] += 0 if worker.device else worker.gpus
    return gpus
