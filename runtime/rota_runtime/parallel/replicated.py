"""Plain data parallelism with accumulation: the plan whose replicas may differ in batch size, and come and go."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from rota_runtime.gang import Gang
from rota_runtime.parallel.engine import Engine, Loss, Pass, score, weighted


class _Scored(nn.Module):
    """DDP wraps this, so that the loss function gets the script's own model."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.model = model
        self._device = device

    def forward(self, loss: Loss, batch: Any) -> torch.Tensor:
        return score(self.model, loss, batch, self._device)


class Replicated(Engine):
    def __init__(self, model: nn.Module, gang: Gang, on_computed: Callable[[], None], *, find_unused: bool) -> None:
        """`on_computed` is called when this process's own gradients are ready, before it waits for the others'."""
        self.model = model.to(gang.device)
        self.device = gang.device
        self._gang = gang
        self._on_computed = on_computed
        self._find_unused = find_unused
        self._scored = _Scored(model, gang.device)
        self._ddp: DistributedDataParallel | None = None
        self.regroup()

    def regroup(self) -> None:
        """Follow the gang into its new process group."""
        self.replica, self.replicas = self._gang.rank, self._gang.size
        if self._ddp is not None:
            self._ddp._remove_autograd_hooks()
        self._ddp = None

    def micro_batch_count(self, wanted: int, sizes: list[int]) -> int:
        return min(wanted, sizes[self.replica])

    def backward(self, work: Pass) -> torch.Tensor:
        if self._ddp is None and self.replicas > 1:  # Made late, so that a script may freeze layers after Job().
            self._ddp = DistributedDataParallel(
                self._scored, init_sync=False, gradient_as_bucket_view=True, find_unused_parameters=self._find_unused
            )
        total = torch.zeros((), device=self.device)
        summing = None
        for index, batch in enumerate(work.micro_batches):
            last = index == len(work.micro_batches) - 1
            with nullcontext() if last or self._ddp is None else self._ddp.no_sync():
                part = weighted((self._ddp or self._scored)(work.loss, batch), work.fractions()[index])
                total += part.detach()
                if last and self._ddp is not None:
                    summing = dist.all_reduce(total, async_op=True)
                    part.register_hook(self._note_end_of_backward)
                work.scale(part * self.replicas).backward()  # DDP averages, and the sum is wanted.
        if summing is not None:
            summing.wait()
        return total

    def clip(self, max_norm: float) -> torch.Tensor:
        return nn.utils.clip_grad_norm_(self.model.parameters(), max_norm)

    def _note_end_of_backward(self, _gradient: torch.Tensor) -> None:
        # The engine runs callbacks in order, and DDP queues its wait for the all-reduce later than this.
        torch.autograd.Variable._execution_engine.queue_callback(self._on_computed)
