"""`rota demo --training`: a small transformer really trains, is resized twice, and its loss goes on unbroken."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

from rich.text import Text

from rota_cli.demo.stage import Stage
from rota_cli.errors import UserError
from rota_cli.sandbox.api import Object
from rota_cli.sandbox.bundled import EXAMPLES
from rota_cli.sandbox.processes import base_environment

NODES = "A100=1x1"
PREFACE = (
    "Kubernetes, rota and the training are real. The nodes are virtual: each GPU is\n"
    "one process on this machine's CPU, slowed down to leave time to watch."
)
FOLDER = EXAMPLES / "training"
_JOB = "sorter"
_BARS = "▁▂▃▄▅▆▇█"
_CURVE_WIDTH = 64
_STEPS_A_SCENE = 10


class Step(NamedTuple):
    step: int
    loss: float
    processes: int


def read_steps(file: Path) -> list[Step]:
    """What train.py has written with `--losses`, but for a line that it is still writing."""
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [Step(**json.loads(line)) for line in lines]


def tell(stage: Stage) -> None:
    losses = stage.sandbox.folder.volumes / "default" / _JOB / "losses.jsonl"
    stage.footer = partial(_curve, losses)

    def train_on(processes: int) -> int:
        """Returns the first step at that size."""
        earlier = len(read_steps(losses))

        def fresh() -> list[Step]:
            return [step for step in read_steps(losses)[earlier:] if step.processes == processes]

        stage.until(f"steps on {processes} GPUs", lambda _: len(fresh()) >= _STEPS_A_SCENE)
        return fresh()[0].step

    stage.announce("A transformer learns to sort digits. It can use 2 GPUs; there is 1.")
    stage.submit(FOLDER / "job.yaml", _slow_down)
    train_on(1)
    stage.report("It trains on 1 GPU.")

    stage.announce("A second node joins.")
    stage.sandbox.add_nodes(NODES)
    stage.report(f"It saves, grows to 2 GPUs and goes on with step {train_on(2)}.")

    stage.announce("Another job needs a GPU.")
    stage.submit(EXAMPLES / "demo" / "resnet.yaml", _leave_to_the_image)
    stage.report(f"It shrinks to 1 GPU and goes on with step {train_on(1)}.")

    stage.announce("It is suspended. One process repeats its steps without a break.")
    stage.sandbox.api.patch("TrainingJob", _JOB, {"spec": {"suspend": True}}, "default")
    stage.until("the job to stop", lambda view: view.jobs[_JOB].phase == "Suspended")
    resized = read_steps(losses)
    unbroken = train_alone(resized[-1].step, stage.sandbox.folder.state)
    if [step.step for step in resized] != [step.step for step in unbroken]:
        raise UserError("the resized run repeated or skipped steps", f"See {losses}")
    difference = max(abs(ours.loss - theirs.loss) for ours, theirs in zip(resized, unbroken, strict=True))
    stage.report(f"Over {len(resized)} steps, the two runs' losses differ by at most {difference:.1e}.")


def train_alone(steps: int, folder: Path, script: Path = FOLDER / "train.py") -> list[Step]:
    losses = folder / "losses.jsonl"
    env = base_environment() | {"ROTA_CHECKPOINT_DIR": str(folder / "checkpoints"), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, str(script), f"--steps={steps}", f"--losses={losses}"]
    done = subprocess.run(command, env=env | {"OMP_NUM_THREADS": "1"}, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise UserError(f"{script} failed: {done.stderr[-300:]}")
    return read_steps(losses)


def _slow_down(manifest: Object) -> None:
    if manifest["kind"] == "TrainingJob":
        manifest["spec"]["template"]["spec"]["containers"][0]["command"].append("--step-seconds=0.4")


def _leave_to_the_image(manifest: Object) -> None:
    """The sandbox plays a pod that has no command."""
    del manifest["spec"]["template"]["spec"]["containers"][0]["command"]


def _curve(losses: Path) -> Text:
    steps = read_steps(losses)
    if not steps:
        return Text()
    highest = max(step.loss for step in steps)
    shown = steps[:: -(-len(steps) // _CURVE_WIDTH)]
    bars = ((_BARS[round(step.loss / highest * 7)], "cyan" if step.processes == 1 else "yellow") for step in shown)
    sizes = "".join(str(step.processes) for step in shown)
    return Text.assemble("\nloss  ", *bars, f"  {steps[-1].loss:.4f}\nGPUs  ", (sizes, "dim"))
