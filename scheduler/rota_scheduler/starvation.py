"""The starvation guard: under every policy, a job that has waited too long starts, or has room held until it can."""

import numpy as np

from rota_scheduler.arrays import Ints, floats
from rota_scheduler.placement.eviction import displace
from rota_scheduler.placement.layout import Layout
from rota_scheduler.queues.tree import Tree
from rota_scheduler.standing import Spot
from rota_scheduler.valuation import Appraisal

GUARDED_SHARE = 0.5
"""A queue's starving jobs go oldest first: one at a time, or more while they hold under this part of its GPUs."""
MAX_MISSES = 32
"""How many jobs for which there is no room at all are tried in one plan."""


class Guard:
    """Adds the jobs that it starts to `layout`, and closes the nodes that it holds."""

    def __init__(self, layout: Layout, tree: Tree, appraisal: Appraisal) -> None:
        self.layout, self._tree, self._appraisal = layout, tree, appraisal
        self._menu = menu = layout.menu
        self.started: list[int] = []
        self.displaced: list[int] = []
        self.barred = np.zeros(len(menu.jobs), dtype=bool)
        """Jobs that may not start, as they would keep quota that a starving job of their queue waits for."""
        self.holds: dict[int, tuple[int, list[Spot]]] = {}
        """A row and its spots, by job."""
        waited = floats([job.waiting_seconds for job in menu.jobs])
        starving = np.flatnonzero(
            ~menu.standing.assigned & (appraisal.leaf >= 0) & (waited >= menu.settings.starvation_seconds)
        )
        if len(starving):
            self._guarded = appraisal.by_leaf(np.where(menu.standing.rescued, layout.row, -1))
            self._serve(starving[np.argsort(-waited[starving], kind="stable")])

    def _serve(self, starving: Ints) -> None:
        menu, appraisal = self._menu, self._appraisal
        self._movable = (self.layout.row < 0) & (menu.current_row >= 0)
        self.layout.keep(self._movable)
        allowance = GUARDED_SHARE * self._tree.fractions[:, None] * appraisal.capacity
        full = np.zeros(allowance.shape, dtype=bool)
        misses = 0
        for job in starving.tolist():
            leaf, rows = appraisal.leaf[job], self._thriftiest_rows(job)
            for row in rows:
                for pool, gpus in menu.parts(row):
                    full[leaf, pool] |= 0 < self._guarded[leaf, pool] > allowance[leaf, pool] - gpus
            rows = [row for row in rows if not any(full[leaf, pool] for pool, _ in menu.parts(row))]
            rows = [row for row in rows if self._fits_quota(leaf, row, now=False)]
            admitted = [row for row in rows if self._fits_quota(leaf, row, now=True)]
            if rows and not admitted:
                self.barred |= (appraisal.leaf == leaf) & self.layout.unstoppable
                full[leaf] = True
            elif rows and not any(self._start(job, row) for row in admitted) and not self._hold(job, admitted):
                misses += 1
            if misses == MAX_MISSES or (full.size and full.all()):
                break
        self.layout.keep(self._movable & self.layout.staying, -1)

    def _thriftiest_rows(self, job: int) -> list[int]:
        """For each pool the smallest size, the faster first."""
        table, rows = self._menu.rows, self._menu.rows_of(job)
        smallest: dict[int, int] = {}
        for row in rows.tolist():
            smallest.setdefault(table.pool[row], table.gpus[row])
        return sorted(
            (row for row in rows.tolist() if table.gpus[row] == smallest[table.pool[row]]),
            key=lambda row: -table.rate[row],
        )

    def _fits_quota(self, leaf: int, row: int, now: bool) -> bool:
        """Either `now`, beside the jobs that can't make way, or once those have ended."""
        tree, appraisal, layout = self._tree, self._appraisal, self.layout
        if not tree.root.children:
            return True
        gpus = self._menu.gpus_by_pool(np.array([row]))[0]
        firm = appraisal.by_leaf(np.where(now & (layout.unstoppable | ~self._movable), layout.row, -1))
        unstoppable = appraisal.by_leaf(np.where(now & layout.unstoppable, layout.row, -1))
        limit = tree.limit_in_the_way(leaf, gpus, firm)
        return limit is None and not tree.borrows_for_good(leaf, gpus, unstoppable, appraisal.capacity)

    def _start(self, job: int, row: int) -> bool:
        menu, leaf = self._menu, self._appraisal.leaf[job]
        self.layout.unstoppable[job] = True
        found = displace(self.layout, row, self._movable & ~menu.standing.guaranteed, menu.standing.kept_gpus * 1.0)
        if found is None:
            self.layout.unstoppable[job] = not menu.standing.resumable[job] or menu.standing.guaranteed[job]
            return False
        self.layout, evicted = found
        self.started.append(job)
        self.displaced += evicted
        self._guarded[leaf] += menu.gpus_by_pool(np.array([row]))[0]
        return True

    def _hold(self, job: int, rows: list[int]) -> bool:
        """Hold the nodes with the fewest GPUs that can't be taken back; the same as before, while they serve."""
        menu, layout = self._menu, self.layout
        before = menu.jobs[job].hold
        if before and menu.jobs[job].hold_seconds >= menu.settings.hold_seconds:
            return False
        firm = layout.copy()
        firm.keep(self._movable & ~menu.standing.guaranteed & layout.staying, -1)
        cost = (menu.standing.capacity - firm.room.free) * 1.0
        earlier = [menu.fleet.index.get(worker.node, -1) for worker in before.workers] if before else []
        cost[[node for node in earlier if node >= 0]] = -1e4
        empty = Layout(menu)
        empty.close(layout.closed[1], layout.closed[1])
        found = [(row, spots) for row in rows if (spots := empty.find(row, cost))]
        if not found:
            return False
        row, spots = self.holds[job] = min(found, key=lambda each: cost[[node for node, _ in each[1]]].sum())
        self._guarded[self._appraisal.leaf[job]] += menu.gpus_by_pool(np.array([row]))[0]
        held = np.zeros_like(layout.closed[0])
        held[[node for node, _ in spots]] = True
        # Resumable jobs may use the room while it waits for lasting blockers: they are stopped when those have gone.
        lasting = (layout.unstoppable | menu.standing.rescued) & layout.staying
        blocked = held[menu.standing.node[lasting[menu.standing.job]]].any()
        layout.close(layout.closed[0] | held & ~blocked, layout.closed[1] | held)
        return True
