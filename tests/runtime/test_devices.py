"""What the runtime asks of CUDA, against stand-ins for its calls: no test here runs on a GPU."""

import os
import platform
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock, create_autospec

import pytest
import torch

from rota_runtime import RotaError, devices
from rota_runtime.balance.meter import Meter
from rota_runtime.devices import MIB
from rota_runtime.gang import Gang

GPU = torch.device("cuda", 1)


@pytest.fixture
def cuda(monkeypatch):
    answers = {
        "is_available": True,
        "set_device": None,
        "set_per_process_memory_fraction": None,
        "get_device_properties": SimpleNamespace(total_memory=40_000 * MIB),
        "memory_allocated": 3200 * MIB,
        "max_memory_reserved": 5200 * MIB,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, create_autospec(getattr(torch.cuda, name), return_value=answer))
    monkeypatch.setattr(torch.cuda, "Event", lambda **_: Mock(query=lambda: True, elapsed_time=lambda _end: 50.0))
    monkeypatch.setenv("LOCAL_RANK", "1")
    return torch.cuda


def test_each_process_takes_its_gpu_and_caps_it_below_the_limit(cuda, monkeypatch):
    assert devices.claim_device() == GPU
    cuda.set_device.assert_called_once_with(GPU)
    cuda.set_per_process_memory_fraction.assert_not_called()
    monkeypatch.setenv("ROTA_GPU_MEMORY_LIMIT_MIB", "10800")
    devices.claim_device()
    cuda.set_per_process_memory_fraction.assert_called_once_with(0.25, GPU)
    monkeypatch.setenv("ROTA_GPU_MEMORY_LIMIT_MIB", "500")
    with pytest.raises(RotaError, match="leaves nothing"):
        devices.claim_device()


def test_a_pod_without_gpus_leaves_its_nodes_alone(cuda, monkeypatch):
    monkeypatch.setenv("ROTA_GPUS", "0")
    assert devices.claim_device().type == "cpu"


def test_gpus_talk_over_nccl_and_messages_over_gloo(monkeypatch):
    initialise = Mock(side_effect=InterruptedError)
    monkeypatch.setattr(torch.distributed, "init_process_group", initialise)
    with pytest.raises(InterruptedError):
        Gang(GPU).join_launched(needs_group=True)
    assert torch.distributed.BackendConfig(initialise.call_args.args[0]).device_backend_map == {
        "cpu": "gloo",
        "cuda": "nccl",
    }


@pytest.mark.parametrize(
    ("variables", "limit"),
    [({}, 150), ({"ROTA_GPU_MEMORY_MIB": "14000"}, 30), ({"ROTA_GPU_MEMORY_LIMIT_MIB": "10000"}, 22)],
)
def test_a_gpus_batch_limit_follows_its_memory_the_stated_need_and_the_cap(cuda, monkeypatch, variables, limit):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    meter = Meter(GPU)
    for _ in range(3):
        meter.begin(10, timed=True)
        meter.end()
    forecast, reported = meter.report(10)
    assert (forecast.seconds, reported) == (0.05, limit)


def test_importing_the_package_does_not_import_torch():
    subprocess.run([sys.executable, "-c", "import rota_runtime, sys; assert 'torch' not in sys.modules"], check=True)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is told to")
def test_a_cpu_worker_keeps_the_memory_that_a_step_frees():
    script = """
import psutil, torch
from rota_runtime import devices
devices.claim_device()
activations = [torch.ones(2**20) for _ in range(50)]
held = psutil.Process().memory_info().rss
del activations
assert held - psutil.Process().memory_info().rss < 20 * 2**20
"""
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"ROTA_GPUS": "0"})
