"""Makes `cuda` a device that a script can name, move tensors to and read back from them, on any build of PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device as default_device

from rota_runtime.probe import storage
from rota_runtime.probe.refusal import refuse
from rota_runtime.probe.storage import allocating, ledger, on_gpu, tensors_in, thread

GPU, HOST = torch.device("cuda", 0), torch.device("cpu")

_Call = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


class Placement(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return _SPECIAL.get(func, _call)(func, args, kwargs or {})


def _names_gpu(device: Any) -> bool:
    if isinstance(device, str):
        device = torch.device(device)
    if not isinstance(device, int) and device.type != "cuda":
        return False
    if device if isinstance(device, int) else device.index:
        refuse("the script uses a second GPU in one process, and the probe has one")
    return True


def _call(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    device = kwargs.get("device")
    if device is None and default_device.CURRENT_DEVICE and func in default_device._device_constructors():
        device = default_device.CURRENT_DEVICE
    if device is None and func is Tensor.new_tensor and on_gpu(args[0]):
        device = GPU
    if kwargs.get("pin_memory"):
        kwargs = kwargs | {"pin_memory": False}
    if device is None:
        outer = thread.on_gpu, thread.moving  # `allocating`, spelled out: every call of the script comes this way
        thread.on_gpu, thread.moving = any(map(on_gpu, tensors_in(args or kwargs.values()))), False
        try:
            return func(*args, **kwargs)
        finally:
            thread.on_gpu, thread.moving = outer
    gpu = _names_gpu(device)
    with allocating(on_gpu=gpu, moving=True):
        result = func(*args, **(kwargs | {"device": HOST if gpu else device}))
        # torch.tensor and torch.as_tensor fill a tensor on the host before they move it.
        misplaced = isinstance(result, Tensor) and not result.is_meta and on_gpu(result) != gpu
        if misplaced and result.is_leaf:
            return result.detach().clone().requires_grad_(result.requires_grad)
        return result.clone() if misplaced else result


def _move(tensor: Tensor, gpu: bool, **options: Any) -> Tensor:
    options["copy"] = options.get("copy", False) or on_gpu(tensor) != gpu
    with allocating(on_gpu=gpu, moving=True):
        return tensor.to(HOST, **options)


def _to(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensor, *rest = args
    options = dict(kwargs)
    target = options.pop("device", None)
    flags = iter(("non_blocking", "copy"))
    for value in (*rest, options.pop("other", None)):
        if isinstance(value, Tensor):
            target, options["dtype"] = GPU if on_gpu(value) else value.device, value.dtype
        elif isinstance(value, torch.dtype):
            options["dtype"] = value
        elif isinstance(value, bool):
            options[next(flags)] = value
        elif value is not None:
            target = value
    if target is None or not (_names_gpu(target) or torch.device(target).type == "cpu"):
        with allocating(on_gpu=on_gpu(tensor)):
            return func(*args, **kwargs)
    return _move(tensor, _names_gpu(target), **options)


def _cuda(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    device = args[1] if len(args) > 1 else kwargs.get("device")
    layout = kwargs.get("memory_format", torch.preserve_format)
    return _move(args[0], device is None or _names_gpu(device), memory_format=layout)


def _type(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The old spelling, as in `x.type(torch.cuda.FloatTensor)`."""
    kind = args[1] if len(args) > 1 else kwargs.get("dtype")
    if kind is None:
        name: str = func(*args)
        return name.replace("torch.", "torch.cuda.") if on_gpu(args[0]) else name
    if isinstance(kind, torch.dtype):
        return _call(func, args, kwargs)
    name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
    return func(_move(args[0], ".cuda." in name), name.replace(".cuda.", "."))


def _with_gpu_numbers(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A bare number names a GPU, which a CPU build doesn't know."""
    if args and type(args[0]) is int:
        args = (f"cuda:{args[0]}", *args[1:])
    if type(kwargs.get("device")) is int:
        kwargs = kwargs | {"device": f"cuda:{kwargs['device']}"}
    return func(*args, **kwargs)


def _on_gpu_answer(answer: Any) -> _Call:
    return lambda func, args, kwargs: answer if on_gpu(args[0]) else func(*args, **kwargs)


def _read(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Reads that go straight to memory, past the dispatcher."""
    ledger.read_unknown |= not storage.is_known(args[0])
    return func(*args, **kwargs)


def _deep_copy(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """PyTorch would copy the storage byte by byte, and on the host."""
    tensor, memo = args
    if not tensor.is_leaf or (storage.is_known(tensor) and not on_gpu(tensor)):
        return func(*args, **kwargs)
    with allocating(on_gpu=on_gpu(tensor)):
        return memo.setdefault(id(tensor), tensor.detach().clone().requires_grad_(tensor.requires_grad))


_SPECIAL: dict[Any, _Call] = {
    Tensor.to: _to,
    Tensor.cuda: _cuda,
    Tensor.cpu: lambda _, args, kwargs: _move(args[0], False, **kwargs),
    Tensor.type: _type,
    Tensor.type_as: lambda _, args, kwargs: _to(Tensor.to, args, kwargs),
    Tensor.pin_memory: lambda _, args, kwargs: args[0],
    Tensor.device.__get__: _on_gpu_answer(GPU),
    Tensor.is_cuda.__get__: _on_gpu_answer(True),  # type: ignore[attr-defined]
    Tensor.is_cpu.__get__: _on_gpu_answer(False),  # type: ignore[attr-defined]
    Tensor.get_device: _on_gpu_answer(0),
    Tensor.tolist: _read,
    Tensor.numpy: _read,
    Tensor.__array__: _read,
    Tensor.__deepcopy__: _deep_copy,
    torch.device: _with_gpu_numbers,
    torch._C._nn._parse_to: _with_gpu_numbers,
}
