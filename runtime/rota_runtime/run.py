"""A run's life between steps, whatever loop drives it: resuming, reporting, saving and stopping."""

import pickle
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import psutil
import torch

from rota_runtime import environment, location
from rota_runtime.checkpoints import Checkpoints, Manifest
from rota_runtime.errors import STOPPED, RotaError
from rota_runtime.gang import Gang
from rota_runtime.log import log
from rota_runtime.progress import Progress
from rota_runtime.samples import Order, reseed
from rota_runtime.state import State
from rota_runtime.stopping import StopSignal

SAVE_SECONDS = 300.0


@dataclass(frozen=True)
class Saving:
    folder: Path | None
    every_seconds: float
    every_steps: int | None


class Run:
    def __init__(self, gang: Gang, state: State, model: str, order: Order, steps: int, saving: Saving) -> None:
        self.state = state
        self.order = order
        self.steps = steps
        self.stop_signal = StopSignal()
        self.progress = Progress(gang.device, steps)
        self._gang = gang
        self._saving = saving
        self._checkpoints = Checkpoints(saving.folder) if saving.folder else None
        self._saved_step = 0
        self._saved_at = time.monotonic()
        self._identity = {
            "model": model,
            "globalBatch": order.global_batch,
            "samples": order.samples,
            "shuffle": order.shuffle,
            "optimizers": [type(optimizer).__name__ for optimizer in state.optimizers],
            "otherParts": len(state.others),
        }
        self._learning_rates = [
            float(group.get("initial_lr", group.get("lr")) or 0)
            for each in state.optimizers
            for group in each.param_groups
        ]

    @property
    def step(self) -> int:
        """Optimiser steps completed."""
        return self.progress.step

    def resume(self) -> None:
        """Start from rank 0's newest checkpoint if there is one, else from step 0 with rank 0's seed."""
        self._agree()
        if self._checkpoints is not None:
            location.require_shared(self._checkpoints.folder, self._gang)
            if self._gang.rank == 0:
                self._checkpoints.discard_partial()
            if saved := self._gang.share(self._checkpoints.steps()):
                self._load(self._checkpoints, saved[-1])
            elif self._gang.rank == 0:
                log.info("starting at step 0; checkpoints go to %s", self._checkpoints.folder)
                location.mention_earlier_runs(self._checkpoints.folder)
        self.progress.serve()

    def hand_over(self, *, receiving: bool) -> None:
        """Bring a live resize's newcomers to where rank 0 is."""
        self._agree()
        self.state.hand_over(self._gang, receiving=receiving)

    def reseed(self, part: range) -> None:
        """Make the step's randomness, such as dropout, the same whether or not the run was restarted."""
        reseed(self.order.seed, self.step)  # Replicas must take the same random branches,
        own = hash((self.order.seed, self.step, part.start, 1)) % 2**32  # but not drop the same activations.
        (torch.cuda if self._gang.device.type == "cuda" else torch.default_generator).manual_seed(own)

    def complete_step(self) -> None:
        self.progress.step += 1
        if self.step == 1 and self._checkpoints is not None:
            self.state.tensors()  # A state that can't be saved should fail now, with nothing to lose.
            pickle.dumps(self.state.objects())

    def save_is_due(self, step: int) -> bool:
        """By this process's clock: the gang saves when any of its processes says so."""
        every_steps = self._saving.every_steps
        return time.monotonic() - self._saved_at >= self._saving.every_seconds or bool(
            every_steps and step % every_steps == 0
        )

    def save(self) -> None:
        if self._checkpoints is not None and self.step != self._saved_step:
            self._checkpoints.save(self._manifest(), self.state, self._gang)
        self._saved_step, self._saved_at = self.step, time.monotonic()

    def finish(self) -> None:
        """Save the last step. A pod that is about to be killed leaves the script's ending to the next attempt."""
        self.save()
        if self._gang.exchange([self.stop_signal.received])().any():
            self.stop()

    def stop(self) -> NoReturn:
        """Save and exit, so that what the script does after its last step does not run."""
        self.save()
        if self._gang.rank == 0:
            log.info("stopped at step %d%s", self.step, ", which is saved" if self._checkpoints else "")
        raise SystemExit(STOPPED)

    @contextmanager
    def rescuing(self, state_is_whole: bool) -> Iterator[None]:
        """If a peer's death breaks the block, save the last completed step alone before failing."""
        try:
            yield
        except RuntimeError:
            unsaved = state_is_whole and self._checkpoints if self.step != self._saved_step else None
            if unsaved and unsaved.rescue(self._manifest(), self.state):
                log.info("step %d is saved", self.step)
            raise

    def _agree(self) -> None:
        ours = (self._identity, self.order.seed, self.steps, self.step, self._checkpoints)
        last_save = (self._saved_step, time.monotonic() - self._saved_at)
        theirs, (self._saved_step, seconds_ago) = self._gang.share((ours, last_save))
        identity, seed, self.steps, self.progress.step, self._checkpoints = theirs
        self._require_same(identity, "rank 0", "every worker must run the same script on the same data")
        self.order = replace(self.order, seed=seed)
        self._saved_at = time.monotonic() - seconds_ago

    def _load(self, checkpoints: Checkpoints, step: int) -> None:
        manifest, path = checkpoints.manifest(step), checkpoints.path(step)
        advice = "it is another run's. Give this one its own checkpoint folder, or a name in ROTA_RUN"
        self._require_same(manifest["identity"], str(path), advice)
        if manifest["learningRates"] != self._learning_rates:
            # Only a folder that was named for the job is known to be the job's.
            if environment.text("ROTA_JOB_UID") is None and environment.text("ROTA_RUN") is None:
                raise RotaError(f"{path} began with the learning rates {manifest['learningRates']}: {advice}")
            log.warning("the checkpoint's learning rates replace the script's")
        checkpoints.load(step, self.state)
        self.order = replace(self.order, seed=manifest["seed"])
        self.progress.step = self._saved_step = step
        self.progress.stall_seconds["restart"] = time.time() - _launched_at()
        if self._gang.rank == 0:
            log.info("resumed at step %d from %s", step, path)

    def _require_same(self, theirs: dict[str, Any], source: str, advice: str) -> None:
        for key, value in theirs.items():
            if self._identity[key] != value:
                raise RotaError(f"{source} has {key} {value}, but this process has {self._identity[key]}: {advice}")

    def _manifest(self) -> Manifest:
        return {
            "step": self.step,
            "seed": self.order.seed,
            "identity": self._identity,
            "learningRates": self._learning_rates,
        }


def _launched_at() -> float:
    """When torchrun started, or this process if it has no launcher."""
    process = psutil.Process()
    launcher = process.parent() if environment.text("TORCHELASTIC_RUN_ID") else None
    return (launcher or process).create_time()
