"""A GPU's time is flat until the batch saturates it and linear after, up to the batch that its memory holds.

So the slope is searched for: the worker remembers its time at each size it has tried. Where it has tried nothing it
assumes proportion, the steepest that such a curve can be, so a move never overloads the worker that takes it.
"""

import math
from collections import deque
from statistics import median

from rota_runtime.balance.forecast import Forecast, Timing
from rota_runtime.devices import Memory

_DRIFT = 0.1
"""A change in time at one size that makes what was learned at the others stale."""
_HEADROOM = 0.85


class SaturationForecaster:
    def __init__(self) -> None:
        self._seconds: dict[int, float] = {}
        self._samples = 0
        self._recent: deque[float] = deque(maxlen=3)

    def observe(self, timing: Timing) -> None:
        if timing.samples != self._samples:
            self._samples = timing.samples
            self._recent.clear()
        self._recent.append(timing.seconds)
        if len(self._recent) < 2:
            return
        # Of two steps the quicker counts: noise only ever adds time.
        seconds = median(self._recent) if len(self._recent) == 3 else min(self._recent)
        if abs(math.log(seconds / self._seconds.get(timing.samples, seconds))) > _DRIFT:
            self._seconds.clear()
        self._seconds[timing.samples] = seconds

    def forecast(self, samples: int) -> Forecast:
        if samples != self._samples or len(self._recent) < 2:
            return Forecast()
        seconds = self._seconds[samples]
        steepest = seconds / samples

        def slope_to(size: int | None) -> float:
            slope = steepest if size is None else (self._seconds[size] - seconds) / (size - samples)
            return min(steepest, max(slope, 1e-3 * steepest))

        # Nearer sizes differ by less than the noise.
        below = max((size for size in self._seconds if size < 0.9 * samples), default=None)
        above = min((size for size in self._seconds if size > 1.1 * samples), default=None)
        return Forecast(seconds, min(slope_to(below), slope_to(above)), steepest)


def batch_limit(samples: int, fixed_mib: float, memory: Memory) -> int:
    """The largest batch that fits, if all that `samples` took beyond `fixed_mib` grows with the batch."""
    per_sample_mib = max(memory.peak_mib - fixed_mib, 1.0) / samples
    return max(samples, int((_HEADROOM * memory.capacity_mib - fixed_mib) / per_sample_mib))
