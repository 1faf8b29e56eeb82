import importlib
import textwrap

import pytest

from rota_runtime.probe.runs import probe

PREAMBLE = """
import copy, os, torch
from torch import nn
from torch.nn import functional as F

def mlp():
    return nn.Sequential(nn.Linear(1024, 4096), nn.ReLU(), nn.Linear(4096, 1024))

def batch(*size):
    return torch.randn(size or (64, 1024), device="cuda")

def train(model, loss, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    for _ in range(100):
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()
"""
WEIGHTS_MIB = 32  # of mlp()


@pytest.fixture(scope="session", autouse=True)
def imported_once():
    """Each run is a fork of this process, and every optimiser imports this."""
    importlib.import_module("torch._dynamo")


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def write(*parts):
        path = tmp_path / "train.py"
        path.write_text(PREAMBLE + "\n".join(map(textwrap.dedent, parts)))
        return path

    return write


@pytest.fixture
def run(script):
    return lambda *parts: probe(script(*parts), [], timeout_seconds=200)
