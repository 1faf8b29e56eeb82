"""The figures of a finished simulation, and the segments by which anyone can check them."""

import csv
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TextIO

import numpy as np
from msgspec import Struct

from rota_scheduler.arrays import Floats
from rota_scheduler.simulator.engine import History

HOUR = 3600.0
_SHOWN = {
    "Mean JCT (h)": ("mean_jct_hours", ".2f"),
    "p99 JCT (h)": ("p99_jct_hours", ".2f"),
    "Makespan (h)": ("makespan_hours", ".2f"),
    "GPU use": ("utilisation", ".0%"),
    "Restarts a job": ("restarts_per_job", ".1f"),
    "Worst fairness": ("worst_fairness_ratio", ".2f"),
}


class Summary(Struct, frozen=True, rename="camel"):
    """Completion times and fairness are those of the jobs that finished."""

    jobs: int
    unfinished_jobs: int
    mean_jct_hours: float
    median_jct_hours: float
    p99_jct_hours: float
    makespan_hours: float
    gpu_hours: float
    utilisation: float
    restarts_per_job: float
    most_restarts: int
    worst_fairness_ratio: float


@dataclass(frozen=True, slots=True)
class Completions:
    """One entry for each job that finished."""

    jct_seconds: Floats
    fairness_ratios: Floats


def completions(history: History) -> Completions:
    """A job's finish-time-fairness ratio is its JCT over what it would take with an equal share of the cluster.

    With n jobs present on average over its life, N_j GPUs of type j and N in all, a job of s GPUs and speeds T_j
    would run at sum_j T_j N_j / max(n s, N), after one start.
    """
    scenario = history.scenario
    jobs = [job for job in scenario.jobs if job.row in history.finished_at]
    arrived = np.array([job.arrival_seconds for job in jobs])
    ended = np.array([history.finished_at[job.row] for job in jobs])
    jct = np.maximum(ended - arrived, 1e-9)
    present = _mean_between(
        *_count_over_time(np.array([j.arrival_seconds for j in scenario.jobs]), ended), arrived, jct
    )
    times, capacities = zip(*scenario.cluster.capacities(), strict=True)
    gpus = {
        gpu_type: _mean_between(np.array(times), np.array([each[gpu_type] for each in capacities]), arrived, jct)
        for gpu_type in history.truth.node_gpus
    }
    speeds = [{key.gpu_type: speed for key, speed in history.truth.requested_speeds(job).items()} for job in jobs]
    whole = sum(np.array([speed.get(gpu_type, 0.0) for speed in speeds]) * gpus[gpu_type] for gpu_type in gpus)
    fair_speed = whole / np.maximum(present * np.array([job.spec.gpus.min for job in jobs]), sum(gpus.values()))
    fair_seconds = scenario.settings.restart_seconds + np.array([job.steps for job in jobs]) / fair_speed
    return Completions(jct, jct / fair_seconds)


def summarise(history: History) -> Summary:
    done, segments = completions(history), history.segments
    jct = done.jct_seconds / HOUR if len(done.jct_seconds) else np.zeros(1)
    first = min(job.arrival_seconds for job in history.scenario.jobs)
    span = max(max((segment.end for segment in segments), default=first) - first, 1e-9)
    times, capacities = zip(*history.scenario.cluster.capacities(), strict=True)
    gpus = _mean_between(np.array(times), np.array([each.total() for each in capacities]), np.array([first]), span)
    held = sum(segment.assignment.gpus * (segment.end - segment.start) for segment in segments)
    restarts = np.maximum(np.bincount([segment.row for segment in segments], minlength=1) - 1, 0)
    return Summary(
        jobs=len(history.scenario.jobs),
        unfinished_jobs=len(history.scenario.jobs) - len(history.finished_at),
        mean_jct_hours=float(jct.mean()),
        median_jct_hours=float(np.median(jct)),
        p99_jct_hours=float(np.percentile(jct, 99)),
        makespan_hours=span / HOUR,
        gpu_hours=held / HOUR,
        utilisation=held / span / max(float(gpus[0]), 1e-9),
        restarts_per_job=float(restarts.sum() / len(history.scenario.jobs)),
        most_restarts=int(restarts.max()),
        worst_fairness_ratio=float(done.fairness_ratios.max(initial=0)),
    )


def table(summaries: Mapping[str, Summary]) -> list[list[str]]:
    """The headings, then a row for each scheduler."""
    rows = [
        [name, *(format(getattr(each, key), form) for key, form in _SHOWN.values())] for name, each in summaries.items()
    ]
    return [["Policy", *_SHOWN], *rows]


def gpus_in_use(history: History) -> tuple[Floats, Floats]:
    """Seconds, and the GPUs held from each on."""
    starts, ends, gpus = np.array([(s.start, s.end, s.assignment.gpus) for s in history.segments]).reshape(-1, 3).T
    return _count_over_time(starts, ends, np.concatenate([gpus, -gpus]))


def write_segments(history: History, file: TextIO) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(["job", "start", "end", "gpuType", "gpus", "steps"])
    for segment in history.segments:
        held = segment.assignment
        writer.writerow([segment.row, segment.start, segment.end, held.gpu_type, held.gpus, segment.steps])


def _count_over_time(starts: Floats, ends: Floats, changes: Floats | None = None) -> tuple[Floats, Floats]:
    times, index = np.unique(np.concatenate([starts, ends]), return_inverse=True)
    weights = np.repeat([1.0, -1.0], [len(starts), len(ends)]) if changes is None else changes
    return times, np.cumsum(np.bincount(index, weights), dtype=float)


def _mean_between(times: Floats, levels: Floats, start: Floats, length: Floats | float) -> Floats:
    """The means over stretches of a step function, which is `levels[i]` from `times[i]` on."""
    area = np.concatenate([[0], np.cumsum(levels[:-1] * np.diff(times))])
    ends = np.stack([start, start + length])
    step = np.searchsorted(times, ends, side="right") - 1
    before, after = area[step] + levels[step] * (ends - times[step])
    return np.asarray((after - before) / length)
