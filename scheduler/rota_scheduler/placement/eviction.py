"""Making room for a job that does not fit between the others."""

import numpy as np

from rota_scheduler.arrays import Bools, Floats
from rota_scheduler.placement.layout import Layout

MAX_LIFTED = 64
"""Jobs that have just been placed are lifted one by one, so only while they are few."""


def displace(layout: Layout, row: int, movable: Bools, loss: Floats) -> tuple[Layout, list[int]] | None:
    """A layout with the candidate in it, and the jobs that had to leave; None if it fits on no account.

    It goes to the nodes whose `movable` jobs lose least, and as many of those as still fit are put back.
    """
    standing = layout.menu.standing
    staying = movable & layout.staying
    tenants = staying[standing.job]
    cost = np.bincount(standing.node[tenants], loss[standing.job[tenants]], len(layout.room.free)) * 1.0
    cleared = layout.copy()
    cleared.keep(staying, -1)
    lifted = [job for job in layout.spots if movable[job]] if len(layout.spots) <= MAX_LIFTED else []
    for job in lifted:
        cleared.remove(job)
        cost[[node for node, _ in layout.spots[job]]] += loss[job] / 4
    spots = cleared.find(row, 1000 * cost / max(cost.max(initial=0), 1e-12))
    if spots is None:
        return None
    in_the_way = np.zeros_like(staying)
    in_the_way[standing.job[tenants & np.isin(standing.node, [node for node, _ in spots])]] = True
    cleared.keep(staying & ~in_the_way)
    cleared.put(row, spots)
    by_merit = [*sorted(np.flatnonzero(in_the_way).tolist(), key=lambda job: -loss[job]), *lifted]
    return cleared, [job for job in by_merit if not cleared.put_if_free(layout.row[job], layout.spots_of(job))]
