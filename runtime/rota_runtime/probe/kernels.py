"""CUDA's choice of kernel, for the operators where the CPU would choose one that saves other tensors for backward."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.nn.functional import pad

from rota_runtime.probe.storage import forget, on_gpu

aten = torch.ops.aten

HALF = (torch.float16, torch.bfloat16)
FLASH_HEAD_SIZE = 256
ALIGNMENT = 8  # elements

CUDA_ONLY = {
    aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_flash_attention_backward,
    aten._scaled_dot_product_efficient_attention,
    aten._scaled_dot_product_efficient_attention_backward,
}


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Flash attention if it applies, then the memory-efficient kernel, then the quadratic formula."""
    operands = query, key, value
    if not on_gpu(query):
        whole = aten.scaled_dot_product_attention.default
        return whole.decompose(*operands, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, query.new_zeros(()), query.new_full((), -torch.inf))
    fusable = all(x.dim() == 4 and x.stride(-1) == 1 and x.shape[0] == query.shape[0] for x in operands)
    if fusable and attn_mask is None and _suits_flash(query, key, value, is_causal):
        spare = -query.shape[-1] % ALIGNMENT
        padded = [pad(x, (0, spare)) if spare else x for x in operands]
        output = aten._scaled_dot_product_flash_attention(*padded, dropout_p, is_causal, scale=scale)[0]
        return output[..., : query.shape[-1]] if spare else output
    if fusable and _suits_efficient(query, key, value):
        bias = None if attn_mask is None else _aligned(attn_mask).expand(*query.shape[:3], key.shape[2])
        for_backward = torch.is_grad_enabled() and any(x.requires_grad for x in operands)
        efficient = aten._scaled_dot_product_efficient_attention
        return efficient(*operands, bias, for_backward, dropout_p, is_causal, scale=scale)[0]
    formula = aten._scaled_dot_product_attention_math
    return formula(*operands, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]


def _suits_flash(query: Tensor, key: Tensor, value: Tensor, is_causal: bool) -> bool:
    return (
        torch.backends.cuda.flash_sdp_enabled()
        and query.dtype in HALF
        and query.shape[-1] == value.shape[-1] <= FLASH_HEAD_SIZE
        and (not is_causal or query.shape[2] == key.shape[2])
    )


def _suits_efficient(query: Tensor, key: Tensor, value: Tensor) -> bool:
    return (
        torch.backends.cuda.mem_efficient_sdp_enabled()
        and query.dtype in (*HALF, torch.float32)
        and query.shape[1] == key.shape[1]
        and all(x.shape[-1] * x.itemsize % 16 == 0 for x in (query, value))
    )


def _aligned(mask: Tensor) -> Tensor:
    if mask.stride(-1) == 1 and all(stride % ALIGNMENT == 0 for stride in mask.stride()[:-1]):
        return mask
    return pad(mask, (0, ALIGNMENT - mask.shape[-1] % ALIGNMENT))[..., : mask.shape[-1]]


def _dropout(features: Tensor, p: float, train: bool) -> Any:
    """CUDA keeps a mask of one byte an element, where the CPU keeps a tensor of scales."""
    if train and 0 < p < 1 and on_gpu(features):
        return aten.native_dropout(features, p, train)[0]
    return aten.dropout.default.decompose(features, p, train)


def _widening(whole: OpOverload, kernel: Any) -> Callable[..., Any]:
    """CUDA's softmax reads float16 and writes float32 with no copy between."""

    def softmax(scores: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
        if scores.dtype == torch.float16 and dtype == torch.float32 and on_gpu(scores):
            forget(scores)  # the CPU has no such kernel to compute values with
            return kernel(scores, dim, True)
        return whole.decompose(scores, dim, dtype)

    return softmax


class _FusedRmsNorm(torch.autograd.Function):
    """Keeps the input and one float32 a row, where the CPU's formula keeps several copies of the input."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor | None, dimensions: int) -> Tensor:
        features = features.contiguous()
        output = features.clone()
        forget(output)
        ctx.save_for_backward(features, weight, features.new_empty(features.shape[:-dimensions], dtype=torch.float32))
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor | None, None]:
        _, weight, _ = ctx.saved_tensors
        return gradients[0].contiguous().clone(), weight.clone() if ctx.needs_input_grad[1] else None, None


def _rms_norm(features: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None) -> Any:
    if on_gpu(features) and (weight is None or weight.dtype == features.dtype):
        return _FusedRmsNorm.apply(features, weight, len(shape))  # type: ignore[no-untyped-call]
    return aten.rms_norm.default.decompose(features, shape, weight, eps)


COMPOSITES: dict[OpOverload, Callable[..., Any]] = {
    aten.scaled_dot_product_attention.default: _attention,
    aten.dropout.default: _dropout,
    aten.softmax.int: _widening(aten.softmax.int, aten._softmax),
    aten.log_softmax.int: _widening(aten.log_softmax.int, aten._log_softmax),
    aten.rms_norm.default: _rms_norm,
}


def install(library: torch.library.Library) -> None:
    """Registered with the dispatcher, so that calls from inside other operators get CUDA's choice too."""
    for op, kernel in COMPOSITES.items():
        library.impl(op, kernel, "AutogradCPU")
    torch._C._set_mkldnn_enabled(False)
