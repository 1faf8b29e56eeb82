"""The one rule for adding up workers' GPUs: a shared GPU counts once, however many tenants it has."""

from collections import Counter
from collections.abc import Iterable
from typing import Protocol


class Holder(Protocol):
    """A worker, of an assignment or as a pod."""

    @property
    def node(self) -> str | None: ...
    @property
    def gpus(self) -> int: ...
    @property
    def device(self) -> str | None: ...


def gpus_by_node(holders: Iterable[Holder]) -> Counter[str]:
    gpus, shared = Counter[str](), set()
    for holder in holders:
        if holder.device:
            shared.add((holder.node or "", holder.device))
        else:
            gpus[holder.node or ""] += holder.gpus
    gpus.update(node for node, _ in shared)
    return gpus


def gpus_of(holders: Iterable[Holder] | None) -> int:
    return gpus_by_node(holders).total() if holders else 0
