"""Runs each of PyTorch's operators for its shapes, and for its values only where those are cheap and can matter.

Token ids, masks and other data keep their values, since scripts choose shapes and kernels by them. Weights and all that
follows from them have none. A script that reads one (`loss.item()`) gets a placeholder; `runs` then checks that
the result does not depend on it.
"""

from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from rota_runtime.probe import kernels, storage, workspaces
from rota_runtime.probe.allocator import MIB
from rota_runtime.probe.refusal import refuse
from rota_runtime.probe.shapes import Outcome, Shape, infer
from rota_runtime.probe.storage import ledger, tensors_in, thread

aten = torch.ops.aten

COMPUTED_GPU_FLOAT_BYTES = 16 * MIB
COMPUTED_GPU_INTEGER_BYTES = 128 * MIB
COMPUTED_FLOPS = 10**8
VALUE_BUDGET_BYTES = 384 * MIB

_BLANK = {aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty, aten.new_empty_strided}
_BLANK |= {aten.zeros, aten.zeros_like, aten.new_zeros}
_SHAPED_LIKE = {aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like, aten.randn_like}
_SHAPED_LIKE |= {aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full}
_CHECKS = {aten._assert_async, aten._linalg_check_errors}
_CHECKS |= {aten._amp_foreach_non_finite_check_and_unscale_}  # so a GradScaler finds no overflow and skips no step
_HEALTH_CHECKS = {aten.isnan, aten.isinf}  # training is taken to be healthy, so these are known to be false


class _Traits(NamedTuple):
    composite: bool
    metadata_only: bool
    written: tuple[tuple[int, str], ...]  # the position and name of each argument that it writes
    sized_by_values: bool


@cache
def _traits(op: OpOverload) -> _Traits:
    arguments = enumerate(op._schema.arguments)
    written = tuple((at, one.name) for at, one in arguments if one.alias_info and one.alias_info.is_write)
    metadata_only = (
        op.is_view or torch.Tag.inplace_view in op.tags or op.overloadpacket in (aten._unsafe_view, aten.set_)
    )
    return _Traits(
        composite=op._can_decompose() and not op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CPU),
        metadata_only=metadata_only
        or op.namespace in ("profiler", "c10d")
        or op.name().startswith("aten::unsafe_split"),
        written=written,
        sized_by_values=torch.Tag.dynamic_output_shape in op.tags,
    )


