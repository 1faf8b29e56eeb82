"""Train a small transformer to sort digits. It needs no download, and runs under any size and plan.

    python train.py
    torchrun --nproc-per-node 2 train.py
    ROTA_ZERO=3 ROTA_PIPELINE_PARALLEL=2 ROTA_ACCUMULATION=4 torchrun --nproc-per-node 4 train.py

Stop it with Ctrl-C and start it another way: the loss goes on as if nothing had happened.
"""

import argparse
import json
import os
import time
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

import rota_runtime as rota

DIGITS, WIDTH, HEAD_WIDTH, LAYERS = 8, 64, 16, 2
TENSOR_PLAN = {
    **dict.fromkeys(["*.query", "*.key", "*.value", "*.up"], "colwise"),
    **dict.fromkeys(["*.mix", "*.down"], "rowwise"),
}


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.feed_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.mix = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, hidden: Tensor) -> Tensor:
        normed = self.attention_norm(hidden)
        # The number of heads comes from the shape, because tensor parallelism gives each process some of them.
        query, key, value = (
            layer(normed).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(query, key, value)
        hidden = hidden + self.mix(attended.transpose(1, 2).flatten(2))
        return hidden + self.down(functional.gelu(self.up(self.feed_norm(hidden))))


class Sorter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.digits, self.places = nn.Embedding(10, WIDTH), nn.Embedding(DIGITS, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 10)

    def forward(self, digits: Tensor) -> Tensor:
        hidden = self.digits(digits) + self.places.weight
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(self.norm(hidden))


def sorting_loss(model: nn.Module, digits: Tensor) -> Tensor:
    return functional.cross_entropy(model(digits).flatten(0, 1), digits.sort().values.flatten())


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train a small transformer to sort digits.")
    parser.add_argument("--steps", type=int, default=os.environ.get("ROTA_STEPS", 300))
    parser.add_argument("--global-batch", type=int, default=48)
    parser.add_argument("--optimizer", choices=["adamw", "sgd"], default="adamw")
    parser.add_argument("--step-seconds", type=float, default=0, help="pause in each step, divided among the processes")
    parser.add_argument("--save-every-steps", type=int)
    parser.add_argument("--log-every", type=int, default=10)
    parser.add_argument("--losses", type=Path, help="append one line of JSON to this file for every step")
    return parser.parse_args()


def main() -> None:
    given = options()
    torch.manual_seed(0)
    training, held_out = torch.randint(10, (4096 + 256, DIGITS)).split(4096)
    model = Sorter()

    job = rota.Job(model, given.global_batch, tensor_plan=TENSOR_PLAN, save_every_steps=given.save_every_steps)
    if given.optimizer == "adamw":
        optimizer: torch.optim.Optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    else:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=20)

    for batch in job.batches(training, given.steps, optimizer, schedule):
        loss = job.backward(sorting_loss, batch)
        job.clip_grad_norm_(1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

        step = job.step + 1
        if job.rank == 0 and step % given.log_every == 0:
            print(f"step {step} loss {loss:.6f} processes {job.world_size}", flush=True)
        if job.rank == 0 and given.losses:
            with given.losses.open("a") as losses:
                print(json.dumps({"step": step, "loss": loss.item(), "processes": job.world_size}), file=losses)
        time.sleep(given.step_seconds / job.world_size)

    held_out_loss = job.evaluate(sorting_loss, held_out)
    if job.rank == 0:
        print(f"finished: held-out loss {held_out_loss:.6f}", flush=True)


if __name__ == "__main__":
    main()
