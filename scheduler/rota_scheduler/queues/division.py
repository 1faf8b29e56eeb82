"""Borrowing and reclaim: how many GPUs each queue's own solve may use.

Every queue first chooses within what it is entitled to or already has. Where that oversubscribes a pool or a limit,
borrowers give back only the excess. What is then left over is lent.
"""

from typing import Protocol

import numpy as np

from rota_scheduler.arrays import Floats
from rota_scheduler.queues.entitlement import Entitlement
from rota_scheduler.queues.tree import Tree

HORIZON_SECONDS = 3600.0
"""Queues are compared by their recent GPU time plus this much of what they ask for."""
CHALLENGE = 0.25
"""GPUs that a queue does not hold yet count this much more, so that turns last."""


class Chooser(Protocol):
    """Solves for one leaf at a time, and remembers the last choice."""

    def choose(self, leaf: int, masks: Floats, budget: Floats, squeezed: bool) -> Floats:
        """The leaf's GPUs by pool, with `masks @ gpus <= budget`. `squeezed`: that is less than it holds."""

    def largest_chosen(self, leaf: int) -> Floats:
        """By pool, the least that the largest of its chosen jobs runs on."""

    def could_use(self, leaf: int, spare: Floats) -> bool:
        """Whether these GPUs, by pool, would make one of its jobs better off."""


class Division:
    """A bound is a pool's capacity or a queue's limit: some leaves' use of some pools is at most an amount.

    `fixed` and `held` are by leaf and pool: the GPUs of jobs that this plan can't move, and of all that run.
    """

    def __init__(
        self, tree: Tree, entitled: Entitlement, free: Floats, fixed: Floats, held: Floats, chooser: Chooser
    ) -> None:
        self._tree, self._entitled, self._fixed, self._held, self._chooser = tree, entitled, fixed, held, chooser
        self._pools = len(free)
        pools, leaves, gpus = tree.limits
        self._masks = np.vstack([np.eye(len(free)), pools])
        self._members = np.vstack([np.ones((len(free), len(tree.leaves))), leaves]).T > 0
        self._use = fixed.copy()
        self._spare = np.concatenate([free + fixed.sum(axis=0), gpus]) - (fixed @ self._masks.T * self._members).sum(
            axis=0
        )
        self._cut: set[int] = set()

    def run(self) -> bool:
        """Whether any queue had to give GPUs back."""
        unclaimed = self._spare.copy()
        wishes = np.maximum.reduce([self._entitled.fair, self._held, self._entitled.largest_job])
        for leaf in range(len(self._use)):
            budget = self._masks @ self._fixed[leaf] + unclaimed
            if len(self._use) > 1:
                budget[: self._pools] = np.minimum(budget[: self._pools], wishes[leaf])
            self._choose(leaf, budget)
        if len(self._use) > 1:
            for bound in np.flatnonzero(self._spare < 0).tolist():
                self._reclaim(bound)
            self._lend()
        return bool(self._cut)

    def _choose(self, leaf: int, budget: Floats) -> None:
        member = self._members[leaf]
        masks, before = self._masks[member], self._use[leaf].copy()
        squeezed = bool((masks @ self._held[leaf] > budget[member]).any())
        chosen = self._chooser.choose(leaf, masks, budget[member] - masks @ self._fixed[leaf], squeezed)
        self._use[leaf] = self._fixed[leaf] + chosen
        self._spare[member] -= masks @ (self._use[leaf] - before)

    def _reclaim(self, bound: int) -> None:
        """First from plain borrowers. Jobs too large for their queue's part then take turns, by counted GPU time."""
        mask = self._masks[bound]
        for stage in range(3):
            for leaf in reversed(self._neediest_first()):
                if self._spare[bound] >= 0:
                    return
                budget = self._masks @ self._use[leaf]
                floor = max(mask @ self._floor(leaf, stage), mask @ self._fixed[leaf])
                if self._members[leaf, bound] and budget[bound] > floor:
                    budget[bound] = max(budget[bound] + self._spare[bound], floor)
                    self._cut.add(leaf)
                    self._choose(leaf, budget)

    def _floor(self, leaf: int, stage: int) -> Floats:
        if stage == 0:
            return np.maximum(self._entitled.fair[leaf], self._chooser.largest_chosen(leaf))
        return self._entitled.guaranteed[leaf] if stage == 1 else self._fixed[leaf]

    def _lend(self) -> None:
        """Queues that gave up more than turned out to be needed come first."""
        for leaf in sorted(self._neediest_first(), key=lambda leaf: leaf not in self._cut):
            spare = np.maximum(self._spare, 0)
            member = self._members[leaf]
            by_pool = np.where(self._masks[member] > 0, spare[member, None], np.inf).min(axis=0, initial=np.inf)
            if by_pool.any() and (leaf in self._cut or self._chooser.could_use(leaf, by_pool)):
                self._choose(leaf, self._masks @ self._use[leaf] + spare)

    def _neediest_first(self) -> list[int]:
        asked = self._use.sum(axis=1) + CHALLENGE * np.maximum(self._use - self._held, 0).sum(axis=1)
        recent = np.array([leaf.recent_gpu_seconds for leaf in self._tree.leaves])
        return list(np.argsort((recent + HORIZON_SECONDS * asked) / self._tree.fractions, kind="stable").tolist())
