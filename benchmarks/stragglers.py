"""Uneven batches against equal ones: two real workers, one sharing its core with two busy processes.

The rule for GPUs is then replayed, without a GPU, on step times and memory measured on an H100.
"""

import csv
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import nn

from benchmarks import harness, training_steps
from benchmarks.gangs import Workers, append_line, finish, read_lines
from rota_runtime.balance.balancer import Balancer
from rota_runtime.balance.forecast import Timing
from rota_runtime.balance.saturation import SaturationForecaster, batch_limit
from rota_runtime.devices import CONTEXT_MIB, Memory

GLOBAL_BATCH = 64
SETTLED = 0.05
"""Batches have settled once they stay within this fraction of the global batch of where they end."""
TRIALS = 5
"""Of a spike and a lasting change. A shared machine makes changes of its own, which show in the worst trial."""


class Rivals:
    """Two busy processes on rank 1's core, paused until they are wanted."""

    def __init__(self, stack: ExitStack) -> None:
        # If this process is killed they end too: running, by the bound; paused, by the SIGHUP of an orphaned group.
        spin = [sys.executable, "-c", "import time\nwhile time.process_time() < 300: pass"]
        self._busy = [subprocess.Popen(spin, process_group=0) for _ in range(2 if dist.get_rank() else 0)]
        for process in self._busy:
            stack.callback(process.kill)
        self._send(signal.SIGSTOP)

    @contextmanager
    def running(self) -> Iterator[None]:
        self._send(signal.SIGCONT)
        yield
        self._send(signal.SIGSTOP)

    def _send(self, number: int) -> None:
        for process in self._busy:
            process.send_signal(number)


def samples_per_second(model: nn.Module, batch: training_steps.Batch) -> list[float]:
    """Each worker's speed on its own, with no communication and no optimiser: the ideal follows from these."""
    dist.barrier()
    began, passes = time.perf_counter(), 0
    while time.perf_counter() - began < 0.75:
        training_steps.loss(model, batch).backward()
        passes += 1
    speeds = [passes * len(batch[0]) / (time.perf_counter() - began)] * 2
    dist.all_gather_object(speeds, speeds[0])
    return speeds


