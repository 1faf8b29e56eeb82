"""Plain DistributedDataParallel on CPUs, with nothing from rota. It saves on SIGTERM and resumes.

Rank 0 adds a line for each step to a journal beside the checkpoint, and training ends when a file `finish` appears.
"""

import json
import os
import signal
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

FOLDER = Path("/checkpoints")
CHECKPOINT = FOLDER / "state.pt"
GLOBAL_BATCH = 64

terminated = threading.Event()
signal.signal(signal.SIGTERM, lambda *_: terminated.set())
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
hosts = [None] * size
dist.all_gather_object(hosts, os.environ["NODE"])

torch.manual_seed(0)
truth, model, step = torch.randn(16, 1), torch.nn.Linear(16, 1), 0
if CHECKPOINT.exists():
    weights, step = torch.load(CHECKPOINT)
    model.load_state_dict(weights)
parallel = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(parallel.parameters(), lr=0.1)

while True:
    stopping = torch.tensor(int(terminated.is_set() or (FOLDER / "finish").exists()))
    dist.all_reduce(stopping)
    if stopping:
        break
    inputs = torch.randn(GLOBAL_BATCH, 16, generator=torch.Generator().manual_seed(step))[rank::size]
    loss = torch.nn.functional.mse_loss(parallel(inputs), inputs @ truth)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    step += 1
    if rank == 0:
        with (FOLDER / "journal").open("a") as journal:
            print(json.dumps({"step": step, "nodes": hosts, "loss": loss.item()}), file=journal)
    time.sleep(0.2)

if rank == 0:
    torch.save((model.state_dict(), step), CHECKPOINT.with_suffix(".new"))
    CHECKPOINT.with_suffix(".new").replace(CHECKPOINT)
dist.destroy_process_group()
