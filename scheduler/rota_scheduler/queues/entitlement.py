"""Each queue's fair part of each pool: its guarantee at least, its limit and demand at most, and else by weight."""

from dataclasses import dataclass

import numpy as np

from rota_scheduler.arrays import Floats
from rota_scheduler.queues.tree import Branch, Tree


@dataclass(frozen=True)
class Entitlement:
    """By leaf and pool, in whole GPUs."""

    fair: Floats
    guaranteed: Floats
    """The part of `fair` that no other queue can take, however little that one has had."""
    largest_job: Floats
    """The least that the leaf's largest job runs on, which may be more than is fair."""


def divide(tree: Tree, capacity: Floats, demand: Floats, unstoppable: Floats) -> tuple[Floats, Floats]:
    """The fair and the guaranteed GPUs. `demand` and `unstoppable`, what can't be taken back, are by leaf and pool."""
    most: dict[Branch, Floats] = {}
    least: dict[Branch, Floats] = {}
    active = [branch for branch in tree.branches if branch.leaves]
    for branch in reversed(active):
        children = [child for child in branch.children if child.leaves]
        wanted = sum(most[child] for child in children) if children else demand[branch.leaves[0]]
        held = sum(least[child] for child in children) if children else unstoppable[branch.leaves[0]]
        for pools, gpus in branch.limits:
            wanted = np.where(pools > 0, np.minimum(wanted, gpus), wanted)
        most[branch] = np.asarray(wanted)
        least[branch] = np.minimum(wanted, np.maximum(held, branch.guarantee))

    fair = {tree.root: capacity}
    guaranteed = {tree.root: least.get(tree.root, capacity)}
    for branch in active:
        children = [child for child in branch.children if child.leaves]
        if children:
            weights = np.array([child.weight for child in children])
            floors, ceilings = (np.array([bound[child] for child in children]) for bound in (least, most))
            fair |= zip(children, _split(fair[branch], weights, floors, ceilings), strict=True)
            guaranteed |= zip(children, _split(guaranteed[branch], weights, floors, ceilings), strict=True)
    shape = demand.shape
    fair_gpus = np.array([fair[leaf] for leaf in tree.leaves]).reshape(shape)
    return fair_gpus, np.minimum(fair_gpus, np.array([guaranteed[leaf] for leaf in tree.leaves]).reshape(shape))


def _split(amounts: Floats, weights: Floats, floors: Floats, ceilings: Floats) -> Floats:
    parts = np.zeros_like(floors)
    for pool, amount in enumerate(amounts):
        parts[:, pool] = _whole(_water_fill(amount, weights, floors[:, pool], ceilings[:, pool]))
    return parts


def _water_fill(amount: float, weights: Floats, floors: Floats, ceilings: Floats) -> Floats:
    """clip(level * weight, floor, ceiling), at the level where these sum to `amount`."""
    if ceilings.sum() <= amount:
        return ceilings
    if floors.sum() >= amount:
        return floors * amount / max(floors.sum(), 1)
    bends = np.concatenate([floors, ceilings]) / np.tile(weights, 2)
    order = np.argsort(bends, kind="stable")
    slopes = np.cumsum(np.concatenate([weights, -weights])[order])
    totals = floors.sum() + np.append(0, np.cumsum(slopes[:-1] * np.diff(bends[order])))
    return np.clip(np.interp(amount, totals, bends[order]) * weights, floors, ceilings)


def _whole(parts: Floats) -> Floats:
    """Rounded by largest remainder."""
    whole = np.floor(parts + 1e-6)
    whole[np.argsort(whole - parts, kind="stable")[: max(round(parts.sum() - whole.sum()), 0)]] += 1
    return whole
