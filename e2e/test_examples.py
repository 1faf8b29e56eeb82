"""The demo and the examples, as a newcomer runs them."""

import os
import re
import subprocess
import sys
from pathlib import Path

from rota_cli.sandbox.bundled import EXAMPLES


def run_demo(folder, *options):
    command = [Path(sys.executable).with_name("rota"), "demo", "--pause=0", *options]
    env = os.environ | {"TMPDIR": str(folder)}
    demo = subprocess.run(command, capture_output=True, text=True, cwd=folder, env=env)
    assert demo.returncode == 0, demo.stderr
    return demo.stdout


def test_the_demo_tells_its_story_and_cleans_up(tmp_path):
    told = run_demo(tmp_path, "--svg=demo.svg")
    for line in (
        "nodes are virtual",
        "gpt2 gets 8 x H100, vit gets 4 x A100, resnet gets 1 x V100.",
        "shrinks to 4 x H100",
        "grows back to 8 x H100",
        "resumes on 4 x H100. Retries used: 0.",
    ):
        assert line in told
    assert "\x1b" not in told
    assert [file.name for file in tmp_path.iterdir()] == ["demo.svg"]


def test_the_training_demo_resizes_twice_with_its_loss_unbroken(tmp_path):
    told = run_demo(tmp_path, "--training")
    story = re.search(r"grows to 2 GPUs.*shrinks to 1 GPU.*losses differ by at most (\S+)\.\n", told, re.DOTALL)
    assert story and float(story[1]) < 1e-5, told
    assert not list(tmp_path.glob("rota-demo-*"))


def test_the_example_jobs_run(cluster):
    cluster.add_nodes("A100=4x8,V100=1x4")
    jobs = ("minimal", "fixed-size", "elastic")
    cluster.kubectl("apply", *(f"--filename={EXAMPLES / job}.yaml" for job in jobs))
    for job in jobs:
        cluster.wait_condition(job, "Running")
