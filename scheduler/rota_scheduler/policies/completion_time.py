"""The default policy: the least mean time from submission to completion."""

import numpy as np

from rota_scheduler.arrays import Floats, floats, max_by
from rota_scheduler.policies.interface import Problem, Valuation

QUEUEING_WEIGHT = 3.0
UNFAIRNESS_EXPONENT = 4
GRID = 64


def value(problem: Problem) -> Valuation:
    """With T_c the time to finish on candidate c, T* its least, S the job's GPU-seconds and M the GPUs:

    value = weight * unfairness^4 * incumbency_c * (T* + 3 larger_jobs S / M) / T_c
    """
    rows, jobs, restart, work = problem.candidates, problem.jobs, problem.restart, problem.work
    gpus = max(float(problem.capacity.sum()), 1.0)
    from_scratch = 1 + restart[rows.job] + work[rows.job] / rows.rate
    fastest = -max_by(rows.job, -from_scratch, len(jobs))
    service = -max_by(rows.job, -np.maximum(rows.gpus, 1) * from_scratch, len(jobs))

    had = floats([job.gpu_seconds for job in jobs])
    age = floats([job.age_seconds for job in jobs])
    on_fair_share = np.maximum(fastest * (1 + had / service), (had + service) * len(jobs) / gpus)
    unfairness = np.clip((age + fastest) / on_fair_share, 1, 4)

    urgency = floats([job.weight for job in jobs]) * unfairness**UNFAIRNESS_EXPONENT
    stake = urgency * (fastest + QUEUEING_WEIGHT * _larger_jobs(service) * service / gpus)
    incumbency = np.where(rows.current, 1.05 + restart[rows.job] / 600, 1)
    return Valuation(stake[rows.job] * incumbency / (1 + rows.stall + work[rows.job] / rows.rate))


def _larger_jobs(service: Floats) -> Floats:
    """A soft count, as hard ranks thrash: the sum over other jobs k of S_k / (S_k + S), interpolated on a grid."""
    grid = service if len(service) <= GRID else np.geomspace(service.min(), service.max() * 1.001, GRID)
    counts = (service / (service + grid[:, None])).sum(axis=1) - 0.5
    return counts if grid is service else np.interp(np.log(service), np.log(grid), counts)
