"""How a job runs and how fast: the parts that a job's spec, its status and a profile all use.

Their JSON is that of the planner's records of the same names. They are declared again because what users store must
stay readable, whatever becomes of the planner's.
"""

from typing import Annotated, Literal

from pydantic import Field

from rota_operator.api.base import Amount, Count, Degree, Model, Seconds, Speed, TypeName


class ExecutionPlan(Model):
    """How one optimiser step is spread over GPUs: data x tensor x pipeline is the GPU count."""

    data: Degree = 1
    """The data-parallel degree."""
    tensor: Degree = 1
    """The tensor-parallel degree."""
    pipeline: Degree = 1
    """The number of pipeline stages."""
    accumulation: Degree = 1
    """Micro-batches a step."""
    checkpointing: bool = False
    """Activations are recomputed."""
    zero: Literal[0, 2, 3] = 0
    """The ZeRO stage."""
    offload: bool = False
    """Optimiser state is kept in host memory."""


class Configuration(Model):
    gpu_type: TypeName
    """A GPU type, or some words of its name: `A100` matches `NVIDIA-A100-SXM4-80GB`."""
    gpus: Degree
    """The whole job's GPUs."""
    plan: ExecutionPlan | None = None
    """The execution plan, for jobs that have `plans`."""


class Throughput(Configuration):
    steps_per_second: Speed
    """Optimiser steps a second of the whole job. 0 means that it can't run so."""
    nodes: Degree | None = None
    """How many nodes the GPUs are on. The default is as few as they fit on."""
    cpus_per_gpu: Amount | None = None
    """CPU cores for each GPU, where the speed depends on them."""


class MixSpeed(Model):
    gpus: Annotated[dict[str, Degree], Field(max_length=256)]
    """The job's GPUs, by type."""
    steps_per_second: Speed
    """Optimiser steps a second of the whole job."""


class Stalls(Model):
    """Seconds without progress that a change costs."""

    restart: Seconds | None = None
    """From stopping one attempt to the first step of the next."""
    grow: Seconds | None = None
    """Of a live resize that adds workers."""
    shrink: Seconds | None = None
    """Of a live resize that removes workers."""


class SharedSpeed(Model):
    gpu_type: TypeName
    """The type of the shared GPU."""
    partners: Annotated[tuple[TypeName, ...], Field(max_length=16)]
    """The profiles of the other jobs on it."""
    fraction: Annotated[float, Field(ge=0, le=2)]
    """The speed beside them, as a fraction of the speed alone."""


class Worker(Model):
    node: TypeName
    """The node that the pod is pinned to."""
    gpu_type: str
    """That node's GPU type."""
    gpus: Count
    """The pod's GPUs."""
    device: str | None = None
    """The GPU that it shares with other jobs, if it does."""


class Assignment(Model):
    gpu_type: str
    """The GPU type, or `mixed`."""
    gpus: Count
    """The GPUs of all workers."""
    workers: tuple[Worker, ...]
    """One for each pod, by rank."""
    plan: ExecutionPlan | None = None
    """The execution plan, for jobs that have `plans`."""
    per_gpu: dict[str, Amount] | None = None
    """CPU cores and bytes of memory for each GPU, where the plan needs more than the template asks for."""
    steps_per_second: Amount | None = None
    """The speed that the planner expects."""
    cause: str = "Policy"
    """`Policy`, `Starvation`, `Reclaim` or `Profiling`."""
