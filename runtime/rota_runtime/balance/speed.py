"""Beyond the optimiser's step, a CPU worker's time is proportional to its batch, so all it must foresee is its speed.

A moving average does that until a NARX network, which also sees CPU and memory use, has been doing better. Both read
the median of the last three steps, so that a spike of one step reaches neither.
"""

import math
from collections import deque

import numpy as np

from rota_runtime.balance.forecast import Forecast, Timing
from rota_runtime.gang import Floats

_LAGS = 4
_HIDDEN = 12
_SMOOTHING = 0.3
_LASTING_CHANGE = 0.25
"""A shift in log time beyond which the average starts afresh."""
_TRIAL_STEPS = 30
_GOOD_ENOUGH = 0.04
"""While the average errs by less, the network rests: it would cost more time than it could save."""


class Narx:
    """One fixed hidden layer beside the inputs, and an output layer learned by recursive least squares."""

    def __init__(self, inputs: int) -> None:
        self._hidden = np.random.RandomState(0).normal(size=(_HIDDEN, inputs + 1))
        self._features = np.zeros(inputs + 1 + _HIDDEN)
        self._weights = np.zeros(len(self._features))
        self._covariance = np.eye(len(self._features))

    def predict(self, inputs: list[float]) -> float:
        given = np.array([*inputs, 1.0])
        self._features = np.concatenate([given, np.tanh(self._hidden @ given)])
        return float(self._weights @ self._features)

    def correct(self, error: float) -> None:
        """Learn from the last prediction's error."""
        spread: Floats = self._covariance @ self._features
        scale = 1 + self._features @ spread
        self._weights += spread * (error / scale)
        self._covariance -= np.outer(spread, spread) / scale
        self._covariance.flat[:: len(spread) + 1] += 1e-4  # The weights may drift, so learning never stops.


class SpeedForecaster:
    """Works on the logarithm of the seconds a sample takes."""

    def __init__(self) -> None:
        self._recent: deque[tuple[float, float, float]] = deque(maxlen=3)
        self._fixed_seconds: deque[float] = deque(maxlen=3)
        self._history: deque[tuple[float, float, float]] = deque(maxlen=_LAGS)
        self._narx = Narx(2 * _LAGS + 1)
        self._average: float | None = None
        self._predicted: float | None = None
        self._average_error = self._narx_error = 0.0
        self._trials = 0

    @property
    def trusts_narx(self) -> bool:
        return self._trials >= _TRIAL_STEPS and self._narx_error < 0.8 * self._average_error

    def observe(self, timing: Timing) -> None:
        cost = math.log(timing.seconds / timing.samples)
        if self._average is not None:
            self._average_error += 0.03 * (min(abs(cost - self._average), 1) - self._average_error)
        if self._predicted is not None:
            self._trials += 1
            self._narx_error += 0.03 * (min(abs(cost - self._predicted), 1) - self._narx_error)
            bound = 3 * self._narx_error + 0.01  # An outlier teaches no more than an ordinary miss.
            self._narx.correct(max(-bound, min(bound, cost - self._predicted)))
        self._fixed_seconds.append(timing.fixed_seconds)
        self._recent.append((cost, timing.cpu_use, timing.memory_use))
        if len(self._recent) == 3:
            self._advance(*(sorted(column)[1] for column in zip(*self._recent, strict=True)))

    def forecast(self, samples: int) -> Forecast:
        cost = self._predicted if self.trusts_narx else self._average
        if cost is None:
            return Forecast()
        per_sample = math.exp(cost)
        return Forecast(sorted(self._fixed_seconds)[1] + per_sample * samples, per_sample, per_sample)

    def _advance(self, cost: float, cpu_use: float, memory_use: float) -> None:
        if self._average is None or abs(cost - self._average) > _LASTING_CHANGE:
            self._average = cost
        self._average += _SMOOTHING * (cost - self._average)
        self._history.append((cost, cpu_use, memory_use))
        if len(self._history) < _LAGS or self._average_error < _GOOD_ENOUGH:
            self._predicted, self._trials, self._narx_error = None, 0, self._average_error
        else:
            costs = [past - self._average for past, _, _ in self._history]
            uses = [math.log1p(use) for _, use, _ in self._history]
            self._predicted = self._average + self._narx.predict([*costs, *uses, memory_use])