class Operators(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and the guard against it costs a fifth of the run

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if not isinstance(op, OpOverload):
            refuse(f"the script uses {op.name()}, whose memory depends on compiled code")
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a tensor subclass unwraps itself, and its parts come back here
        with torch._C.DisableTorchFunction():
            if _traits(op).composite:  # these arrive whole only in inference mode
                with self:
                    return kernels.COMPOSITES.get(op, op.decompose)(*args, **(kwargs or {}))
            return _run(op, args, kwargs or {})


def _run(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    traits, inputs = _traits(op), tensors_in((*args, *kwargs.values()))
    if traits.metadata_only:
        result = op(*args, **kwargs)
        if op.overloadpacket in (aten.resize_, aten.resize_as_) and storage.on_gpu(result):
            storage.put_on_gpu(result)
        return result
    if any(tensor.is_meta for tensor in inputs) or kwargs.get("device") == torch.device("meta"):
        return op(*args, **kwargs)
    gpu = thread.on_gpu if thread.moving or not inputs else any(map(storage.on_gpu, inputs))
    known = op.overloadpacket in _SHAPED_LIKE or all(map(storage.is_known, inputs))
    if not known and op.overloadpacket in _CHECKS:
        return None
    if not known and torch.Tag.data_dependent_output in op.tags:
        ledger.read_unknown = True
        return op(*args, **kwargs) if op is aten._local_scalar_dense.default else not ledger.high_placeholders
    if traits.written:
        return _update(op, args, kwargs, inputs, gpu, known)
    if op is aten._pack_padded_sequence.default and (gpu or not known):
        return _pack(*args)
    result = _create(op, args, kwargs, inputs, gpu, known)
    if gpu:
        for output in tensors_in([result]):
            if output.layout != torch.strided:
                refuse("the script puts sparse tensors on the GPU, and their size depends on their values")
            storage.put_on_gpu(output)
        workspaces.borrow(op, args, result)
    return result


def _pack(padded: torch.Tensor, lengths: torch.Tensor, batch_first: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """A packed sequence's size follows from the lengths alone, and its batch sizes stay on the host."""
    if not storage.is_known(lengths):
        refuse("the lengths of a packed sequence depend on values that only real training computes")
    packed = _run(aten.new_empty.default, (padded, [int(lengths.sum()), *padded.shape[2:]]), {})
    storage.forget(packed)
    return packed, aten._pack_padded_sequence(torch.empty(padded.shape[:2]), lengths, batch_first)[1]


def _is_scalar_arithmetic(op: OpOverload, inputs: list[torch.Tensor]) -> bool:
    """Placeholders go through this for real, so that `isfinite(loss)` and `loss > 0` agree with `loss.item()`."""
    simple = torch.Tag.pointwise in op.tags or op.overloadpacket in (aten._to_copy, aten.copy_, aten.any, aten.all)
    return simple and all(tensor.numel() == 1 for tensor in inputs)


def _update(
    op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], inputs: list[torch.Tensor], gpu: bool, known: bool
) -> Any:
    """An operator that works in place or has an `out` argument."""
    written = [args[at] if at < len(args) else kwargs.get(name) for at, name in _traits(op).written]
    targets = tensors_in(written)
    floating = any(target.is_floating_point() for target in targets)
    known = known and _is_affordable(sum(map(storage.uncounted_bytes, targets)), floating, gpu)
    if any(name in kwargs for _, name in _traits(op).written) or op.overloadpacket is aten.addmm_:
        ledger.flops += _size_outputs(op, args, kwargs, targets, known) * gpu
    if known or _is_scalar_arithmetic(op, inputs):
        result = op(*args, **kwargs)
    else:
        result = (written[0] if len(op._schema.returns) == 1 else tuple(written)) if op._schema.returns else None
    for target in targets:
        if known:
            storage.count_values(target)
        else:
            storage.forget(target)
        if storage.on_gpu(target):
            storage.put_on_gpu(target)
    return result


def _size_outputs(
    op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], targets: list[torch.Tensor], known: bool
) -> int:
    """Resize `out` arguments as the kernel would have. Returns the operator's FLOPs."""
    if known:
        return 0
    outcome = _infer_or_refuse(op, args, kwargs)
    shapes = outcome.result if isinstance(outcome.result, list) else [outcome.result]
    for target, shape in zip(targets, shapes, strict=False):
        if shape is not None and target.shape != shape.size:
            target.resize_(shape.size)
    return outcome.flops


def _create(
    op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], inputs: list[torch.Tensor], gpu: bool, known: bool
) -> Any:
    """An operator that returns new tensors."""
    if known and (_traits(op).sized_by_values or not op._schema.returns or _is_host_data(inputs, gpu)):
        return _compute(op, args, kwargs)
    op, args = _sized_by_shapes(op, args)
    try:
        outcome = infer(op, args, kwargs) if known else _infer_or_refuse(op, args, kwargs)
    except (NotImplementedError, RuntimeError):
        if not known:
            raise
        return _compute(op, args, kwargs)
    ledger.flops += outcome.flops * gpu
    if op.overloadpacket in _BLANK or (not known and op.overloadpacket in _HEALTH_CHECKS):
        return _allocate(outcome.result)
    computable = known and op.overloadpacket not in kernels.CUDA_ONLY and outcome.flops <= COMPUTED_FLOPS
    if computable and _is_affordable(outcome.nbytes, outcome.floating, gpu):
        with suppress(NotImplementedError):  # CUDA has kernels for more dtypes than the CPU
            return _compute(op, args, kwargs)
    if op.overloadpacket in (aten.any, aten.all) and not ledger.flops:
        # Before the first forward pass this is an initialiser, which draws again until no sample is out of range.
        return _allocate(outcome.result).fill_(op.overloadpacket is aten.all)
    scalar = inputs and _is_scalar_arithmetic(op, inputs)
    result = op(*args, **kwargs) if scalar else _with_placeholders(op, outcome, inputs)
    for output in tensors_in([result]):
        storage.forget(output)
    return result


