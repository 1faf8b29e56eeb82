"""An elastic script without rota's runtime: accelerate, the ROTA_* variables, and the duties that come with them.

torchrun --nproc-per-node 2 with_accelerate.py
"""

import os
import signal
import sys
from contextlib import nullcontext
from pathlib import Path

import torch
from accelerate import Accelerator
from prometheus_client import Gauge, start_http_server

GLOBAL_BATCH = 48
STEPS = int(os.environ.get("ROTA_STEPS", 200))
ACCUMULATION = int(os.environ.get("ROTA_ACCUMULATION", 1))
CHECKPOINT = Path(os.environ.get("ROTA_CHECKPOINT_DIR", "checkpoints"), os.environ.get("ROTA_JOB_UID", ""), "last.pt")

accelerator = Accelerator(cpu=not torch.cuda.is_available())
torch.manual_seed(0)
inputs = torch.randn(4800, 16)
targets = inputs.sin().sum(1, keepdim=True)
network = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
model, optimizer = accelerator.prepare(network, torch.optim.SGD(network.parameters(), lr=0.01, momentum=0.9))

step = 0
if CHECKPOINT.exists():
    step, weights, moments = torch.load(CHECKPOINT, map_location="cpu")
    network.load_state_dict(weights)
    optimizer.load_state_dict(moments)

if accelerator.is_main_process and "ROTA_PROGRESS_PORT" in os.environ:
    start_http_server(int(os.environ["ROTA_PROGRESS_PORT"]), os.environ["ROTA_POD_IP"])
    Gauge("rota_steps_completed", "Optimiser steps done").set_function(lambda: step)
signals: list[int] = []
signal.signal(signal.SIGTERM, lambda number, _frame: signals.append(number))

while step < STEPS:
    # The samples depend on the step alone, so they are the same at any size.
    samples = torch.arange(step * GLOBAL_BATCH, (step + 1) * GLOBAL_BATCH) % len(inputs)
    parts = samples.tensor_split(accelerator.num_processes)[accelerator.process_index].tensor_split(ACCUMULATION)
    for part in parts:
        with nullcontext() if part is parts[-1] else accelerator.no_sync(model):
            errors = model(inputs[part].to(accelerator.device)) - targets[part].to(accelerator.device)
            accelerator.backward(errors.square().sum() * accelerator.num_processes / GLOBAL_BATCH)
    optimizer.step()
    optimizer.zero_grad()
    step += 1

    # Pods are not signalled at the same instant, so the processes vote.
    stopping = bool(accelerator.reduce(torch.tensor(len(signals), device=accelerator.device), "sum"))
    if stopping or step % 100 == 0:
        if accelerator.is_main_process:
            CHECKPOINT.parent.mkdir(parents=True, exist_ok=True)
            torch.save((step, network.state_dict(), optimizer.state_dict()), CHECKPOINT.with_suffix(".partial"))
            CHECKPOINT.with_suffix(".partial").replace(CHECKPOINT)
        accelerator.wait_for_everyone()
    if stopping:
        sys.exit(143)

loss = (network(inputs.to(accelerator.device)).cpu() - targets).square().mean()
accelerator.print(f"finished: loss {loss:.6f}", flush=True)
accelerator.end_training()
