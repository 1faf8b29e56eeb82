"""CUDA autocast for the probe's tensors. PyTorch's own kernels cast only tensors that really are on a GPU.

The script's `torch.autocast("cuda")` switches the real dispatch key; this module replaces what that key does.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._C import DispatchKey
from torch._ops import OpOverload

from rota_runtime.probe.storage import on_gpu, tensors_in

# Every other operator that PyTorch registers for CUDA autocast runs in float32.
LOWER_PRECISION = {
    *("_convolution", "convolution", "conv1d", "conv2d", "conv3d", "conv_tbc", "prelu"),
    *("conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "cudnn_convolution", "cudnn_convolution_transpose"),
    *("linear", "matmul", "einsum", "mm", "mv", "bmm", "addmm", "addmv", "addr", "addbmm", "baddbmm"),
    *("chain_matmul", "linalg_multi_dot", "linalg_vecdot"),
    *("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell", "_thnn_fused_lstm_cell", "_thnn_fused_gru_cell"),
    *("scaled_dot_product_attention", "_scaled_dot_product_flash_attention"),
}
WIDEST_INPUT = {
    *("addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "vdot", "tensordot"),
    *("grid_sampler", "index_put", "scatter_add"),
}
FLOAT32_RESULT = {
    "softmax",
    "log_softmax",
    "sum",
    "prod",
    "cumsum",
    "cumprod",
    "linalg_vector_norm",
    "linalg_matrix_norm",
}
LEFT_TO_PYTORCH = {"binary_cross_entropy", "_cudnn_rnn"}

_KEY = torch._C.DispatchKeySet(DispatchKey.AutocastCUDA)
_cast_weights: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}


def install(library: torch.library.Library) -> None:
    for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA"):
        namespace, _, full_name = qualified.partition("::")
        name, _, overload = full_name.partition(".")
        if namespace == "aten" and name not in LEFT_TO_PYTORCH:
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            library.impl(op, partial(_call, op, _policy(name)), "AutocastCUDA")
    torch.clear_autocast_cache = _cast_weights.clear


def reach_this_thread() -> None:
    """A CUDA tensor carries the key itself. Leaving autocast excludes it, which overrides this."""
    torch._C._dispatch_tls_set_dispatch_key_included(DispatchKey.AutocastCUDA, True)


_Policy = Callable[[OpOverload, tuple[Any, ...], dict[str, Any]], Any]


def _policy(name: str) -> _Policy:
    if name in FLOAT32_RESULT:
        return _with_float32_result
    if name in LOWER_PRECISION:
        return lambda op, args, kwargs: _with_inputs_as(torch.get_autocast_dtype("cuda"), op, args, kwargs)
    if name in WIDEST_INPUT:
        return lambda op, args, kwargs: _with_inputs_as(_widest(args), op, args, kwargs)
    return partial(_with_inputs_as, torch.float32)


def _call(op: OpOverload, policy: _Policy, /, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(_KEY), torch._C.DisableTorchFunction():
        return policy(op, args, kwargs)


def _is_eligible(value: Any) -> bool:
    floating = isinstance(value, torch.Tensor) and value.is_floating_point()
    return floating and value.dtype != torch.float64 and on_gpu(value)


def _widest(args: tuple[Any, ...]) -> torch.dtype:
    any_wide = any(_is_eligible(x) and x.dtype == torch.float32 for x in tensors_in(args))
    return torch.float32 if any_wide else torch.get_autocast_dtype("cuda")


def _with_inputs_as(dtype: torch.dtype, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # Last to first, as GCC evaluates the arguments of PyTorch's wrapper: the order decides how blocks are reused.
    cast = [_cast(value, dtype) for value in reversed(args)]
    return op(*reversed(cast), **kwargs)


def _with_float32_result(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    named = dict(zip((argument.name for argument in op._schema.arguments[1:]), args[1:], strict=False)) | kwargs
    if _is_eligible(args[0]) and named.get("dtype") is None:
        named["dtype"] = torch.float32
    return op(args[0], **named)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list | tuple):
        return [_cast(item, dtype) for item in value]
    if not _is_eligible(value) or value.dtype == dtype:
        return value
    is_weight = value.dtype == torch.float32 and value.requires_grad and value.is_leaf and not value._is_view()
    if not (is_weight and torch.is_autocast_cache_enabled()) or torch.is_inference_mode_enabled():
        return value.to(dtype)
    if id(value) not in _cast_weights:
        with torch.enable_grad():
            _cast_weights[id(value)] = value, value.to(dtype)
    return _cast_weights[id(value)][1]
