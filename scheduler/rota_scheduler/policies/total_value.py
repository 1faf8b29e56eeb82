"""The fractions of time with the largest total value, for the policies that maximise a sum."""

import numpy as np
from scipy import sparse

from rota_scheduler.arrays import Floats
from rota_scheduler.policies.linear import maximise
from rota_scheduler.policies.time_shares import Allocation, Space

LEAST_PRICE = 0.01
"""Of a pool with GPUs to spare, beside the dearest."""


def best_total(space: Space, values: Floats, floors: Floats) -> Allocation:
    """Maximise the sum of value x time, with each job's speed at least its floor. The floors must be within reach."""
    points = np.flatnonzero((space.row >= 0) & ((values[space.row] > 0) | (floors[space.job] > 0)))
    pools, count = len(space.capacity), len(floors)
    if not len(points):
        return Allocation(space.fixed.astype(np.float64), np.ones(pools))
    job, column = space.job[points], np.arange(len(points))
    bound = np.flatnonzero(floors[job] > 0)
    due, slot = np.unique(job[bound], return_inverse=True)
    entries = np.concatenate([space.gpus[points], np.ones(len(points)), (space.rate[points] / space.best[job])[bound]])
    rows = np.concatenate([space.pool[points], pools + job, pools + count + slot])
    matrix = sparse.csr_matrix(
        (entries, (rows, np.concatenate([column, column, bound]))), shape=(pools + count + len(due), len(points))
    )
    lower = np.append(np.full(pools + count, -np.inf), floors[due] / space.best[due] * (1 - 1e-6))
    upper = np.concatenate([space.capacity, np.ones(count), np.full(len(due), np.inf)])
    objective = values[space.row[points]]
    time, duals = maximise(objective / (np.abs(objective).max() or 1.0), matrix, lower, upper)
    prices = np.maximum(duals[:pools], 0.0)
    return Allocation(space.time(points, time), np.maximum(prices / (prices.max() or 1.0), LEAST_PRICE))
