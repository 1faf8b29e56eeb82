"""The processes that train together: torch's default process group, and small messages among them.

Messages travel over gloo even on GPUs, so that reading one never waits for the device.
"""

import atexit
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import TracebackType
from typing import Any, Protocol, TypeVar
from weakref import WeakSet

import numpy as np
import numpy.typing as npt
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _set_pg_timeout
from torch.distributed.elastic.multiprocessing.errors import get_error_handler

from rota_runtime import environment, termination
from rota_runtime.errors import RotaError

T = TypeVar("T")
Floats = npt.NDArray[np.float64]


class Holder(Protocol):
    def let_go(self) -> None:
        """Drop every reference to the default group."""


holders: WeakSet[Holder] = WeakSet()
"""They let go before a group is destroyed, so that Python's reference is the last. Only that one frees the GIL while it
waits for gloo's threads, which may need it: were DDP's the last, the process could hang for good.
"""


class Gang:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.rank = 0
        self.size = 1
        self.control: dist.ProcessGroup | None = None
        holders.add(self)

    def join_launched(self, *, needs_group: bool) -> None:
        """Join the processes that torchrun started, through the script's own group if it made one."""
        if not dist.is_initialized():
            if environment.text("RANK") is not None:
                self._initialise()
            elif needs_group:
                self._initialise(store=dist.HashStore(), rank=0, world_size=1)
        if dist.is_initialized():
            self._adopt()
        expected = environment.number("ROTA_WORLD_SIZE")
        if expected > 1 and expected != self.size:
            raise RotaError(
                f"the job has {expected} processes but this one is in a group of {self.size}: "
                "start the script with torchrun, without --nnodes, --nproc-per-node or --standalone"
            )

    def form(self, store: dist.Store, rank: int, size: int, within: timedelta) -> None:
        """Replace the default group. Raises unless all `size` processes turn up in time."""
        previous = self.control  # Its sockets stay open for peers that are still reading its last message.
        disband()
        self._initialise(store=store, rank=rank, world_size=size, timeout=within)
        self._adopt()
        if self.device.type == "cuda":  # NCCL connects at its first call, which should fall within the short timeout.
            dist.all_reduce(torch.zeros(1, device=self.device))
            torch.cuda.synchronize()
        _set_pg_timeout(dist.default_pg_timeout)
        del previous

    def let_go(self) -> None:
        self.control = None

    def share(self, value: T, source: int = 0) -> T:
        """The value that rank `source` passed."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, src=source, group=self.control)
        return box[0]

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.control)
        return values

    def exchange(self, row: Sequence[float]) -> Callable[[], Floats]:
        """Start sending a few numbers to everyone. The result waits for them: one row for each rank."""
        table = np.zeros((self.size, len(row)))
        table[self.rank] = row
        work = dist.all_reduce(torch.from_numpy(table), group=self.control, async_op=True) if self.size > 1 else None

        def result() -> Floats:
            if work is not None:
                work.wait()
            return table

        return result

    def broadcast_tensors(self, tensors: Sequence[torch.Tensor]) -> None:
        """Overwrite the tensors with rank 0's, over the device's own links wherever each is kept."""
        ours = [tensor.dtype for tensor in tensors]
        for theirs, own in zip(self.share(ours), ours, strict=False):
            if theirs != own:  # The bytes of bfloat16 would pass for float16.
                raise RotaError(f"rank 0 has weights in {theirs}, and this process in {own}: use one type on every GPU")
        for tensor in tensors if self.size > 1 else ():
            carried = tensor.detach().to(self.device).contiguous()
            dist.broadcast(carried, src=0)
            if carried.data_ptr() != tensor.data_ptr():
                tensor.detach().copy_(carried)

    def _initialise(self, **options: Any) -> None:
        hook = sys.excepthook
        dist.init_process_group("cpu:gloo,cuda:nccl" if self.device.type == "cuda" else "gloo", **options)
        # torch wraps the hook anew for every group, which would pile up over a job's resizes.
        sys.excepthook = hook if isinstance(hook, _Crash) else _Crash(hook)
        atexit.unregister(disband)
        atexit.register(disband)

    def _adopt(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.control = dist.group.WORLD if "cpu:" in dist.get_backend_config() else dist.new_group(backend="gloo")


class _Crash:
    """Has torchrun repeat a worker's error in the log's last lines, where the operator looks for its cause."""

    def __init__(self, show: Callable[[type[BaseException], BaseException, TracebackType | None], Any]) -> None:
        self._show = show

    def __call__(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        atexit.unregister(disband)  # NCCL would wait for peers that may be gone.
        termination.note_crash()
        self._show(kind, error, trace)
        try:
            raise error.with_traceback(trace)
        except BaseException:  # The handler reads the traceback of the exception in flight.
            get_error_handler().record_exception(error)


def disband() -> None:
    for holder in holders:
        holder.let_go()
    if dist.is_initialized():
        dist.destroy_process_group()
