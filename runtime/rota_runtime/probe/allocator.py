"""A model of PyTorch's CUDA caching allocator with its default settings, on one stream.

The allocator never hands a segment back unasked and can't merge blocks across segments, so what it takes from the
device depends on the order of requests. Replaying that order gives a far tighter figure than any flat margin.
"""

from bisect import bisect_left, insort
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

MIB = 1 << 20
GRANULE = 512
SMALL_REQUEST, SMALL_SEGMENT = MIB, 2 * MIB
MEDIUM_REQUEST, MEDIUM_SEGMENT = 10 * MIB, 20 * MIB
LARGE_GRANULE = 2 * MIB


class Event(NamedTuple):
    """Takes `nbytes` under the name `key`, or with no bytes gives that name's block back."""

    key: int
    nbytes: int = 0
    estimated: bool = False  # a workspace whose size a library picks at run time


EMPTY_CACHE = Event(-1)


@dataclass(order=True, slots=True)
class _Block:
    size: int
    address: int
    small: bool = field(compare=False)
    free: bool = field(default=False, compare=False)
    before: "_Block | None" = field(default=None, compare=False)
    after: "_Block | None" = field(default=None, compare=False)

    def absorb_next(self) -> None:
        assert self.after is not None
        self.size += self.after.size
        self.after = self.after.after
        if self.after:
            self.after.before = self


def _round_up(nbytes: int, granule: int) -> int:
    return -(-nbytes // granule) * granule


class CachingAllocator:
    """Best fit in two pools. Equal blocks go by address, and the driver decides whether addresses rise or fall."""

    def __init__(self, *, rising_addresses: bool = False) -> None:
        self.allocated = self.reserved = self.peak_allocated = self.peak_reserved = 0
        self._pools: dict[bool, list[_Block]] = {True: [], False: []}
        self._live: dict[int, _Block] = {}
        self._rising = rising_addresses
        self._mapped = 0

    def replay(self, events: Iterable[Event]) -> None:
        for event in events:
            if event.nbytes:
                self._live[event.key] = self._take(_round_up(event.nbytes, GRANULE))
            elif event == EMPTY_CACHE:
                self._release_free_segments()
            else:
                self._give_back(self._live.pop(event.key))

    def _take(self, size: int) -> _Block:
        small = size <= SMALL_REQUEST
        pool = self._pools[small]
        best = bisect_left(pool, size, key=lambda block: block.size)
        block = pool.pop(best) if best < len(pool) else self._new_segment(size, small)
        spare = block.size - size
        if spare >= GRANULE if small else spare > SMALL_REQUEST:
            rest = _Block(spare, block.address + size, small, True, block, block.after)
            if rest.after:
                rest.after.before = rest
            block.size, block.after = size, rest
            insort(pool, rest)
        block.free = False
        self.allocated += block.size
        self.peak_allocated = max(self.peak_allocated, self.allocated)
        return block

    def _new_segment(self, size: int, small: bool) -> _Block:
        size = SMALL_SEGMENT if small else MEDIUM_SEGMENT if size < MEDIUM_REQUEST else _round_up(size, LARGE_GRANULE)
        self._mapped += size
        self.reserved += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        return _Block(size, self._mapped - size if self._rising else -self._mapped, small)

    def _give_back(self, block: _Block) -> None:
        self.allocated -= block.size
        pool = self._pools[block.small]
        if block.after and block.after.free:
            del pool[bisect_left(pool, block.after)]
            block.absorb_next()
        if block.before and block.before.free:
            block = block.before
            del pool[bisect_left(pool, block)]
            block.absorb_next()
        block.free = True
        insort(pool, block)

    def _release_free_segments(self) -> None:
        for pool in self._pools.values():
            self.reserved -= sum(block.size for block in pool if not (block.before or block.after))
            pool[:] = [block for block in pool if block.before or block.after]
