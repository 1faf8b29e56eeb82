"""Reads a batch Job, and a JobSet, which is made of them."""

import re

from rota_cli.importing.fields import Fields, Json, Unconvertible
from rota_cli.importing.gang import ADDRESS, RANK, Gang, Role, limits, pod_template

COMPLETION_INDEX = "batch.kubernetes.io/job-completion-index"
_JOBSET = "jobset.sigs.k8s.io/"


def read_job(name: str, spec: Fields) -> Gang:
    indexed = spec.get("completionMode", str) == "Indexed"
    labels: dict[str, str | None] = {COMPLETION_INDEX: RANK, "job-name": name, "batch.kubernetes.io/job-name": name}
    role = Role(name, _pods(spec), pod_template(spec), labels)
    gang = Gang([role], f"{name}-0", rf"{re.escape(name)}-\d+", limits(spec))
    if role.count > 1 and not indexed:
        gang.notes.append(f"the Job's {role.count} pods were independent; they now start, fail and retry together")
    return gang if not indexed else _with_index(gang)


def read_jobset(name: str, spec: Fields) -> Gang:
    jobs = spec.parts("replicatedJobs")
    for job in jobs:
        if any(each.get("status") == "Complete" for each in job.get("dependsOn", list[Json]) or ()):
            raise Unconvertible(
                f"{job.path}.dependsOn: a TrainingJob has no steps. Run the earlier one as a Job or an init container"
            )
    return gang_of_jobs(name, spec, jobs)


def gang_of_jobs(name: str, spec: Fields, jobs: list[Fields]) -> Gang:
    """From some of a JobSet's replicated jobs."""
    if not jobs:
        raise Unconvertible(f"{spec.path}.replicatedJobs is missing")
    spec.skip("network")
    leader = spec.part("coordinator").get("replicatedJob", str)
    jobs = sorted(jobs, key=lambda job: job.need("name", str) != leader)
    own_limits = limits(jobs[0].part("template", "spec"))
    roles = [_role(name, job, alone=len(jobs) == 1) for job in jobs]
    names = "|".join(re.escape(role.name) for role in roles)
    gang = Gang(
        roles, f"{name}-{roles[0].name}-0-0", rf"{re.escape(name)}-({names})-\d+-\d+", own_limits | limits(spec)
    )
    if restarts := spec.part("failurePolicy").get("maxRestarts", int):
        gang.spec["backoffLimit"] = restarts
    return _with_index(gang)


def _role(jobset: str, job: Fields, alone: bool) -> Role:
    name, replicas, spec = job.need("name", str), job.count("replicas", 1), job.part("template", "spec")
    job.part("template").skip("metadata")
    spec.skip("completionMode", "backoffLimit")
    pods = _pods(spec)
    job_index = "0" if replicas == 1 else RANK if alone and pods == 1 else None
    labels = {
        COMPLETION_INDEX: RANK if alone and replicas == 1 else "0" if alone and pods == 1 else None,
        f"{_JOBSET}job-index": job_index,
        f"{_JOBSET}job-global-index": job_index if alone else None,
        f"{_JOBSET}jobset-name": jobset,
        f"{_JOBSET}replicatedjob-name": name,
        f"{_JOBSET}replicatedjob-replicas": str(replicas),
        f"{_JOBSET}global-replicas": str(replicas) if alone else None,
        f"{_JOBSET}coordinator": ADDRESS,
        f"{_JOBSET}restart-attempt": "$(ROTA_ATTEMPT)",
    }
    return Role(name, replicas * pods, pod_template(spec), labels)


def _pods(spec: Fields) -> int:
    spec.skip("selector", "manualSelector", "podReplacementPolicy")
    parallelism = spec.count("parallelism", 1)
    if (completions := spec.count("completions", parallelism)) > parallelism:
        raise Unconvertible(
            f"{spec.path}: {completions} completions, {parallelism} at a time, are a work queue, but a TrainingJob's "
            "workers all run at once. Make the two equal"
        )
    return completions


def _with_index(gang: Gang) -> Gang:
    if index := gang.roles[0].labels[COMPLETION_INDEX]:
        gang.env["JOB_COMPLETION_INDEX"] = index
    else:
        gang.notes.append("JOB_COMPLETION_INDEX is not set, since the pods were in several Jobs; see ROTA_NODE_RANK")
    return gang
