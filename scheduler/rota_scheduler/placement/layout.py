"""A plan in the making: which candidate each job has, on which nodes, and the room that leaves."""

from copy import copy

import numpy as np

from rota_scheduler.arrays import Bools, Floats
from rota_scheduler.candidates.menu import Menu
from rota_scheduler.placement.room import Gang, Room
from rota_scheduler.standing import Spot


class Layout:
    def __init__(self, menu: Menu) -> None:
        self.menu = menu
        standing = menu.standing
        free, vacating = standing.capacity.copy(), standing.occupied.copy()
        self.room = Room(menu.fleet, free, menu.needs.capacity.copy(), vacating, np.zeros_like(free))
        self.row = np.full(len(menu.jobs), -1)
        self.spots: dict[int, list[Spot]] = {}
        """Of the jobs that are not on their current candidate."""
        self.unstoppable = ~standing.resumable | standing.guaranteed
        self.close(standing.closed, standing.closed)
        per_worker, per_gpu = menu.needs.tables()
        need = np.append(menu.need, 0)[menu.current_row[standing.job]]
        self._worker_resources = (per_worker[need] + per_gpu[need] * standing.gpus[:, None]).T

    def copy(self) -> "Layout":
        other = copy(self)
        other.room, other.row, other.spots = self.room.copy(), self.row.copy(), self.spots.copy()
        return other

    def close(self, to_all: Bools, to_unstoppable: Bools) -> None:
        """Set the nodes that take no new workers."""
        self.closed = (to_all, to_all | to_unstoppable)
        self._usable: dict[tuple[int, bool], Bools] = {}

    def usable(self, site: int, unstoppable: bool) -> Bools:
        if (site, unstoppable) not in self._usable:
            self._usable[site, unstoppable] = self.menu.needs.sites[site].eligible & ~self.closed[unstoppable]
        return self._usable[site, unstoppable]

    @property
    def staying(self) -> Bools:
        return (self.row >= 0) & (self.row == self.menu.current_row)

    def keep(self, jobs: Bools, sign: int = 1) -> None:
        """Put many jobs where they are now, whether or not they fit; with sign -1, take them off again."""
        standing, room = self.menu.standing, self.room
        workers = jobs[standing.job]
        nodes = standing.node[workers]
        gpus = sign * np.bincount(nodes, standing.gpus[workers], len(room.free)).astype(np.int64)
        room.free[:] -= gpus
        room.vacating[:] -= gpus
        for spare, used in zip(room.spare, self._worker_resources, strict=True):
            spare -= sign * np.bincount(nodes, used[workers], len(spare))
        self.row[jobs] = self.menu.current_row[jobs] if sign > 0 else -1

    def spots_of(self, job: int) -> list[Spot]:
        return self.spots.get(job) or self.menu.standing.spots(job)

    def put(self, row: int, spots: list[Spot]) -> None:
        job = int(self.menu.rows.job[row])
        self.row[job] = row
        if not self.menu.rows.current[row]:
            self.spots[job] = spots
        self._take(row, spots, 1)

    def remove(self, job: int) -> None:
        self._take(self.row[job], self.spots_of(job), -1)
        self.row[job] = -1
        self.spots.pop(job, None)

    def find(self, row: int, cost: Floats | None = None) -> list[Spot] | None:
        """Spots for a candidate of a job that has none in this layout."""
        menu = self.menu
        job, need = int(menu.rows.job[row]), menu.needs.all[menu.need[row]]
        if menu.rows.current[row]:
            return self._if_free(row, menu.standing.spots(job))
        usable = self.usable(need.site.index, bool(self.unstoppable[job]))
        max_nodes, hurry = int(menu.rows.max_nodes[row]), not menu.standing.assigned[job]
        keep = menu.standing.spots(job) if menu.anchored[job] else []
        spots: list[Spot] = []
        for pool, gpus in menu.parts(row) or ((None, 0),):
            nodes = slice(0, len(usable)) if pool is None else menu.fleet.spans[pool]
            own = [spot for spot in keep if nodes.start <= spot[0] < nodes.stop]
            found = self.room.find(Gang(need, nodes, usable, gpus, max_nodes), cost, hurry, own)
            if found is None:
                return None
            spots += found
        return spots

    def place(self, row: int) -> bool:
        spots = self.find(row)
        if spots:
            self.put(row, spots)
        return bool(spots)

    def put_if_free(self, row: int, spots: list[Spot]) -> bool:
        free = self._if_free(row, spots)
        if free:
            self.put(row, spots)
        return bool(free)

    def _if_free(self, row: int, spots: list[Spot]) -> list[Spot] | None:
        need, taken = self.menu.needs.all[self.menu.need[row]], []
        for spot in spots:
            if not self.room.fits(need, *spot):
                break
            self.room.take(need, [spot])
            taken.append(spot)
        self.room.take(need, taken, -1)
        return spots if len(taken) == len(spots) else None

    def _take(self, row: int, spots: list[Spot], sign: int) -> None:
        self.room.take(self.menu.needs.all[self.menu.need[row]], spots, sign)
        if self.menu.rows.current[row]:
            for node, gpus in spots:
                self.room.vacating[node] -= sign * gpus
