"""The demo and the examples, as a newcomer runs them."""

import os
import subprocess
import sys
from pathlib import Path

from rota_cli.sandbox.bundled import EXAMPLES


def test_the_demo_tells_its_story_and_cleans_up(tmp_path):
    command = [Path(sys.executable).with_name("rota"), "demo", "--pause=0", "--svg=demo.svg"]
    env = os.environ | {"TMPDIR": str(tmp_path)}
    demo = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=env)
    assert demo.returncode == 0, demo.stderr
    for line in (
        "nodes are virtual",
        "gpt2 gets 8 x H100, vit gets 4 x A100, resnet gets 1 x V100.",
        "shrinks to 4 x H100",
        "grows back to 8 x H100",
        "resumes on 4 x H100. Retries used: 0.",
    ):
        assert line in demo.stdout
    assert "\x1b" not in demo.stdout
    assert [file.name for file in tmp_path.iterdir()] == ["demo.svg"]


def test_the_example_jobs_run(cluster):
    cluster.add_nodes("A100=4x8,V100=1x4")
    jobs = ("minimal", "fixed-size", "elastic")
    cluster.kubectl("apply", *(f"--filename={EXAMPLES / job}.yaml" for job in jobs))
    for job in jobs:
        cluster.wait_condition(job, "Running")
