"""A replay of idle nodes coming and going under elastic jobs. It holds the truth; a scheduler sees only the past."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from rota_scheduler.arrays import Floats, Ints

MAX_NODES = 64
SLOTS = 10
MEASURE_SECONDS = 30
"""A job's speed at a size is known once it has trained so long there without a break."""
REMEMBERED_RECLAIMS = 500


class Stalls(NamedTuple):
    grow: float
    shrink: float


class Window(NamedTuple):
    first_node: int
    start: int
    seconds: int
    nodes: int = 1024


def read_spells(path: Path) -> Ints:
    """Node, start and end of each idle spell."""
    return np.loadtxt(path, delimiter=",", skiprows=1, usecols=(0, 1, 2), dtype=np.int64)


def cut(spells: Ints, window: Window) -> Ints:
    """The spells inside the window, counted from its start."""
    node, times = spells[:, 0] - window.first_node, np.clip(spells[:, 1:] - window.start, 0, window.seconds)
    return np.column_stack([node, times])[(node >= 0) & (node < window.nodes) & (times[:, 1] > times[:, 0])]


@dataclass
class Trainer:
    name: str
    speed: Floats
    """Samples a second, by number of nodes."""
    leaves_at: float = np.inf
    nodes: list[int] = field(default_factory=list)
    stalled_until: float = 0.0
    done: float = 0.0
    node_seconds: float = 0.0
    measured: dict[int, float] = field(default_factory=dict)


class Scheduler(Protocol):
    def __call__(self, replay: "Replay") -> Sequence[Sequence[int]]:
        """The nodes of each of `replay.trainers`."""


class Replay:
    """Ten jobs at a time. One that grows, shrinks or loses a node makes no progress until its stall is over."""

    def __init__(self, spells: Ints, queue: Iterator[Trainer], stalls: Stalls, measures: bool = False) -> None:
        self.now = 0.0
        self.stalls = stalls
        self.idle_since: dict[int, float] = {}
        self.reclaims = deque[float](maxlen=REMEMBERED_RECLAIMS)
        self.trainers = [next(queue) for _ in range(SLOTS)]
        self.wake = np.inf
        """The scheduler may set when it wants to be asked again."""
        self._queue, self._measures = queue, measures
        self._finished: list[Trainer] = []
        self._changes: dict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for node, start, end in spells.tolist():
            self._changes[start][0].append(node)
            self._changes[end][1].append(node)

    def run(self, scheduler: Scheduler) -> list[Trainer]:
        """Every job that took part."""
        for time, (freed, taken) in sorted(self._changes.items()):
            while (sooner := self._next_own_event()) < time:
                self._advance(sooner)
                self._decide(scheduler)
            self._advance(time)
            self.reclaims.extend(time - self.idle_since.pop(node) for node in taken)
            for trainer in self.trainers:
                self._move(trainer, [node for node in trainer.nodes if node in self.idle_since])
            self.idle_since |= dict.fromkeys(freed, time)
            self._decide(scheduler)
        return self._finished + self.trainers

    def _next_own_event(self) -> float:
        times = [self.wake, *(each.leaves_at for each in self.trainers)]
        for each in self.trainers:
            if self._measures and each.nodes and len(each.nodes) not in each.measured:
                times.append(each.stalled_until + MEASURE_SECONDS)
        return min(times)

    def _advance(self, time: float) -> None:
        for slot, each in enumerate(self.trainers):
            size = len(each.nodes)
            each.done += each.speed[size] * max(time - max(self.now, each.stalled_until), 0)
            each.node_seconds += size * (time - self.now)
            if self._measures and size and time >= each.stalled_until + MEASURE_SECONDS:
                each.measured[size] = float(each.speed[size])
            if time >= each.leaves_at:
                self._finished.append(each)
                self.trainers[slot] = next(self._queue)
        self.now = time

    def _decide(self, scheduler: Scheduler) -> None:
        self.wake = np.inf
        for trainer, nodes in zip(self.trainers, scheduler(self), strict=True):
            self._move(trainer, list(nodes))
        used = [node for trainer in self.trainers for node in trainer.nodes]
        if len(set(used)) < len(used) or not set(used) <= self.idle_since.keys():
            raise RuntimeError(f"at second {self.now} a node was given twice, or was not idle")

    def _move(self, trainer: Trainer, nodes: list[int]) -> None:
        if set(nodes) != set(trainer.nodes):
            stall = self.stalls.shrink if set(nodes) < set(trainer.nodes) else self.stalls.grow
            trainer.stalled_until = max(trainer.stalled_until, self.now + stall)
        trainer.nodes = nodes
