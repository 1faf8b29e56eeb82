"""Plans that split the model: ZeRO and offload (FSDP2), tensor parallelism, pipelines, and any mix of them."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from rota_runtime.environment import Plan
from rota_runtime.errors import RotaError
from rota_runtime.gang import Gang
from rota_runtime.parallel import blocks
from rota_runtime.parallel.engine import Engine, Loss, Outcome, Pass, accumulate
from rota_runtime.parallel.pipeline import ClippingGuard, Pipeline
from rota_runtime.parallel.tensor import TensorParallel
from rota_runtime.state import Tensors


class Sharded(Engine):
    def __init__(
        self, model: nn.Module, gang: Gang, plan: Plan, stacks: list[blocks.Stack], styles: Mapping[str, str] | None
    ) -> None:
        self.model = model
        self.device = gang.device
        self.replicas = plan.replicas(gang.size)
        self._gang = gang
        self._plan = plan
        # Tensor parallelism talks the most, so it gets neighbouring ranks, which share a node.
        self._mesh = init_device_mesh(
            self.device.type, (plan.pipeline, self.replicas, plan.tensor), mesh_dim_names=("pipeline", "data", "tensor")
        )
        self.replica = self._mesh["data"].get_local_rank()
        self._tensor = TensorParallel(model, styles, plan.tensor) if plan.tensor > 1 else None
        self._pipeline = Pipeline(model, stacks, self._mesh["pipeline"], gang) if plan.pipeline > 1 else None
        self._root = self._pipeline.stage if self._pipeline else model
        if self._tensor:
            self._tensor.shard(self._mesh["tensor"])
        if plan.checkpointing:
            blocks.recompute(model, stacks)
        if plan.sharded:
            self._shard(stacks)
        else:
            model.to(self.device)
        if self._pipeline:
            self._pipeline.watch_output()
        self._reshard = [module for module in self._root.modules() if isinstance(module, FSDPModule)]
        self._guard = ClippingGuard(model) if self._pipeline else None

    def adapt(self, optimizer: Optimizer) -> None:
        if self._tensor:  # Kernels over many tensors raise on a mix of split and whole ones.
            for group in optimizer.param_groups:
                group.update({choice: False for choice in ("foreach", "fused") if choice in group})
        if self._guard:
            optimizer.register_step_pre_hook(self._guard.check)

    def micro_batch_count(self, wanted: int, sizes: list[int]) -> int:
        count = min(wanted, *sizes)  # FSDP hangs unless every replica runs as many.
        if not self._pipeline:
            return count
        if len(set(sizes)) > 1:
            raise RotaError(
                f"a pipeline needs a global batch that its {self.replicas} replicas divide, not {sum(sizes)}"
            )
        return next(equal for equal in range(count, sizes[0] + 1) if sizes[0] % equal == 0)

    def backward(self, work: Pass) -> Outcome:
        if self._tensor and not self._tensor.checked:
            self._tensor.check_forward(lambda: self.evaluate(work.loss, work.micro_batches[0]))
        self._release()
        copies = self._gang.size // self.replicas
        weight = work.total or float(self._gang.exchange([sum(work.weights) / copies])().sum()) or 1
        factor = self.replicas if self._plan.sharded else 1  # FSDP averages over the replicas, and the sum is wanted.
        fractions = [each * factor / weight for each in work.weights]
        total = self._pipeline.backward(work, fractions) if self._pipeline else self._accumulate(work, fractions)
        if self._pipeline:
            self._sum_gradients(self._pipeline.common_parameters(), "pipeline")
        if not self._plan.sharded:
            self._sum_gradients(list(self.model.parameters()), "data")
        if self._tensor and not self._tensor.checked:
            self._tensor.check_gradients()
        if self._guard:
            self._guard.note()
        dist.all_reduce(total)
        return Outcome(total / (factor * self._plan.tensor), self._gang.exchange(work.report()))

    def evaluate(self, loss: Loss, batch: Any) -> float:
        value = self._pipeline.evaluate(loss, batch) if self._pipeline else super().evaluate(loss, batch)
        self._release()
        return value

    def clip(self, max_norm: float) -> torch.Tensor:
        """Each process adds its gradients' squares, divided by the number of processes that hold the same values."""
        common = {id(parameter) for parameter in self._pipeline.common_parameters()} if self._pipeline else set()
        by_copies: dict[int, list[torch.Tensor]] = {}
        for parameter in self.model.parameters():
            if parameter.grad is not None:
                stages = 1 if id(parameter) in common else self._plan.pipeline
                copies = self._gang.size // (stages * _shards(parameter.grad))
                by_copies.setdefault(copies, []).append(_local(parameter.grad))
        squares = torch.zeros((), device=self.device)
        for copies, gradients in by_copies.items():
            squares += nn.utils.get_total_norm(gradients).float().to(self.device) ** 2 / copies
        dist.all_reduce(squares)
        norm = squares.sqrt()
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        for gradients in by_copies.values():
            torch._foreach_mul_(gradients, factor.to(gradients[0].device))
        if self._guard:
            self._guard.note()
        return norm

    def gather_stages(self, own: Tensors) -> list[Tensors]:
        stages = [own] * self._plan.pipeline
        if self._pipeline:
            dist.all_gather_object(stages, own, group=self._mesh["pipeline"].get_group())
        return stages

    def _shard(self, stacks: list[blocks.Stack]) -> None:
        offload = CPUOffloadPolicy(pin_memory=self.device.type == "cuda") if self._plan.offload else OffloadPolicy()
        tied = blocks.tied_parameters(self.model)
        held = {block: {id(parameter) for parameter in block.parameters()} for stack in stacks for block in stack}
        for unit in (*(block for block, ids in held.items() if ids and not ids & tied), self._root):
            unit.register_forward_hook(_without_views)
            fully_shard(
                unit, mesh=self._mesh["data"], reshard_after_forward=self._plan.zero == 3, offload_policy=offload
            )

    def _accumulate(self, work: Pass, fractions: list[float]) -> torch.Tensor:
        total = torch.zeros((), device=self.device)
        for index, fraction in enumerate(fractions):
            if isinstance(self.model, FSDPModule) and self._plan.zero != 3:  # ZeRO-2 gathers once a step.
                self.model.set_reshard_after_backward(index == len(fractions) - 1)
            total += accumulate(self.model, work, index, fraction, self.device)
        return total

    def _release(self) -> None:
        """After a forward pass alone, ZeRO-2 leaves the gathered parameters in the shards' place."""
        for module in self._reshard:
            module.reshard()

    def _sum_gradients(self, parameters: list[nn.Parameter], dimension: str) -> None:
        """A parameter that nobody used keeps no gradient, so the optimiser skips it as one process would."""
        mesh = self._mesh[dimension]
        if mesh.size() == 1 or not parameters:
            return
        users = torch.tensor([parameter.grad is not None for parameter in parameters], dtype=torch.int32)
        dist.all_reduce(users := users.to(self.device), group=mesh.get_group())
        pending = []
        for parameter, used in zip(parameters, users.tolist(), strict=True):
            if used:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                carried = _local(parameter.grad).to(self.device).contiguous()
                pending.append(
                    (parameter.grad, carried, dist.all_reduce(carried, group=mesh.get_group(), async_op=True))
                )
        for gradient, carried, summing in pending:
            summing.wait()
            _local(gradient).copy_(carried)


def whole(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy on the CPU, gathered from its shards."""
    carried = tensor.to(device)
    return (carried.full_tensor() if isinstance(carried, DTensor) else carried).to("cpu", copy=True)


def _without_views(_module: nn.Module, _arguments: object, output: Any) -> Any:
    """If the script changed a view in place, FSDP would silently miss the start of the backward pass."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor if tensor._base is None else tensor.clone(), output)


def _local(tensor: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _shards(tensor: torch.Tensor) -> int:
    if not isinstance(tensor, DTensor):
        return 1
    return math.prod(
        n for n, how in zip(tensor.device_mesh.shape, tensor.placements, strict=True) if not how.is_replicate()
    )
