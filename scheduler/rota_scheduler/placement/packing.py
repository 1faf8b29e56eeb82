"""One round of placement: jobs that stay, then the others from the hardest to fit, then Opportunistic ones."""

import numpy as np

from rota_scheduler.arrays import Bools, Ints, distinct_rows, ints
from rota_scheduler.placement.eviction import displace
from rota_scheduler.placement.layout import Layout
from rota_scheduler.standing import Spot
from rota_scheduler.valuation import Appraisal

MAX_DISPLACEMENTS = 24


class Packing:
    """`base` holds the jobs that can't be moved. `chosen` has a row, or -1, for each of the others."""

    def __init__(self, base: Layout, chosen: Ints, allowed: Bools, appraisal: Appraisal) -> None:
        self._menu, self._allowed, self._appraisal = base.menu, allowed, appraisal
        self._values = appraisal.values
        self._movable = base.row < 0
        self._chosen = chosen
        self._displacements = 0
        self.layout = base.copy()
        self.failed: list[int] = []
        """The rows that found no room."""
        self.intruders: list[int] = []
        """The jobs for which others, the `displaced`, had to leave their current nodes."""
        self.displaced: list[int] = []
        self.rearranged = False

        menu, fillers = self._menu, self._menu.standing.opportunistic
        stays = (chosen >= 0) & (chosen == menu.current_row)
        self.layout.keep(stays & ~fillers)
        self._claims = self._surviving_workers() & ~(stays & ~fillers)[menu.standing.job]
        np.add.at(self.layout.room.claimed, menu.standing.node[self._claims], menu.standing.gpus[self._claims])
        self._place_all(chosen[(chosen >= 0) & ~stays & ~fillers])
        if fillers.any():
            self._release(np.flatnonzero((stays & fillers)[menu.standing.job]))
            pushed_off = [row for row in chosen[stays & fillers].tolist() if not self.layout.place(row)]
            self.rearranged |= bool(pushed_off)
            self.failed += [row for row in pushed_off if not self._resettle(self.layout, row)]
            self._place_all(chosen[(chosen >= 0) & ~stays & fillers])

    def _surviving_workers(self) -> Bools:
        """Of the jobs that resize around their nodes, the first workers that the chosen size has room for."""
        menu, standing = self._menu, self._menu.standing
        row = self._chosen[standing.job]
        pool, gpus = (np.append(column, -1)[row] for column in (menu.rows.pool, menu.rows.gpus))
        total = np.cumsum(standing.gpus)
        so_far = total - (total - standing.gpus)[standing.first_worker[standing.job]]
        survives = (pool == menu.fleet.pool[standing.node]) & (so_far <= gpus)
        for job in menu.mixer.willing:
            if menu.anchored[job] and self._chosen[job] >= 0:
                workers = slice(*standing.first_worker[job : job + 2])
                survives[workers] = menu.surviving(job, menu.parts(self._chosen[job]))
        return menu.anchored[standing.job] & survives

    def _release(self, workers: Ints) -> None:
        standing = self._menu.standing
        workers = workers[self._claims[workers]]
        np.subtract.at(self.layout.room.claimed, standing.node[workers], standing.gpus[workers])

    def _hardest_first(self, rows: Ints) -> Ints:
        """Jobs that resize in place, shrinking ones first; then by fewest usable nodes, widest workers and size."""
        menu, table = self._menu, self._menu.rows
        job, need, gpus, max_nodes = table.job[rows], menu.need[rows], table.gpus[rows], table.max_nodes[rows]
        usable_nodes = ints(site.eligible.sum() for site in menu.needs.sites)
        site = ints(each.site.index for each in menu.needs.all)[need]
        worker_gpus = ints(each.worker_gpus or 0 for each in menu.needs.all)[need]
        width = np.maximum(worker_gpus, gpus // max_nodes * (max_nodes < gpus))
        growth = np.where(menu.anchored[job], np.sign(gpus - menu.standing.kept_gpus[job]), 2)
        return rows[np.lexsort((-self._values[rows], -gpus, -width, usable_nodes[site], growth))]

    def _place_all(self, rows: Ints) -> None:
        menu, table, rows = self._menu, self._menu.rows, self._hardest_first(rows)
        job = table.job[rows]
        traits = (menu.need[rows], table.pool[rows], table.gpus[rows])
        kinds = distinct_rows(*traits, menu.standing.assigned[job], self.layout.unstoppable[job])[1]
        last_spots: dict[int, list[Spot]] = {}
        for row, at, kind in zip(rows.tolist(), job.tolist(), kinds.tolist(), strict=True):
            if menu.anchored[at]:
                self._release(np.arange(*menu.standing.first_worker[at : at + 2]))
            elif kind in last_spots and self._fits_again(row, last_spots[kind]):
                continue
            if not self.layout.place(row) and not self._make_room(row):
                self.failed.append(row)
            elif len(self.layout.spots[at]) == 1 and not menu.anchored[at]:
                last_spots[kind] = self.layout.spots[at]

    def _fits_again(self, row: int, spots: list[Spot]) -> bool:
        """The node that suited the last such job best suits this one even better, while it has idle room."""
        room, ((node, gpus),) = self.layout.room, spots
        idle = room.free[node] - max(room.vacating[node], room.claimed[node])
        fits = idle >= gpus and room.fits(self._menu.needs.all[self._menu.need[row]], node, gpus)
        if fits:
            self.layout.put(row, spots)
        return bool(fits)

    def _make_room(self, row: int) -> bool:
        """Move other jobs, if that loses less than the candidate gains over its job's next best."""
        menu, values, before = self._menu, self._values, self.layout
        job = int(menu.rows.job[row])
        self._displacements += 1
        if self._displacements > MAX_DISPLACEMENTS:
            return False
        fallback = max((values[other] for other in self._lesser(row, True) if before.find(other)), default=0.0)
        ranks = self._ranks(job, fallback > 0)
        loss = np.where(ranks == 0, values[before.row], values[row] * np.where(ranks < 0, 0.01, 1))
        movable = self._movable & (menu.standing.opportunistic >= menu.standing.opportunistic[job])
        found = displace(before, row, movable, loss)
        if found is None:
            return False
        trial, evicted = found
        gain = values[row] - fallback
        for other in sorted(evicted, key=lambda other: -menu.rows.gpus[before.row[other]]):
            had = before.row[other]
            moved = (not menu.rows.current[had] and trial.place(had)) or self._resettle(trial, had)
            whole = moved and menu.rows.gpus[trial.row[other]] == menu.rows.gpus[had]
            restarted_needlessly = fallback and menu.rows.current[had]
            if (ranks[other] > 0 and (restarted_needlessly or not whole)) or (
                menu.standing.guaranteed[other] and not moved
            ):
                return False
            gain -= (ranks[other] == 0) * (values[had] - moved * values[trial.row[other]])
        if gain <= 0:
            return False
        self.layout, self.rearranged = trial, True
        self.failed += [before.row[other] for other in evicted if trial.row[other] < 0]
        if displaced := [other for other in evicted if menu.rows.current[before.row[other]]]:
            self.intruders.append(job)
            self.displaced += displaced
        return True

    def _ranks(self, job: int, has_fallback: bool) -> Ints:
        """For every job: -1 if it gives way to this one, 0 if their values decide, 1 if it may only be moved whole."""
        menu, appraisal = self._menu, self._appraisal
        leaf, priority, guaranteed = appraisal.leaf[job], appraisal.priority, menu.standing.guaranteed
        ranks = np.sign(priority - priority[job])
        ranks[~guaranteed & (guaranteed[job] and not has_fallback)] = -1
        ranks[appraisal.leaf != leaf] = 1
        if leaf >= 0 and len(appraisal.members) > 1:
            use = appraisal.by_leaf(np.where(self._movable, self._chosen, self.layout.row))
            pools = [pool for pool, _ in menu.parts(self._chosen[job])]
            borrows = (use > appraisal.entitled.fair)[:, pools].sum(axis=1) > 0
            if not borrows[leaf]:
                ranks[borrows[appraisal.leaf] & (appraisal.leaf >= 0)] = -1
        return ranks

    def _lesser(self, row: int, or_current: bool) -> list[int]:
        """The job's other candidates that need no more of any pool, best first."""
        table = self._menu.rows
        others = self._menu.rows_of(table.job[row])
        within = (
            (table.pool[others] == table.pool[row]) & (table.gpus[others] <= table.gpus[row]) & ~table.current[others]
        )
        within &= (table.pool[others] >= 0) | (table.variant[others] == table.variant[row])
        others = others[(within | table.current[others] & or_current) & self._allowed[others] & (others != row)]
        return list(others[np.argsort(-self._values[others], kind="stable")].tolist())

    def _resettle(self, layout: Layout, row: int) -> bool:
        return any(layout.place(other) for other in self._lesser(row, False))