def contend() -> None:
    training_steps.own_core(int(os.environ["RANK"]))
    dist.init_process_group("gloo")
    balanced, job = training_steps.runtime_step(GLOBAL_BATCH)
    steps = {"equal": training_steps.plain_step(GLOBAL_BATCH), "balanced": balanced}
    alone = training_steps.build(), list(training_steps.tokens()[: GLOBAL_BATCH // 2])

    def slow_batches(count: int) -> list[int]:
        return [job.batch_sizes[1] for _ in range(count) if balanced() is None]

    with ExitStack() as stack:
        rivals = Rivals(stack)
        alike = list(training_steps.take_turns(steps, rounds=202, block=2))[2:]
        moved, settling = [], []
        for _ in range(TRIALS):
            before_spike = job.batch_sizes[1]
            with rivals.running():
                balanced()
            moved.append(max(abs(size - before_spike) for size in slow_batches(4)))
            with rivals.running():
                slowing = slow_batches(20)
            settling.append(max(settle_steps(slowing), settle_steps(slow_batches(20))))
        with rivals.running():
            slow_batches(10)
            samples_per_second(*alone)
            # In turns with the ideal, so that a drift in the machine's speed reaches both.
            rounds = [(each, samples_per_second(*alone)) for each in training_steps.take_turns(steps, rounds=20)]
    if dist.get_rank() == 0:
        speeds = np.mean([each for _, each in rounds], axis=0).tolist()
        append_line(
            Path("result.jsonl"),
            speedup=sum(each["equal"] for each, _ in rounds) / sum(each["balanced"] for each, _ in rounds),
            idealSpeedup=sum(speeds) / (2 * min(speeds)),
            settleSteps=median(settling),
            worstSettleSteps=max(settling),
            samplesMovedBySpike=median(moved),
            mostMovedBySpike=max(moved),
            costWhenEqual=median(each["balanced"] / each["equal"] for each in alike) - 1,
        )


def settle_steps(sizes: list[int]) -> int:
    final = median(sizes[-10:])
    return max((step + 1 for step, size in enumerate(sizes) if abs(size - final) > SETTLED * GLOBAL_BATCH), default=0)


@dataclass(frozen=True)
class Curve:
    """One model's measurements on the H100, joined by straight lines."""

    parameters: int
    batches: list[float]
    seconds: list[float]
    used_mib: list[float]

    def time(self, samples: Any) -> Any:
        return np.interp(samples, self.batches, self.seconds)


def read_curves(data: Path) -> list[Curve]:
    groups = defaultdict(list)
    with (data / "h100/memory.csv").open() as file:
        for row in csv.DictReader(file):
            groups[row["model"], row["precision"], row["checkpointing"]].append(row)
    columns = ("micro_batch", "step_seconds", "device_used_mib")
    return [
        Curve(int(rows[0]["parameters"]), *([float(row[column]) for row in rows] for column in columns))
        for rows in groups.values()
    ]


def replay(curve: Curve, global_batch: int, slowdown: float, seed: int = 0) -> dict[str, float]:
    """An H100 beside a GPU that takes `slowdown` times as long for any batch, with 2% noise."""
    noise, factors = np.random.default_rng(seed), np.array([1.0, slowdown])
    balancer, forecasters = Balancer(global_batch, 2, enabled=True), [SaturationForecaster() for _ in factors]
    seconds = []
    for _ in range(40):
        taken = curve.time(balancer.sizes) * factors
        seconds.append(taken.max())
        for forecaster, size, each in zip(forecasters, balancer.sizes, taken * noise.normal(1, 0.02, 2), strict=True):
            forecaster.observe(Timing(size, each))
        forecasts = [forecaster.forecast(size) for forecaster, size in zip(forecasters, balancer.sizes, strict=True)]
        balancer.update(np.array(forecasts), np.full(2, global_batch))
    splits = np.arange(1, global_batch)
    best = np.maximum(curve.time(splits), curve.time(global_batch - splits) * slowdown).min()
    return {
        "ofBest": best / fmean(seconds[-20:]),
        "ofBestAtStep10": best / seconds[10],
        "speedup": seconds[0] / fmean(seconds[-20:]),
    }


def memory_overruns(curves: list[Curve]) -> tuple[int, int]:
    """From each measured batch, does the limit rule out every larger one on a GPU just too small for it?"""
    cases = [
        batch_limit(int(small), CONTEXT_MIB + 12 * curve.parameters / 2**20, Memory(0, used, needed - 1)) >= large
        for curve in curves
        for (small, used), (large, needed) in itertools.combinations(zip(curve.batches, curve.used_mib, strict=True), 2)
        if needed > used
    ]
    return sum(cases), len(cases)


def gpu_rule(data: Path) -> dict[str, float]:
    curves = read_curves(data)
    runs = [
        replay(curve, int(global_batch), slowdown)
        for curve in curves
        for global_batch in curve.batches
        for slowdown in (1, 1.5, 3)
        if global_batch >= 16
    ]
    overruns, cases = memory_overruns(curves)
    return {
        "cases": len(runs),
        "meanOfBest": fmean(run["ofBest"] for run in runs),
        "worstOfBest": min(run["ofBest"] for run in runs),
        "worstOfBestAtStep10": min(run["ofBestAtStep10"] for run in runs),
        "worstSpeedup": min(run["speedup"] for run in runs),
        "memoryCases": cases,
        "memoryOverruns": overruns,
    }


def measure(data: Path) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch, Workers(Path(scratch)) as workers:
        finish(workers.gang(contend, 2), seconds=1800)
        (result,) = read_lines(Path(scratch, "result.jsonl"))
    harness.table("CPU workers, against plain DDP with equal batches", [result])
    replayed = gpu_rule(data)
    harness.table("The GPU rule on H100 curves (simulated), against the best split", [replayed])
    return {**result, "gpuRule": replayed}


if __name__ == "__main__":
    harness.run(measure, __doc__)
