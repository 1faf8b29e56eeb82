"""The progress of a played job. Steps are worked out from the clock, so thousands of jobs cost no CPU."""

import asyncio
import math
import time
from dataclasses import dataclass
from typing import Protocol


@dataclass
class Checkpoint:
    steps: float = 0.0


class Member(Protocol):
    @property
    def stall_seconds(self) -> float: ...

    def speed(self, gpus: int) -> float:
        """The whole job's, on that many."""

    def complete(self) -> None: ...


class Gang:
    """One attempt. It makes steps while all its members are up, at the pace of the slowest."""

    def __init__(self, total_steps: float, checkpoint: Checkpoint) -> None:
        self.total_steps, self.speed = total_steps, 0.0
        self.members: list[Member] = []
        self.halted = False
        self._checkpoint, self._gpus = checkpoint, 0
        self._since = math.inf
        self._finish: asyncio.TimerHandle | None = None

    @property
    def steps(self) -> float:
        return min(self._checkpoint.steps + max(time.monotonic() - self._since, 0) * self.speed, self.total_steps)

    @property
    def is_stepping(self) -> bool:
        return self._since <= time.monotonic()

    def form(self, members: list[Member], gpus: int) -> None:
        """Start, or go on with other members."""
        if not self.members:
            self._since = time.monotonic() + max(member.stall_seconds for member in members)
        self.members, self._gpus = members, gpus
        self.retime()

    def retime(self) -> None:
        if self.members and not self.halted:
            self._save(max(self._since, time.monotonic()))
            self.speed = min(member.speed(self._gpus) for member in self.members)
            if self.speed and self.total_steps < math.inf:
                seconds = self._since - time.monotonic() + (self.total_steps - self.steps) / self.speed
                self._finish = asyncio.get_running_loop().call_later(seconds, self._complete)

    def halt(self) -> None:
        """One member is stopping. The others hang, as they would in a collective."""
        if self.members and not self.halted:
            self._save(math.inf)
            self._checkpoint.steps = math.floor(self._checkpoint.steps)
            self.halted = True

    def _save(self, resume_at: float) -> None:
        self._checkpoint.steps, self._since = self.steps, resume_at
        if self._finish:
            self._finish.cancel()

    def _complete(self) -> None:
        self._checkpoint.steps = self.total_steps
        for member in self.members:
            member.complete()
