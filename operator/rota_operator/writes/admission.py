"""Asks the API server, with a dry run, whether it would take a job's workers, before anything is stopped for them."""

from rota_operator.api.base import Json
from rota_operator.jobs.manifests import worker_pod
from rota_operator.jobs.workload import Workload
from rota_operator.kube import paths
from rota_operator.kube.client import Api, ApiError
from rota_operator.settings import Settings
from rota_operator.view.jobs import Job, Refusal
from rota_operator.view.requests import Amounts, add, amounts, pod_amounts
from rota_scheduler.terms import Assignment, Worker


async def create_pod(api: Api, job: Job, pod: Json, **query: str) -> Json:
    """Strict, so that a misspelt field of the template is an error and not silently dropped."""
    created = await api.call("POST", paths.core("pods", job.namespace), pod, fieldValidation="Strict", **query)
    if pod["metadata"]["name"].endswith("-0"):
        added = add(pod_amounts(created["spec"]), pod_amounts(pod["spec"]), -1)
        job.update(added_resources={name: round(amount, 3) for name, amount in added.items() if amount > 1e-3})
    return created


async def review(api: Api, job: Job, workload: Workload, settings: Settings) -> Refusal | None:
    """For a job that has to wait, so that a fault in its template shows now and not hours later."""
    request = workload.request
    gpus = request.gpus.per_worker or request.gpus.min // (request.workers or request.gpus.min)
    refusal = await _dry_run(api, job, workload, Assignment("", gpus, (Worker("any", "", gpus),)), settings)
    return None if refusal is None or refusal.over_quota else refusal


async def vet(api: Api, job: Job, workload: Workload, assignment: Assignment, settings: Settings) -> Refusal | None:
    refusal = await _dry_run(api, job, workload, assignment, settings)
    if refusal and not (refusal.over_quota and job.pods):
        return refusal
    # A dry run shows one pod, and counts the job's present ones, which will be gone.
    quotas = (await api.call("GET", paths.core("resourcequotas", job.namespace)))["items"]
    growth = _quota_use(job, workload, assignment, settings) if quotas else {}
    if growth and job.assignment and job.workers():
        add(growth, _quota_use(job, workload, job.assignment, settings), -1)
    elif growth and job.leftovers():
        return None
    return next(filter(None, (_over(quota, growth, assignment.gpus) for quota in quotas)), None)


async def _dry_run(
    api: Api, job: Job, workload: Workload, assignment: Assignment, settings: Settings
) -> Refusal | None:
    pod = worker_pod(job, workload, assignment, job.status.attempt + 1, 0, settings)
    try:
        await create_pod(api, job, pod, dryRun="All")
    except ApiError as error:
        if error.transient:
            raise
        return Refusal(str(error), assignment.gpus)
    return None


def _quota_use(job: Job, workload: Workload, assignment: Assignment, settings: Settings) -> Amounts:
    """By the names that a ResourceQuota uses."""
    use: Amounts = {}
    for rank in range(len(assignment.workers)):
        spec = worker_pod(job, workload, assignment, 0, rank, settings)["spec"]
        requests = add(pod_amounts(spec), job.status.added_resources)
        add(use, requests | {"count/pods": 1.0})
        add(use, {f"requests.{name}": amount for name, amount in requests.items()})
        add(use, {f"limits.{name}": amount for name, amount in _limits(spec).items()})
    return use


def _limits(spec: Json) -> Amounts:
    return {name: amount for name, amount in pod_amounts(spec, "limits").items() if "/" not in name}


def _over(quota: Json, growth: Amounts, gpus: int) -> Refusal | None:
    spec, status = quota["spec"], quota.get("status", {})
    if spec.get("scopes") or spec.get("scopeSelector"):
        return None
    used = amounts(status.get("used"))
    for name, limit in amounts(status.get("hard")).items():
        more, now = growth.get(name, 0.0), used.get(name, 0.0)
        if more > 0 and now + more > limit + 1e-6:
            figures = f"requested: {name}={more:g}, used: {name}={now:g}, limited: {name}={limit:g}"
            return Refusal(f"exceeded quota: {quota['metadata']['name']}, {figures}", gpus)
    return None
