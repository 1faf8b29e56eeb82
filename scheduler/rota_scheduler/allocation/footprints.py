"""What each candidate takes, as the solver's rows: pools, parts of pools, and CPU or memory where they are short."""

import numpy as np

from rota_scheduler.arrays import Bools, Floats, Ints, distinct_rows, ints
from rota_scheduler.placement.layout import Layout
from rota_scheduler.placement.room import Room

MAX_NODE_SETS = 16
"""Constraints beyond the commonest are left to placement alone."""
ANYWHERE = -1


class Footprints:
    """Candidates that take the same are of one `kind`. `gpus` and `other` are by kind."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        menu = layout.menu
        rows = menu.rows
        self._scarce = self._scarce_resources()
        reach = self._reach()
        need = menu.need if self._scarce else np.zeros_like(rows.job)
        unstoppable = layout.unstoppable[rows.job]
        first, self.kind = distinct_rows(rows.pool, rows.gpus, rows.variant * (rows.pool < 0), reach, need, unstoppable)
        self.gpus: Floats = menu.gpus_by_pool(first) * 1.0
        self.unstoppable: Bools = unstoppable[first]
        self._node_sets: list[Ints] = []
        columns = [*self._node_set_rows(reach, first), *self._resource_rows(first)]
        self.other: Floats = np.array(columns).reshape(len(columns), len(first)).T

    def other_capacity(self, room: Room) -> Floats:
        fleet = room.fleet
        free = np.maximum(room.free, 0)
        spare = [
            np.maximum(room.spare[resource, fleet.spans[pool]], 0).sum() / unit for resource, pool, unit in self._scarce
        ]
        return np.array([*(free[nodes].sum() for nodes in self._node_sets), *spare], dtype=float)

    def _reach(self) -> Ints:
        """Each row's set of usable nodes, as 2 * site + unstoppable. A job that stands outside its set is in none."""
        layout, menu = self._layout, self._layout.menu
        standing = menu.standing
        site = ints(need.site.index for need in menu.needs.all)[menu.needs.of_job]
        if not layout.closed[1].any() and all(each.eligible.all() for each in menu.needs.sites):
            return np.full(len(menu.rows), ANYWHERE)
        eligible = np.array([each.eligible for each in menu.needs.sites], dtype=bool).reshape(-1, len(standing.closed))
        closed = np.array(layout.closed)[layout.unstoppable[standing.job] * 1, standing.node]
        astray = np.bincount(standing.job, closed | ~eligible[site[standing.job], standing.node], len(site)) > 0
        reach = (2 * site + layout.unstoppable)[menu.rows.job]
        return np.where(menu.rows.current & astray[menu.rows.job], ANYWHERE, reach)

    def _node_set_rows(self, reach: Ints, first: Ints) -> list[Floats]:
        """The jobs that are confined to a set of nodes can't together take more GPUs than it has."""
        counts = np.bincount(reach[reach != ANYWHERE])
        common = np.argsort(-counts, kind="stable")[: min(MAX_NODE_SETS, np.count_nonzero(counts))]
        usable = np.array([self._layout.usable(each // 2, each % 2 == 1) for each in common.tolist()])
        columns = []
        for pool, span in enumerate(self._layout.menu.fleet.spans if len(common) else ()):
            for nodes in np.unique(usable[:, span], axis=0):
                if not nodes.all():
                    confined = common[~(usable[:, span] & ~nodes).any(axis=1)]
                    columns.append(self.gpus[:, pool] * np.isin(reach[first], confined))
                    self._node_sets.append(span.start + np.flatnonzero(nodes))
        return columns

    def _scarce_resources(self) -> list[tuple[int, int, float]]:
        """Resource, pool and amount for each GPU, where the jobs could run out of it before they run out of GPUs."""
        menu = self._layout.menu
        per_worker, per_gpu = menu.needs.tables()
        pool_gpus = menu.fleet.by_pool(menu.standing.capacity)
        scarce = []
        for resource, capacity in enumerate(menu.needs.capacity):
            for pool, span in enumerate(menu.fleet.spans):
                most = (per_gpu[:, resource] + per_worker[:, resource]).max()
                unit = capacity[span].sum() / max(pool_gpus[pool], 1)
                if 0 < unit < most:
                    scarce.append((resource, pool, float(unit)))
        return scarce

    def _resource_rows(self, first: Ints) -> list[Floats]:
        menu = self._layout.menu
        per_worker, per_gpu = (table[menu.need[first]] for table in menu.needs.tables())
        worker_gpus = ints(need.worker_gpus or 0 for need in menu.needs.all)[menu.need[first]]
        columns: list[Floats] = []
        for resource, pool, unit in self._scarce:
            gpus = self.gpus[:, pool]
            workers = np.ceil(gpus / np.where(worker_gpus > 0, worker_gpus, menu.fleet.node_gpus[pool]))
            amount = (per_gpu[:, resource] * gpus + per_worker[:, resource] * workers) / unit
            columns.append(np.floor(amount * 64) / 64)  # few distinct coefficients keep CP-SAT's scaling exact
        return columns
