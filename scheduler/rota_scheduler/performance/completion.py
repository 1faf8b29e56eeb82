"""Matrix completion: a job's speed on a GPU type it has no figure for, from how other jobs' speeds go together."""

import numpy as np

from rota_scheduler.arrays import Floats

PRIOR_JOBS = 1.0
"""The prior counts as this many jobs."""
PRIOR_VARIANCE = 0.1
LEVEL_VARIANCE = 100.0
ROUNDS = 8


def complete(log_speeds: Floats, prior: Floats) -> Floats:
    """Fill the NaNs of a jobs x types matrix.

    A row is the job's own level plus a draw from one normal distribution over the types, whose mean and covariance
    are learned by expectation-maximisation from the rows with two figures or more. An empty row gets the mean.
    """
    known = ~np.isnan(log_speeds)
    speeds = np.nan_to_num(log_speeds)
    teachers = known.sum(axis=1) >= 2
    identity = np.eye(len(prior))
    prior = prior - prior.mean()
    mean, covariance = prior, PRIOR_VARIANCE * identity
    packed = np.packbits(known, axis=1)
    _, first, pattern = np.unique(packed.view(f"V{packed.shape[1]}").ravel(), return_index=True, return_inverse=True)
    masks = known[first][:, :, None] * 1.0
    taught = np.bincount(pattern[teachers], minlength=len(first))

    def expect() -> tuple[Floats, Floats]:
        full = covariance + LEVEL_VARIANCE
        seen = masks * full
        gain = np.linalg.solve(seen * masks.swapaxes(1, 2) + identity * (1 - masks), seen)
        filled = mean + np.einsum("jt,jtu->ju", (speeds - mean) * known, gain[pattern])
        return filled, np.tensordot(taught, full - full @ gain, 1)

    centre = identity - 1 / len(prior)
    for _ in range(ROUNDS if teachers.any() else 0):
        filled, doubt = expect()
        rows = filled[teachers] @ centre
        mean = (rows.sum(axis=0) + PRIOR_JOBS * prior) / (len(rows) + PRIOR_JOBS)
        scatter = (rows - mean).T @ (rows - mean) + centre @ doubt @ centre
        covariance = (scatter + PRIOR_JOBS * PRIOR_VARIANCE * identity) / (len(rows) + PRIOR_JOBS)
    return np.where(known, log_speeds, expect()[0])
