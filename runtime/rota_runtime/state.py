"""The training state under names that no plan changes, for checkpoints and for handing to newcomers.

Tensors are `model/NAME`, `moduleN/NAME` and `optimizerN/KIND/FIELD/NAME`, where NAME is the unsharded model's.
torch's own `get_state_dict` is not used: on a fresh optimiser it takes a step, which changes the run.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from rota_runtime.errors import RotaError
from rota_runtime.gang import Gang

Tensors = dict[str, torch.Tensor]
Layout = Mapping[str, tuple[torch.Size, torch.dtype]]

_KERNEL_CHOICES = ("foreach", "fused", "capturable")
"""Optimiser settings that belong to this attempt's plan and device, not to the run."""


def named_tensors(module: nn.Module) -> Tensors:
    """Parameters and lasting buffers; a tied one under its first name."""
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for name, value in module.state_dict(keep_vars=True).items():
        if not isinstance(value, torch.Tensor):
            raise RotaError(f"the model's state must be tensors, but {name} is a {type(value).__name__}")
        found.setdefault(id(value), (name.replace("_orig_mod.", ""), value))  # torch.compile adds this prefix.
    return dict(found.values())


def fingerprint(model: nn.Module) -> str:
    """Of the names and shapes in a model to which no plan has been applied."""
    shapes = sorted((name, list(tensor.shape)) for name, tensor in named_tensors(model).items())
    return hashlib.sha256(repr(shapes).encode()).hexdigest()[:16]


