"""Finds good company for a GPU's tenants among the jobs on offer, looking at a bounded number of them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from rota_scheduler.sharing.tenants import Tenants

SHORTLIST = 4
"""How many kinds are tried by worth, and how many by size, besides those with known speeds."""


class Offer(NamedTuple):
    job: int
    worth: float
    """Of the job alone on this GPU; it is worth its fraction of that in company."""
    cost: float = 0.0
    """What is given up by taking it."""


class Offers:
    """The jobs that could join the GPUs of one pool; the best of each kind go first."""

    def __init__(self, tenants: Tenants, pool: int, offers: Iterable[Offer], taken: set[int]) -> None:
        self._tenants, self._pool, self._taken = tenants, pool, taken
        self._of_kind: dict[int, list[Offer]] = defaultdict(list)
        for offer in sorted(offers, key=lambda offer: (offer.cost - offer.worth, offer.job)):
            self._of_kind[tenants.kind[offer.job]].append(offer)
        self._named: dict[str, list[int]] = defaultdict(list)
        for kind in self._of_kind:
            self._named[tenants.kinds[kind].name].append(kind)
        self._rankings = [
            list(self._of_kind),
            sorted(self._of_kind, key=lambda kind: tenants.kinds[kind].load),
            sorted(self._of_kind, key=lambda kind: tenants.kinds[kind].memory_mib),
        ]

    def gain(self, group: list[Offer]) -> float:
        """The group's worth less its cost; minus infinity if it is not allowed."""
        kinds = tuple(self._tenants.kind[offer.job] for offer in group)
        fractions = self._tenants.fractions(self._pool, kinds)
        if fractions is None:
            return float("-inf")
        return sum(offer.worth * fractions[kind] - offer.cost for offer, kind in zip(group, kinds, strict=True))

    def best_company(self, present: list[Offer], most: int) -> list[Offer]:
        """The best group found of at most `most`, starting with `present`.

        It grows by the best partner each time, and also by one kind alone: the best pair may admit no third.
        """
        own = self._tenants.kind[present[0].job]
        groups = [present, *self._grown(present, most, self._shortlist(own)), *self._grown(present, most, [own])]
        return max(groups, key=self.gain)

    def _grown(self, group: list[Offer], most: int, kinds: list[int]) -> Iterator[list[Offer]]:
        gain = self.gain(group)
        while len(group) < most:
            larger = [(self.gain(trial), kind, trial) for kind in kinds if (trial := self._with_next(group, kind))]
            larger = [entry for entry in larger if entry[0] > gain]
            if not larger:
                return
            gain, _, group = max(larger, key=lambda entry: entry[0])
            kinds = [kind for _, kind, _ in sorted(larger, key=lambda entry: -entry[0])[:SHORTLIST]]
            yield group

    def _with_next(self, group: list[Offer], kind: int) -> list[Offer] | None:
        members = {offer.job for offer in group}
        for offer in self._left(kind):
            if offer.job not in members and offer.job not in self._taken:
                return [*group, offer]
        return None

    def _left(self, kind: int) -> list[Offer]:
        offers = self._of_kind.get(kind, [])
        while offers and offers[0].job in self._taken:
            del offers[0]
        return offers

    def _shortlist(self, kind: int) -> list[int]:
        known = {name for partners in self._tenants.known(self._pool, kind) for name in partners}
        kinds = [other for name in sorted(known) for other in self._first(self._named.get(name, []))]
        return list(dict.fromkeys([kind, *kinds, *(other for each in self._rankings for other in self._first(each))]))

    def _first(self, kinds: list[int]) -> list[int]:
        while kinds and not self._left(kinds[0]):
            del kinds[0]
        return list(islice(filter(self._left, kinds), SHORTLIST))
