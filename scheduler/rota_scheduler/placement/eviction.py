"""Making room for a job that does not fit between the jobs that would otherwise stay."""

import numpy as np

from rota_scheduler.arrays import Bools, Floats
from rota_scheduler.placement.layout import Layout


def displace(layout: Layout, row: int, movable: Bools, loss: Floats) -> tuple[Layout, list[int]] | None:
    """A layout with the candidate in it, and the jobs that had to leave; None if it fits on no account.

    It goes to the nodes whose `movable` jobs lose least, and as many of those as still fit are put back.
    """
    standing = layout.menu.standing
    movable = movable & layout.staying
    tenants = movable[standing.job]
    cost = np.bincount(standing.node[tenants], loss[standing.job[tenants]], len(layout.room.free))
    cleared = layout.copy()
    cleared.keep(movable, -1)
    spots = cleared.find(row, 1000 * cost / max(cost.max(initial=0), 1e-12))
    if spots is None:
        return None
    in_the_way = np.zeros_like(movable)
    in_the_way[standing.job[tenants & np.isin(standing.node, [node for node, _ in spots])]] = True
    cleared.keep(movable & ~in_the_way)
    cleared.put(row, spots)
    by_merit = sorted(np.flatnonzero(in_the_way).tolist(), key=lambda job: -loss[job])
    return cleared, [job for job in by_merit if not cleared.place(layout.menu.current_row[job])]