def _is_host_data(inputs: list[torch.Tensor], gpu: bool) -> bool:
    """The many small operations that load a sample need no look ahead."""
    return not gpu and bool(inputs) and all(x.numel() * x.itemsize <= storage.UNTOUCHED_BYTES for x in inputs)


def _is_affordable(nbytes: int, floating: bool, gpu: bool) -> bool:
    if not floating:
        return not gpu or nbytes <= COMPUTED_GPU_INTEGER_BYTES
    if gpu and nbytes > COMPUTED_GPU_FLOAT_BYTES:
        return False
    return nbytes <= storage.UNTOUCHED_BYTES or ledger.value_bytes + nbytes <= VALUE_BUDGET_BYTES


def _compute(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result = op(*args, **kwargs)
    for output in tensors_in([result]):
        storage.count_values(output)
    return result


def _sized_by_shapes(op: OpOverload, args: tuple[Any, ...]) -> tuple[OpOverload, tuple[Any, ...]]:
    """Meta kernels can't read masks and lengths, even known ones. This gives a call that they can answer."""
    if op is aten.index.Tensor:
        return op, (args[0], _masks_to_positions(args[1]))
    if op is aten.masked_select.default:
        source, mask = torch.broadcast_tensors(*args)
        return aten.index.Tensor, (source, _masks_to_positions([mask]))
    if op is aten._ctc_loss.Tensor and all(map(storage.is_known, args[2:4])):
        return aten._ctc_loss.default, (*args[:2], args[2].tolist(), args[3].tolist(), *args[4:])
    if op.overloadpacket is aten._ctc_loss_backward:
        return aten.clone.default, (args[1],)
    return op, args


def _masks_to_positions(indices: list[torch.Tensor | None]) -> list[torch.Tensor | None]:
    """A mask with known values picks a known number of elements, even from a tensor with none."""
    positions: list[torch.Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            positions.append(index)
        elif storage.is_known(index):
            positions += index.nonzero().unbind(1)
        else:
            refuse("the size of a masked selection depends on values that only real training computes")
    return positions


def _infer_or_refuse(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outcome:
    try:
        return infer(op, args, kwargs)
    except (NotImplementedError, RuntimeError) as error:
        if _traits(op).sized_by_values and op is not aten.index.Tensor:
            refuse(f"the size of the result of {op.name()} depends on values that only real training computes")
        if isinstance(error, NotImplementedError):
            refuse(f"{op.name()} has no meta kernel, so the size of its result is unknown")
        raise


def _allocate(result: Any) -> Any:
    if isinstance(result, Shape):
        return storage.blank(*result)
    return [_allocate(item) for item in result] if isinstance(result, list) else result


def _with_placeholders(op: OpOverload, outcome: Outcome, inputs: list[torch.Tensor]) -> Any:
    result = _allocate(outcome.result)
    for output in tensors_in([result]):
        if output.nbytes < storage.UNTOUCHED_BYTES:
            output.fill_(_placeholder(op, output, inputs))
    return tuple(result) if len(op._schema.returns) > 1 else result


def _placeholder(op: OpOverload, output: torch.Tensor, inputs: list[torch.Tensor]) -> float:
    """The low ones are what healthy training could give. The high ones differ from them wherever they can."""
    if output.dtype == torch.bool:
        return (op.overloadpacket is aten.all) != ledger.high_placeholders
    if output.is_floating_point() or output.is_complex():
        return 20.0 if ledger.high_placeholders else 1.0
    if ledger.high_placeholders and op.overloadpacket in (aten.sum, aten.count_nonzero):
        return inputs[0].numel() // max(output.numel(), 1)
    return ledger.high_placeholders
