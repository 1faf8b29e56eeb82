"""One model's training step, in plain DDP and under the runtime, for benchmarks that time the two side by side.

Run by torchrun with a width, it trains until stopped and logs when each step ends.
"""

import itertools
import os
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import rota_runtime as rota
from benchmarks.gangs import append_line

WIDTH, LENGTH, CLASSES = 96, 64, 32

Batch = list[torch.Tensor]
Step = Callable[[], None]


def build(width: int = WIDTH) -> nn.Module:
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True) for _ in range(2)]
    return nn.Sequential(nn.Embedding(CLASSES, width), nn.Sequential(*layers), nn.Linear(width, CLASSES))


def tokens(length: int = LENGTH) -> TensorDataset:
    drawn = torch.randint(CLASSES, (8192, length), generator=torch.Generator().manual_seed(0))
    return TensorDataset(drawn, drawn.roll(1, 1))


def loss(model: nn.Module, batch: Batch) -> torch.Tensor:
    return nn.functional.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())


def own_core(rank: int) -> None:
    """Pin this process and the threads that it will start."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[rank % len(cores)]})


def plain_step(global_batch: int) -> Step:
    """DDP at its best: equal batches, and gradients that live in its buckets."""
    model = nn.parallel.DistributedDataParallel(build(), gradient_as_bucket_view=True)
    optimizer, dataset = torch.optim.AdamW(model.parameters()), tokens()
    sampler: DistributedSampler[Batch] = DistributedSampler(dataset)
    loader = DataLoader(dataset, global_batch // dist.get_world_size(), sampler=sampler, drop_last=True)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))

    def step() -> None:
        loss(model, next(batches)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def runtime_step(global_batch: int, *, balance: bool = True, by_tokens: bool = False) -> tuple[Step, rota.Job]:
    model = build()
    job = rota.Job(model, global_batch, balance=balance, checkpoint_dir=uuid.uuid4().hex)
    optimizer = torch.optim.AdamW(model.parameters())
    batches = job.batches(tokens(), sys.maxsize, optimizer)
    weight = (lambda batch: (batch[1] >= 0).sum()) if by_tokens else None

    def step() -> None:
        job.backward(loss, next(batches), weight=weight)
        optimizer.step()
        optimizer.zero_grad()

    return step, job


def take_turns(steps: dict[str, Step], rounds: int, block: int = 5) -> Iterator[dict[str, float]]:
    """Each round's mean seconds a step. Short turns, in alternating order, cancel the machine's drift."""
    for number in range(rounds):
        seconds = {}
        for name in list(steps)[:: 1 if number % 2 else -1]:
            steps[name]()  # Untimed: it refills the caches.
            began = time.perf_counter()
            for _ in range(block):
                steps[name]()
            seconds[name] = (time.perf_counter() - began) / block
        yield seconds


def _train_until_stopped(width: int) -> None:
    model = build(width)
    job = rota.Job(model, 4)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for batch in job.batches(tokens(8), sys.maxsize, optimizer):
        job.backward(loss, batch)
        optimizer.step()
        optimizer.zero_grad()
        if job.rank == 0:
            append_line(Path("steps.jsonl"), step=job.step, size=job.world_size, time=time.time())


if __name__ == "__main__":
    _train_until_stopped(int(sys.argv[1]))
