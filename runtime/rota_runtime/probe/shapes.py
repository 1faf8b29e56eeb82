"""What an operator would return and cost, from PyTorch's meta kernels. Layers repeat, so answers are remembered."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload
from torch.utils.flop_counter import flop_registry

from rota_runtime.probe.storage import tensors_in


class Shape(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int


class Outcome(NamedTuple):
    result: Any  # the operator's result, with a Shape for each tensor
    nbytes: int
    floating: bool
    flops: int


_outcomes: dict[Hashable, Outcome] = {}


def infer(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outcome:
    key = (op, _signature(args), _signature(tuple(kwargs.items())), torch.get_default_dtype())
    if key not in _outcomes:
        _outcomes[key] = _run_on_meta(op, args, kwargs)
    return _outcomes[key]


def _run_on_meta(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outcome:
    args = _to_meta(args)
    kwargs = {name: _to_meta(value) for name, value in kwargs.items()}
    if any(argument.name == "device" and argument.kwarg_only for argument in op._schema.arguments):
        kwargs["device"] = torch.device("meta")
    grouped = op.name() == "aten::_grouped_mm"
    if grouped:  # its meta kernel takes only bfloat16, though CUDA takes any floats
        dtype = kwargs.get("out_dtype") or args[0].dtype
        result = op(args[0].bfloat16(), args[1].bfloat16(), *args[2:3]).to(dtype)
    else:
        result = op(*args, **kwargs)
    outputs = tensors_in([result])
    formula = _grouped_product_flops if grouped else flop_registry.get(op.overloadpacket)
    return Outcome(
        _to_shapes(result),
        nbytes=sum(output.nbytes for output in outputs),
        floating=any(output.is_floating_point() for output in outputs),
        flops=formula(*args, **kwargs, out_val=result) if formula else 0,
    )


def _grouped_product_flops(left: torch.Tensor, right: torch.Tensor, *_: Any, **__: Any) -> int:
    """A mixture of experts: however the rows are divided, each meets one matrix. PyTorch has no formula for it."""
    return 2 * (right.numel() * left.shape[-2] if right.dim() < left.dim() else left.numel() * right.shape[-1])


def _signature(value: Any) -> tuple[Any, ...]:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return type(value), value  # 1 and 1.0 are equal, but promote differently


def _to_meta(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    if isinstance(value, list | tuple):
        return type(value)(map(_to_meta, value))
    return None if isinstance(value, torch.Generator) else value


def _to_shapes(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        # A meta kernel written in Python may return a view of something larger than the real kernel allocates.
        extent = 1 + sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
        return Shape(tuple(value.shape), value.stride(), value.dtype, extent * value.itemsize if value.numel() else 0)
    if isinstance(value, list | tuple):
        return [_to_shapes(item) for item in value]
    return value
