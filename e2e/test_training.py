"""Real training through TrainingJob, operator and torchrun: resizes leave no trace in the loss or the samples."""

import itertools
from collections import Counter

import pytest

from rota_cli.demo.training import FOLDER, read_steps, train_alone
from rota_cli.documents import read_documents

SAMPLES, BATCH = 4096, 48
RECORDER = f"""
import os, pathlib, sys, torch
sys.path.insert(0, {str(FOLDER)!r})
import train

def recorded(model, digits, loss=train.sorting_loss):
    if torch.is_grad_enabled():
        with pathlib.Path(os.environ["ROTA_CHECKPOINT_DIR"]).with_name(f"samples-{{os.getpid()}}").open("a") as file:
            file.writelines(f"{{sample}}\\n" for sample in digits.tolist())
    return loss(model, digits)

train.sorting_loss = recorded
train.main()
"""


@pytest.fixture(scope="module")
def sandbox(start_sandbox):
    with start_sandbox("config.restartSeconds=1", run_pods=True) as own:
        yield own


def samples(folder):
    return Counter(line for file in folder.glob("samples-*") for line in file.read_text().splitlines())


def test_a_resized_job_trains_as_one_uninterrupted_process_does(cluster, tmp_path):
    script = tmp_path / "recorder.py"
    script.write_text(RECORDER)
    job, claim = read_documents(FOLDER / "job.yaml")
    command = job["spec"]["template"]["spec"]["containers"][0]["command"]
    command[1:2] = [str(script), "--step-seconds=0.3"]
    volume = cluster.sandbox.folder.volumes / cluster.namespace / "sorter"

    def steps():
        return read_steps(volume / "losses.jsonl")

    def train_on(processes):
        cluster.wait_for(lambda: [step.processes for step in steps()[-5:]] == [processes] * 5, timeout=180)

    cluster.add_nodes("A100=1x1")
    cluster.create(claim)
    cluster.create(job)
    train_on(1)
    (second,) = cluster.add_nodes("A100=1x1")
    train_on(2)

    # However slow this machine is, the last attempt has five steps left to do.
    cluster.patch("TrainingJob", "sorter", {"spec": {"suspend": True}})
    cluster.wait_for(lambda: cluster.status("sorter")["phase"] == "Suspended" and not cluster.pods("sorter"))
    cluster.remove_nodes(second)
    total = len(steps()) + 5
    cluster.patch("TrainingJob", "sorter", {"spec": {"suspend": False, "steps": total}})
    cluster.wait_condition("sorter", "Succeeded")

    resized, unbroken = steps(), train_alone(total, tmp_path, script)
    assert [step.step for step in resized] == list(range(1, total + 1))
    assert [size for size, _ in itertools.groupby(step.processes for step in resized)] == [1, 2, 1]
    assert [step.loss for step in resized] == pytest.approx([step.loss for step in unbroken], abs=1e-5, rel=0)
    assert samples(volume) == samples(tmp_path)
    assert samples(volume).total() == total * BATCH
    assert len(samples(volume)) >= min(total * BATCH, SAMPLES) - 1  # Two of the random samples may be alike.
    assert cluster.status("sorter").get("retries", 0) == 0
