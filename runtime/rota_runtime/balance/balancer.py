"""From every worker's forecast to the batch sizes: minimise max_i t_i(x_i), with sum x_i the global batch.

Every process runs this on the same table and must get the same answer, so it keeps to element-wise arithmetic and
whole-number sums, which round alike on every machine.
"""

import numpy as np
import numpy.typing as npt

from rota_runtime.gang import Floats
from rota_runtime.samples import even_sizes

Sizes = npt.NDArray[np.int64]

_GAIN_TO_LEAVE_EVEN = 1.08
_GAIN_TO_MOVE = 1.03
_OSCILLATION_STEPS = 4
_PATIENCE_STEPS = 20


class Balancer:
    def __init__(self, global_batch: int, workers: int, *, enabled: bool) -> None:
        self._even = np.array(even_sizes(global_batch, workers))
        self._sizes = self._even
        self._enabled = enabled
        self._last_move = np.zeros_like(self._even)
        self._steps_since_move = 0
        self._seen_slow = np.zeros(workers, dtype=bool)
        self._slow_steps = np.zeros_like(self._even)
        self.sizes: list[int] = self._even.tolist()
        self.slow: list[int] = []
        """The workers that have long been not worth keeping."""

    def update(self, forecasts: Floats, limits: Floats) -> None:
        """Take a row of `Forecast` and a largest batch for each worker. A negative one holds all sizes."""
        self._steps_since_move += 1
        seconds = forecasts[:, 0].tolist()
        if min(seconds) <= 0 or len(seconds) == 1:
            return
        at_rest = self._sizes is self._even and max(seconds) < _GAIN_TO_LEAVE_EVEN * min(seconds)
        if self.slow or not at_rest:
            self._judge(forecasts[:, 0])
        if self._enabled and not at_rest and limits.min() >= 0:
            self._move(self._choose(_Curves(self._sizes, forecasts), np.maximum(limits.astype(np.int64), self._even)))

    def _choose(self, curves: "_Curves", limits: Sizes) -> Sizes:
        best = curves.fastest(limits)
        best_seconds = curves.at(best).max()
        if curves.at(self._even).max() <= best_seconds * (
            _GAIN_TO_LEAVE_EVEN if self._sizes is self._even else _GAIN_TO_MOVE
        ):
            return self._even
        if curves.seconds.max() <= best_seconds * _GAIN_TO_MOVE:
            return self._sizes
        undoes_last_move = ((best - self._sizes) * self._last_move).sum() < 0
        if undoes_last_move and self._steps_since_move <= _OSCILLATION_STEPS:
            return curves.trim((best + self._sizes + 1) // 2)
        return best

    def _move(self, sizes: Sizes) -> None:
        if sizes is not self._sizes:
            self._last_move, self._steps_since_move = sizes - self._sizes, 0
            self._sizes, self.sizes = sizes, sizes.tolist()

    def _judge(self, seconds: Floats) -> None:
        """A worker is slow if the rest would be faster without it, or it can bear under a quarter of a usual batch."""
        middle = (len(seconds) - 1) // 2
        usual_seconds, usual_size = np.sort(seconds)[middle], np.sort(self._sizes)[-1 - middle]
        total = self._sizes.sum()
        holds_back = seconds > 1.25 * usual_seconds * total / (total - self._sizes)
        # Where time hardly depends on the batch, a small one alone proves nothing.
        self._seen_slow = (seconds > 2 * usual_seconds) | (self._seen_slow & (self._sizes < usual_size))
        slow = holds_back | (self._seen_slow & (4 * self._sizes < usual_size))
        self._slow_steps = np.clip(self._slow_steps + np.where(slow, 1, -1), 0, 2 * _PATIENCE_STEPS)
        self.slow = np.flatnonzero(self._slow_steps >= _PATIENCE_STEPS).tolist()


class _Curves:
    """Each worker's time as two straight lines that meet at its present size."""

    def __init__(self, sizes: Sizes, forecasts: Floats) -> None:
        self._sizes = sizes
        self._total = int(sizes.sum())
        self.seconds, self._saved, self._added = forecasts.T

    def at(self, sizes: Sizes) -> Floats:
        change = sizes - self._sizes
        seconds: Floats = self.seconds + change * np.where(change < 0, self._saved, self._added)
        return seconds

    def fastest(self, limits: Sizes) -> Sizes:
        """Bisect for the shortest time in which the workers can cover the global batch."""
        limits = np.maximum(limits, self._sizes)
        low, high = float(self.at(np.ones_like(self._sizes)).max()), float(self.seconds.max())
        covering = self._sizes
        while high - low > 0.002 * high:
            deadline = (low + high) / 2
            spare = deadline - self.seconds
            change = np.floor(spare / np.where(spare < 0, self._saved, self._added))
            sizes = np.minimum(np.maximum(self._sizes + change, 1), limits).astype(np.int64)
            if sizes.sum() >= self._total:
                high, covering = deadline, sizes
            else:
                low = deadline
        return self.trim(covering)

    def trim(self, sizes: Sizes) -> Sizes:
        """Take back what exceeds the global batch from the workers that were to gain, the slowest first."""
        sizes = sizes.copy()
        while (excess := int(sizes.sum()) - self._total) > 0:
            gaining = np.flatnonzero(sizes > self._sizes)
            slowest = gaining[np.argsort(-self.at(sizes)[gaining], kind="stable")][:excess]
            sizes[slowest] -= np.minimum(excess // len(slowest), (sizes - self._sizes)[slowest])
        return sizes
