"""Answers a script's questions to `torch.cuda`, `torch.accelerator` and `torch.distributed` as one idle H100 would."""

import functools
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, Logger
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from rota_runtime.probe.allocator import EMPTY_CACHE
from rota_runtime.probe.placement import GPU
from rota_runtime.probe.refusal import refuse
from rota_runtime.probe.storage import allocating, ledger

PROPERTIES = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    total_memory=80 << 30,
    multi_processor_count=132,
    warp_size=32,
    memory_clock_rate=2_619_000,
    memory_bus_width=5120,
)


def _answer(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value


class _Marker:
    """A stream or an event. Work is done at once here, so there is nothing to wait for."""

    device, cuda_stream = GPU, 0

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __enter__(self) -> "_Marker":
        return self

    def record_event(self, *_: Any) -> "_Marker":
        return self

    __exit__ = record = wait = wait_event = wait_stream = synchronize = _answer(None)
    query = _answer(True)
    is_capturing = _answer(False)
    elapsed_time = _answer(1.0)


class _Graph:
    def __init__(self, *_: Any, **__: Any) -> None:
        refuse("the script captures CUDA graphs, which keep memory pools of their own")


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, torch._C.Generator)

    def __call__(cls, device: Any = None) -> torch.Generator:
        return torch._C.Generator()


class _Generator(torch.Generator, metaclass=_AnyGenerator):
    """Every generator is the CPU's."""


_ANSWERS = {
    "is_available": True,
    "is_initialized": True,
    "is_bf16_supported": True,
    "is_tf32_supported": True,
    "is_current_stream_capturing": False,
    "device_count": 1,
    "current_device": 0,
    "current_device_index": 0,
    "_exchange_device": 0,
    "_maybe_exchange_device": 0,
    "current_accelerator": torch.device("cuda"),
    "get_device_name": PROPERTIES.name,
    "get_device_capability": (PROPERTIES.major, PROPERTIES.minor),
    "get_device_properties": PROPERTIES,
    "memory_stats": defaultdict(int),
    "memory_summary": "",
    "current_stream": _Marker(),
    "default_stream": _Marker(),
    "get_rng_state": torch.zeros(16, dtype=torch.uint8),
    "get_rng_state_all": [torch.zeros(16, dtype=torch.uint8)],
    **dict.fromkeys(("mem_get_info", "get_memory_info"), (PROPERTIES.total_memory, PROPERTIES.total_memory)),
    **dict.fromkeys(("stream", "device_index"), nullcontext()),
    **dict.fromkeys(("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"), 0),
    **dict.fromkeys(("utilization", "initial_seed"), 0),
    **dict.fromkeys(("init", "synchronize", "set_device", "set_device_index", "set_stream", "ipc_collect")),
    **dict.fromkeys(("manual_seed", "manual_seed_all", "seed", "seed_all", "set_rng_state", "set_rng_state_all")),
    **dict.fromkeys(("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_accumulated_memory_stats")),
    **dict.fromkeys(("set_per_process_memory_fraction", "range_push", "range_pop", "mark")),
}


def install() -> None:
    modules = torch.cuda, torch.cuda.memory, torch.cuda.random, torch.cuda.nvtx, torch.accelerator
    replacements = {name: _answer(value) for name, value in _ANSWERS.items()}
    replacements["empty_cache"] = lambda: ledger.events.append(EMPTY_CACHE)
    replacements |= {"Stream": _Marker, "Event": _Marker}
    for module in modules:
        vars(module).update({name: value for name, value in replacements.items() if hasattr(module, name)})
    vars(torch.cuda).update(
        _lazy_init=lambda: refuse("the script calls CUDA directly, in a way that the probe doesn't model"),
        CUDAGraph=_Graph,
    )
    vars(torch).update(Stream=_Marker, Event=_Marker, Generator=_Generator, compile=_uncompiled(torch.compile))
    vars(torch.backends.cudnn).update(is_acceptable=_answer(False))
    torch.Tensor.record_stream = _answer(None)  # type: ignore[method-assign]
    # DataParallel copies a batch to its one GPU with a native call.
    vars(torch.nn.parallel.comm).update(scatter=lambda tensor, *_, **__: (tensor.to(GPU),))
    vars(torch.distributed.fsdp).update(fully_shard=_refuse_sharding)
    FullyShardedDataParallel.__init__ = _refuse_sharding  # type: ignore[method-assign]
    _install_one_process_group()


def _refuse_sharding(*_: Any, **__: Any) -> None:
    refuse("the script shards its model with FSDP, so one process alone says nothing of a worker's memory")


def _uncompiled(compile_: Callable[..., Any]) -> Callable[..., Any]:
    """The wrapper that scripts expect, around eager code. Fusion seldom needs more memory than eager code does."""

    def compile_eagerly(model: Any = None, **_: Any) -> Any:
        torch.compiler.set_stance("force_eager")
        return compile_(model, backend="eager")

    return compile_eagerly


def _install_one_process_group() -> None:
    init_process_group, new_group = dist.init_process_group, dist.new_group

    def init_alone(*_: Any, **__: Any) -> None:
        ledger.communicates = True
        init_process_group("gloo", store=HashStore(), rank=0, world_size=1)

    for module in (dist, dist.distributed_c10d):
        vars(module).update(
            init_process_group=init_alone,
            new_group=lambda *_, **__: new_group(backend="gloo"),
            is_nccl_available=_answer(True),
            barrier=_answer(None),
        )
    vars(torch.multiprocessing).update(spawn=_run_here, start_processes=_run_here)
    for name in ("__init__", "_pre_forward"):  # where C++ makes the gradient buckets
        setattr(DistributedDataParallel, name, _allocating_on_gpu(getattr(DistributedDataParallel, name)))
    # With a device id, the logger would time the passes with CUDA events.
    Logger.set_runtime_stats_and_log = _answer(None)  # type: ignore[method-assign]


def _run_here(fn: Callable[..., Any], args: tuple[Any, ...] = (), nprocs: int = 1, *_: Any, **__: Any) -> None:
    """For scripts that start a process for each GPU themselves."""
    if nprocs != 1:
        refuse(f"the script starts {nprocs} processes, and the probe has one GPU")
    fn(0, *args)


def _allocating_on_gpu(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with allocating(on_gpu=True):
            return method(*args, **kwargs)

    return wrapped
