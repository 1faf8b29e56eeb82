"""What the probe knows of each tensor's memory: whether it stands for GPU memory, and whether it holds true values.

A tensor without values is backed by pages that nothing touches, so it costs address space and no RAM.
"""

import mmap
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch

from rota_runtime.probe.allocator import Event

UNTOUCHED_BYTES = 64 << 10  # from this size on, a tensor gets pages of its own
MAP_NORESERVE = 0x4000  # Linux; Python names it only from 3.13


class Ledger:
    """The record of the one run that a process makes."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.keys = count()
        self.flops = 0
        self.value_bytes = 0  # all that was ever computed: a budget of time as well as of RAM
        self.communicates = False
        self.read_unknown = False
        self.high_placeholders = False


ledger = Ledger()


class _Thread(threading.local):
    on_gpu = False  # where a tensor made from nothing goes, inside the call in progress
    moving = False  # the call in progress names its target, which overrides where its inputs are


thread = _Thread()


@contextmanager
def allocating(*, on_gpu: bool, moving: bool = False) -> Iterator[None]:
    outer = thread.on_gpu, thread.moving
    thread.on_gpu, thread.moving = on_gpu, moving
    try:
        yield
    finally:
        thread.on_gpu, thread.moving = outer


class GpuBlock:
    """GPU memory that is held for as long as this object lives."""

    def __init__(self, nbytes: int, *, estimated: bool = False) -> None:
        self.nbytes, self._key, self._record = nbytes, next(ledger.keys), ledger.events.append
        if nbytes:
            self._record(Event(self._key, nbytes, estimated))

    def __del__(self) -> None:
        if self.nbytes:
            self._record(Event(self._key))


def _notes(tensor: torch.Tensor) -> dict[str, Any]:
    """PyTorch keeps one Python object for a storage while any tensor uses it, so notes on it share its lifetime."""
    try:
        return vars(torch._C.TensorBase.untyped_storage(tensor))
    except (NotImplementedError, RuntimeError):  # sparse and other tensors with no storage of their own
        return {}


def on_gpu(tensor: torch.Tensor) -> bool:
    return "gpu_block" in _notes(tensor)


def is_known(tensor: torch.Tensor) -> bool:
    return "unknown" not in _notes(tensor)


def holds_unknown(storage: torch.UntypedStorage) -> bool:
    return "unknown" in vars(storage)


def put_on_gpu(tensor: torch.Tensor) -> None:
    notes, nbytes = _notes(tensor), tensor.untyped_storage().nbytes()
    if "gpu_block" not in notes or notes["gpu_block"].nbytes != nbytes:
        notes["gpu_block"] = GpuBlock(nbytes)


def uncounted_bytes(tensor: torch.Tensor) -> int:
    """The RAM that giving values to this tensor would add."""
    if tensor.layout != torch.strided or "values" in _notes(tensor):
        return 0
    return tensor.untyped_storage().nbytes()


def count_values(tensor: torch.Tensor) -> None:
    if tensor.is_floating_point() and (nbytes := uncounted_bytes(tensor)) > UNTOUCHED_BYTES:
        _notes(tensor)["values"] = True
        ledger.value_bytes += nbytes


def forget(tensor: torch.Tensor) -> None:
    _notes(tensor)["unknown"] = True


def blank(size: Sequence[int], stride: Sequence[int], dtype: torch.dtype, nbytes: int) -> torch.Tensor:
    """A CPU tensor that reads as zeros."""
    if nbytes < UNTOUCHED_BYTES:
        memory = torch.zeros(nbytes, dtype=torch.uint8, device="cpu")
    else:
        pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE)
        memory = torch.frombuffer(pages, dtype=torch.uint8)
    return torch.empty(0, dtype=dtype, device="cpu").set_(memory.untyped_storage(), 0, size, stride)


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found
