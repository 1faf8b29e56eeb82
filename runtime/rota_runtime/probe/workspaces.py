"""GPU memory that CUDA's libraries take from PyTorch's allocator while a kernel runs, and that no tensor shows."""

from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

from rota_runtime.probe.allocator import MIB
from rota_runtime.probe.storage import GpuBlock

aten = torch.ops.aten

CUBLAS_BYTES = 32 * MIB  # PyTorch's default from Hopper on; older GPUs take 8 MiB
CUBLAS_LT_BYTES = MIB
TENSOR_CORE_CHANNELS = 8

_MATRIX_PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv, aten.dot}
_CONVOLUTIONS = {aten.convolution, aten.convolution_backward}
_handles: dict[tuple[int, bool], GpuBlock] = {}


def borrow(op: OpOverload, args: tuple[Any, ...], result: Any) -> None:
    """Record what the kernel holds beside its inputs and its result."""
    packet = op.overloadpacket
    if packet in _MATRIX_PRODUCTS:
        _open_handle(CUBLAS_BYTES)
    if packet is aten.addmm:
        _open_handle(CUBLAS_LT_BYTES)
    if packet in _TEMPORARIES:
        held = [GpuBlock(nbytes, estimated=packet in _CONVOLUTIONS) for nbytes in _TEMPORARIES[packet](args, result)]
        held.clear()


def _open_handle(nbytes: int) -> None:
    """Each thread keeps a workspace for good, and on a GPU the backward pass has a thread of its own."""
    key = nbytes, torch._C._current_graph_task_id() >= 0
    if key not in _handles:
        _handles[key] = GpuBlock(nbytes)


def _dense_copies(*tensors: torch.Tensor) -> list[int]:
    return [tensor.nbytes for tensor in tensors if not tensor.is_contiguous()]


def _is_channels_last(tensor: torch.Tensor) -> bool:
    return not tensor.is_contiguous() and tensor.movedim(1, -1).is_contiguous()


def _transposed_operands(image: torch.Tensor, weight: torch.Tensor, features: torch.Tensor) -> list[int]:
    """Tensor cores want channels last, so cuDNN transposes all three operands into its workspace."""
    if _is_channels_last(image) or _is_channels_last(weight):
        return [weight.nbytes]
    if weight.shape[1] == 1:  # depthwise kernels work on either layout
        return []
    granule = TENSOR_CORE_CHANNELS * 2 // image.itemsize or 1
    padded = [x.nbytes // x.shape[1] * -(-x.shape[1] // granule) * granule for x in (image, weight, features)]
    return [*_dense_copies(image, features), sum(padded)]


def _strided_matrices(args: tuple[Any, ...], _: Any) -> list[int]:
    """cuBLAS takes a matrix or its transpose. Anything else, such as a broadcast gradient, is copied first."""
    matrices = [x for x in args[:3] if isinstance(x, torch.Tensor)][-2:]
    return [x.nbytes for x in matrices if 1 not in x.stride()[-2:] and min(x.shape[-2:]) > 1]


def _attention_backward(args: tuple[Any, ...], _: Any) -> list[int]:
    """Fused attention sums the query's gradient in float32, and keeps one float32 for each row of scores."""
    query = args[1]
    return [query.numel() * 4, query.numel() // query.shape[-1] * 4]


_TEMPORARIES: dict[Any, Callable[[tuple[Any, ...], Any], list[int]]] = {
    aten.convolution: lambda args, result: _transposed_operands(args[0], args[1], result),
    aten.convolution_backward: lambda args, _: _transposed_operands(args[1], args[2], args[0]),
    aten.mm: _strided_matrices,
    aten.addmm: _strided_matrices,
    aten.bmm: _strided_matrices,
    aten.baddbmm: _strided_matrices,
    aten._scaled_dot_product_flash_attention_backward: _attention_backward,
    aten._scaled_dot_product_efficient_attention_backward: _attention_backward,
    aten.native_layer_norm: lambda args, _: _dense_copies(args[0]),
    aten.native_layer_norm_backward: lambda args, _: _dense_copies(args[0], args[1]),
    aten._softmax: lambda args, _: _dense_copies(args[0]),
    aten._log_softmax: lambda args, _: _dense_copies(args[0]),
    # These multiply the gradient by the output before they reduce it.
    aten._softmax_backward_data: lambda args, _: [args[0].nbytes],
    aten._log_softmax_backward_data: lambda args, _: _dense_copies(args[0]),
    aten.embedding_dense_backward: lambda args, _: _dense_copies(args[0]),
    # A radix sort works between two buffers of keys and positions.
    aten.sort: lambda _, result: [part.nbytes for part in result],
}
