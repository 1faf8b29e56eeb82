"""Makespan: end the last job as early as possible, then the last of the rest, and so on. The level is 1 / makespan."""

import numpy as np

from rota_scheduler.policies.interface import Problem, Valuation
from rota_scheduler.policies.rounds import realise
from rota_scheduler.policies.shared_time import with_shared_time
from rota_scheduler.policies.time_shares import Allocation, Space
from rota_scheduler.policies.water_filling import fill, in_proportion


def allocate(problem: Problem) -> Allocation:
    space = Space(problem)
    work = np.maximum(problem.work, np.maximum(space.best, 1e-9))
    return with_shared_time(problem, space, fill(space, in_proportion(work)))


def value(problem: Problem) -> Valuation:
    return realise(problem, allocate(problem))
