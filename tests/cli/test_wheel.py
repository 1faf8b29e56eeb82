"""The wheel has all that rota needs outside a checkout."""

import os
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = ("cli/rota_cli", "operator/rota_operator", "scheduler/rota_scheduler")


def test_the_wheel_has_every_source_file_and_finds_its_chart(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
        names = set(archive.namelist())
    homes = {ROOT / each: Path(each).name for each in PACKAGES}
    homes |= {ROOT / each: f"rota_cli/bundled/{each}" for each in ("crds", "examples", "helm")}
    for folder, home in homes.items():
        files = (file for file in folder.rglob("*") if file.is_file() and "__pycache__" not in file.parts)
        assert {f"{home}/{file.relative_to(folder)}" for file in files} <= names
    code = "from rota_cli.sandbox.bundled import CHART; print(CHART)"
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    chart = Path(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=env, text=True).strip())
    assert chart.is_relative_to(tmp_path) and (chart / "Chart.yaml").exists()


def test_the_runtime_asks_for_nothing_of_the_control_plane():
    needs = tomllib.loads((ROOT / "runtime/pyproject.toml").read_text())["project"]["dependencies"]
    assert not [each for each in needs if each.startswith(("rota", "ortools", "kopf", "kubernetes"))]