class State:
    def __init__(self, model: nn.Module, parts: Sequence[Any]) -> None:
        for part in parts:
            if not (hasattr(part, "state_dict") and hasattr(part, "load_state_dict")):
                raise RotaError(f"a {type(part).__name__} can't be saved: it needs state_dict and load_state_dict")
        self.optimizers = [part for part in parts if isinstance(part, Optimizer)]
        modules = [part for part in parts if isinstance(part, nn.Module)]
        self._modules = {"model": model} | {f"module{index}": module for index, module in enumerate(modules)}
        self.others = [part for part in parts if not isinstance(part, Optimizer | nn.Module)]
        self._names = {id(tensor): name for name, tensor in named_tensors(model).items()}
        self._weights = {self._names[id(each)]: each for each in model.parameters() if id(each) in self._names}
        self._trainable = {name: each.requires_grad for name, each in self._weights.items()}
        self._room: Tensors = {}
        self._room_for = ""
        if not self.optimizers:
            raise RotaError("pass the optimiser to job.batches(), or a resume would lose its state")
        if any(id(parameter) not in self._names for each in self.optimizers for parameter in _parameters(each)):
            raise RotaError("the optimiser holds parameters that are not the model's: make it after rota.Job(model)")

    def tensors(self) -> Tensors:
        found = self._module_tensors()
        for index, optimizer in enumerate(self.optimizers):
            for parameter, fields in optimizer.state.items():
                if id(parameter) not in self._names:
                    raise RotaError(f"the optimiser's state must belong to parameters, not to {parameter!r}")
                for field, value in fields.items():
                    if value is not None:
                        kind, tensor = _as_tensor(field, value)
                        found[f"optimizer{index}/{kind}/{field}/{self._names[id(parameter)]}"] = tensor
        return found

    def objects(self, stages: Gang | None = None) -> dict[str, Any]:
        """Everything that is not a tensor of the model's or the optimisers'. Pass a gang that may split the model."""
        skipped = ("params", "param_names", *_KERNEL_CHOICES)
        groups = [
            [{key: value for key, value in group.items() if key not in skipped} for group in optimizer.param_groups]
            for optimizer in self.optimizers
        ]
        # A script that freezes or thaws a layer at some step does not do so again after that step.
        switched = {name: not was for name, was in self._trainable.items() if self._weights[name].requires_grad != was}
        if stages is not None:
            switched = {name: now for each in stages.gather(switched) for name, now in each.items()}
        objects = {"groups": groups, "others": [other.state_dict() for other in self.others]}
        return {**objects, "trainable": switched} if switched else objects

    def allocate(self, layout: Layout) -> Tensors:
        """Somewhere to read this process's part of a saved state into. The model's tensors are filled in place."""
        found = self._module_tensors()
        for key, (shape, saved_as) in layout.items():
            if key.startswith("optimizer"):
                _, kind, field, name = key.split("/", 3)
                parameter = found.get(f"model/{name}")
                if parameter is not None:  # Else it is another pipeline stage's.
                    like = kind == "tensor" and shape and shape == parameter.shape
                    # What had the parameter's precision keeps that, should the script now use another.
                    follows = kind == "tensor" and field != "step" and saved_as == layout[f"model/{name}"][1]
                    dtype = parameter.dtype if follows else saved_as
                    found[key] = torch.empty_like(parameter, dtype=dtype) if like else torch.empty(shape, dtype=dtype)
        return found

    def restore(self, tensors: Tensors, objects: Mapping[str, Any]) -> None:
        """Take over what was read into `allocate`'s tensors."""
        fields: dict[tuple[str, str], dict[str, Any]] = {}
        for key, tensor in tensors.items():
            if key.startswith("optimizer"):
                owner, kind, field, name = key.split("/", 3)
                fields.setdefault((owner, name), {})[field] = tensor.item() if kind == "number" else tensor
        for index, (optimizer, groups) in enumerate(zip(self.optimizers, objects["groups"], strict=True)):
            keys = [(f"optimizer{index}", self._names[id(parameter)]) for parameter in _parameters(optimizer)]
            fresh = optimizer.state_dict()["param_groups"]
            optimizer.load_state_dict(
                {
                    "state": {position: fields[key] for position, key in enumerate(keys) if key in fields},
                    "param_groups": [group | saved for group, saved in zip(fresh, groups, strict=True)],
                }
            )
            for parameter, place in zip(_parameters(optimizer), keys, strict=True):
                if place in fields:
                    _undo_casts(optimizer.state[parameter], fields[place])
        for name in objects.get("trainable", {}).keys() & self._weights.keys():
            self._weights[name].requires_grad_(objects["trainable"][name])
        for other, saved in zip(self.others, objects["others"], strict=True):
            other.load_state_dict(saved)

    def describe(self) -> str:
        """The tensors' names, shapes and types, as JSON."""
        tensors = self.tensors().items()
        return json.dumps({key: (each.shape, str(each.dtype).removeprefix("torch.")) for key, each in tensors})

    def make_room(self, description: str) -> None:
        """For a hand-over. Fresh memory takes longer to map than to fill, so a newcomer does this on the side."""
        if description != self._room_for:
            self._room.clear()
            fields = json.loads(description).items()
            self._room = self.allocate(
                {key: (torch.Size(shape), getattr(torch, name)) for key, (shape, name) in fields}
            )
            self._room_for = description
            for key, tensor in self._room.items():
                if key.startswith("optimizer"):
                    tensor.zero_()

    def hand_over(self, gang: Gang, *, receiving: bool) -> None:
        """Copy rank 0's state to the newcomers. The others take part in the broadcasts and keep what they have."""
        description, objects = gang.share((self.describe(), self.objects()))
        if receiving:
            self.make_room(description)
        tensors = self._room if receiving else self.tensors()
        gang.broadcast_tensors([tensors[key] for key in json.loads(description)])
        if receiving:
            self.restore(tensors, objects)
            self._room, self._room_for = {}, ""

    def _module_tensors(self) -> Tensors:
        return {
            f"{owner}/{name}": tensor.detach()
            for owner, module in self._modules.items()
            for name, tensor in named_tensors(module).items()
        }


def _parameters(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _undo_casts(loaded: dict[str, Any], saved: Mapping[str, Any]) -> None:
    """`load_state_dict` gives all but `step` the parameter's type, which would round float32 master weights."""
    for field, value in saved.items():
        cast = loaded.get(field)
        if field != "step" and isinstance(cast, torch.Tensor) and isinstance(value, torch.Tensor):
            loaded[field] = cast if cast.dtype == value.dtype else value.to(cast.device)


def _as_tensor(field: str, value: object) -> tuple[str, torch.Tensor]:
    if isinstance(value, torch.Tensor):
        if value.is_sparse:
            raise RotaError(
                f"the optimiser's {field} is sparse, which can't be saved: use dense gradients or SparseAdam"
            )
        return "tensor", value
    if isinstance(value, int | float):
        return "number", torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else torch.int64)
    raise RotaError(f"the optimiser's state must be tensors and numbers, but {field} is a {type(value).__name__}")
