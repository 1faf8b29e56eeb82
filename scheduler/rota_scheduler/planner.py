"""The one function that decides everything. The extender, the simulator and `rota plan` all call it."""

import numpy as np

from rota_scheduler.candidates.menu import Menu
from rota_scheduler.decision import Plan
from rota_scheduler.policies.interface import Policy
from rota_scheduler.queues.tree import Tree
from rota_scheduler.reporting import report
from rota_scheduler.scheduling import Schedule
from rota_scheduler.snapshot import Snapshot
from rota_scheduler.valuation import Appraisal


def plan(snapshot: Snapshot, policy: Policy | None = None) -> Plan:
    """Pure: the same snapshot gives the same plan. `policy` replaces the snapshot's, for comparisons."""
    menu = Menu(snapshot)  # performance and candidates
    tree = Tree(snapshot, menu.jobs, menu.fleet)
    schedule = Schedule(menu, tree, Appraisal(snapshot, menu, tree, policy))  # policies, then solver and placement
    if wider := _with_leftovers(schedule):
        schedule = Schedule(wider, tree, Appraisal(snapshot, wider, tree, policy))
    return report(schedule, snapshot.explain)


def _with_leftovers(schedule: Schedule) -> Menu | None:
    """The menu, with candidates that span what the schedule leaves free in several pools; None if there are none."""
    menu, layout = schedule.menu, schedule.layout
    if not menu.mixer.willing:
        return None
    leftover = menu.fleet.by_pool(np.maximum(layout.room.free, 0) * ~layout.closed[0])
    spanning = menu.mixer.from_leftovers(leftover, menu.gpus_by_pool(layout.row[menu.mixer.willing]))
    return menu.extended(spanning) if len(spanning) else None
