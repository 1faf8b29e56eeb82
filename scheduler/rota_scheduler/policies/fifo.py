"""First in, first out, with backfill: the oldest job chooses first, and no running job is stopped for another."""

import numpy as np

from rota_scheduler.policies.in_order import serve
from rota_scheduler.policies.interface import Problem, Valuation


def value(problem: Problem) -> Valuation:
    count = len(problem.jobs)
    return serve(problem, turn=np.zeros(count), claim=np.full(count, -1.0))
