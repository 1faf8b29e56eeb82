"""Runs a snapshot forward in time, feeding each plan back as the operator does."""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from msgspec.structs import replace

from rota_scheduler.planner import plan
from tests.planner.scenarios import check, fed_back, work


@dataclass
class History:
    seconds: dict = field(default_factory=lambda: defaultdict(Counter))
    """By job, then GPU type."""
    steps: Counter = field(default_factory=Counter)
    ends: dict = field(default_factory=dict)
    starts: Counter = field(default_factory=Counter)
    stops: list = field(default_factory=list)
    """The times at which a job lost its assignment."""
    plans: list = field(default_factory=list)


def replay(given, seconds, extra_plans=0.0, seed=0):
    """Plans when asked to and when a job ends; with probability `extra_plans` also earlier, and then twice."""
    chance, history, now, stalls = random.Random(seed), History(), 0.0, {}
    while given.jobs and now < seconds:
        result = plan(given)
        check(given, result)
        history.plans.append(result)
        for job in given.jobs:
            assignment = result.assignments.get(job.name)
            if not (assignment and job.current and assignment.same_work(job.current)):
                history.stops += [now] * bool(job.current)
                history.starts[job.name] += bool(assignment)
                stalls[job.name] = given.settings.restart_seconds
        given = fed_back(given, result, deficit_seconds=0.0)
        ends = [
            stalls.get(job.name, 0) + job.steps_remaining / job.current.steps_per_second
            for job in given.jobs
            if job.current and job.steps_remaining
        ]
        step = min([result.replan_seconds or seconds, seconds - now, *ends])
        if chance.random() < extra_plans:
            assert work(plan(given)) == work(result)
            step *= chance.random()
        now += step
        jobs = [_later(job, step, stalls, history) for job in given.jobs]
        history.ends |= {job.name: now for job in jobs if _done(job)}
        given = replace(given, jobs=tuple(job for job in jobs if not _done(job)))
    return history


def _done(job):
    return job.steps_remaining is not None and job.steps_remaining < 1e-6


def _later(job, seconds, stalls, history):
    job = replace(
        job,
        age_seconds=job.age_seconds + seconds,
        deficit_seconds=seconds,
        deadline_seconds=job.deadline_seconds and job.deadline_seconds - seconds,
    )
    if not job.current:
        return replace(job, waiting_seconds=job.waiting_seconds + seconds)
    stall = min(stalls.get(job.name, 0), seconds)
    stalls[job.name] = stalls.get(job.name, 0) - stall
    steps = (seconds - stall) * (job.current.steps_per_second or 0)
    history.seconds[job.name][job.current.gpu_type] += seconds
    history.steps[job.name] += steps
    return replace(
        job,
        running_seconds=job.running_seconds + seconds,
        gpu_seconds=job.gpu_seconds + seconds * job.current.gpus,
        steps_done=job.steps_done + steps,
        steps_remaining=job.steps_remaining and max(job.steps_remaining - steps, 0),
    )
