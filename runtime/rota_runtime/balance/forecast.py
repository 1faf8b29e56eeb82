"""What a worker measures of a step, and what it tells the others about its next."""

from typing import NamedTuple, Protocol


class Timing(NamedTuple):
    samples: int
    seconds: float
    cpu_use: float = 1.0
    """CPU seconds that the process got for each second."""
    memory_use: float = 0.0
    """The fraction of the machine's memory in use."""
    fixed_seconds: float = 0.0
    """Further time that no batch size changes: the optimiser's step."""


class Forecast(NamedTuple):
    """The time for the present batch size, and its slope on either side. All 0 until the worker knows."""

    seconds: float = 0.0
    saved_per_sample: float = 0.0
    added_per_sample: float = 0.0


class Forecaster(Protocol):
    def observe(self, timing: Timing) -> None: ...

    def forecast(self, samples: int) -> Forecast: ...
